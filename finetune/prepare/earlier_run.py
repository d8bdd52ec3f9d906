"""`model.name=RUN` takes that run's weights and none of its settings. This says which ones differ."""

from __future__ import annotations

from finetune.config.command import as_words
from finetune.config.schema import Config
from finetune.errors import UsageError
from finetune.infer.run import Run
from finetune.run.folder import RunFolder

_COLUMN_KEYS = ("prompt", "prompt_template", "messages", "text", "response", "chosen", "rejected", "label")


def differences_from_earlier_run(config: Config) -> list[str]:
    """As one note, or none."""
    try:
        earlier = RunFolder(Run(config.model.name).path).config()
    except (UsageError, OSError):  # it is no run
        return []
    keys = ["system", "max_length"]
    if not config.data.names_columns:  # another objective's data is another file, with columns of its own
        keys += _COLUMN_KEYS if earlier.traits.rows == config.traits.rows else ["prompt_template"]
    pairs = {"method": (earlier.method, config.method)}
    pairs |= {f"data.{key}": (getattr(earlier.data, key), getattr(config.data, key)) for key in keys}
    lost = {key: there for key, (there, here) in pairs.items() if there not in (None, "auto", here)}
    if not lost:
        return []
    here = ", ".join(
        f"{key}={pairs[key][1]:.40}" if isinstance(pairs[key][1], str) else f"{key}={pairs[key][1] or 'null'}"
        for key in lost
    )
    return [
        f"Only the weights of {config.model.name} are taken over, and this job has {here}. "
        f"To keep that run's settings, add: {' '.join(as_words(lost))}"
    ]

"""`model.name=RUN` takes that run's weights and its prompt. This says which other settings differ."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from finetune.config.command import as_words
from finetune.config.schema import Config
from finetune.data.tokens.prompting import Prompting
from finetune.errors import UsageError
from finetune.files import read_json
from finetune.hub import ModelFiles
from finetune.infer.run import Run
from finetune.run.migration import open_run
from finetune.run.model_card import SavedModel
from finetune.saved_files import DESCRIPTION
from finetune.stored import read_record

_COLUMN_KEYS = ("prompt", "prompt_template", "messages", "text", "response", "chosen", "rejected", "label")


def inherited_settings(config: Config, files: ModelFiles) -> dict[str, Any]:
    """What goes with the model that this job starts from, where the job does not set it."""
    folder, found = files.adapter or files.folder, dict[str, Any]()
    if files.adapter and not (folder / DESCRIPTION).exists() and not config.lora.dropout:
        found["lora.dropout"] = read_json(folder / "adapter_config.json").get("lora_dropout")
    if (folder / DESCRIPTION).exists() and not config.data.text:
        prompting = _prompting_of(folder)
        if config.data.system is None:
            found["data.system"] = prompting.system
        if config.data.template_options is None and not config.model.chat_template:
            found["data.template_options"] = prompting.template_options
    if (folder / DESCRIPTION).exists() and not (files.adapter or config.data.control_tokens):
        saved = read_json(folder / DESCRIPTION)
        if "context" not in saved:  # 0.1 made control tokens of model.new_tokens
            found["data.control_tokens"] = [
                saved["vocabulary"]["added"][str(at)] for at in saved["vocabulary"]["new_ids"]
            ]
    return {key: value for key, value in found.items() if value}


def with_earlier_habits(prompting: Prompting, files: ModelFiles) -> Prompting:
    """A model that has learned to reason or to call tools still does, though this job's rows show neither."""
    if not ((folder := files.adapter or files.folder) / DESCRIPTION).exists():
        return prompting
    earlier = _prompting_of(folder)
    return prompting.replace(
        has_reasoning=prompting.has_reasoning or earlier.has_reasoning,
        has_tools=prompting.has_tools or earlier.has_tools,
    )


def _prompting_of(model: Path) -> Prompting:
    """Only its description is read, since the weights of a model on the Hub are not here yet."""
    saved = read_record(model / DESCRIPTION, "Restore it.", SavedModel.model_validate)
    run = open_run(model.parent.parent if model.parent.name == "models" else model.parent)
    if (run.path / "job.json").exists() and saved.job in (None, run.record().job):
        return run.prompting()  # a run may know more than its model's description
    return saved.prompting


def differences_from_earlier_run(config: Config) -> list[str]:
    """As one note, or none."""
    try:
        earlier = open_run(Run(config.model.name).path).config()
    except (UsageError, OSError):  # it is no run
        return []
    keys = ["max_length"]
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
        f"Only the weights and the prompt of {config.model.name} are taken over, and this job has {here}. "
        f"To keep that run's settings, add: {' '.join(as_words(lost))}"
    ]

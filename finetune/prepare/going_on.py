"""Go on from an earlier run or from another tool's adapter: what is taken over, and what is refused."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.common.errors import ConfigError, Damaged, UsageError, listing
from finetune.common.files import read_json
from finetune.common.findings import Finding
from finetune.common.hub import ModelFiles
from finetune.common.stored import DESCRIPTION, read_record
from finetune.config.command import as_words
from finetune.config.schema import Config, Lora
from finetune.data.corpus import Earlier
from finetune.data.tokens.prompting import Prompting
from finetune.inference.run import Run
from finetune.run.folder import RunFolder
from finetune.run.migration import open_run
from finetune.run.model_card import SavedModel

# Go on from an adapter, ours or another tool's: take over its shape, and refuse what we would compute differently.

_MERGE_IT = "Merge it into its base with peft's merge_and_unload(), save that, and name its folder as model.name."
# peft's own values for the options that a config leaves out.
_DEFAULTS = {"r": 8, "lora_alpha": 8, "use_rslora": False, "use_dora": False}
# Any other option that is set changes what the adapter computes or trains.
_TAKEN_OVER = {*_DEFAULTS, "lora_dropout", "target_modules", "target_parameters", "exclude_modules"}
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "task_type", "peft_version"),
    *("fan_in_fan_out", "layers_pattern", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
    "ensure_weight_tying",
}
# Other ways to start an adapter, such as PiSSA, change its base's weights too.
_USUAL_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def continuing(config: Config, files: ModelFiles) -> Config:
    if files.adapter is None:
        return config
    if config.method == "full":
        fix = f"Merge it first: finetune export {files.adapter.parent} --format merged --to FOLDER"
        raise ConfigError(f"method=full cannot start from the adapter {files.adapter}.", fix)
    saved = _DEFAULTS | read_json(files.adapter / "adapter_config.json")
    if saved.get("peft_type", "LORA") != "LORA":
        raise ConfigError(f"The adapter has peft_type={saved['peft_type']}, and only LoRA can go on here.", _MERGE_IT)
    shape = {"r": saved["r"], "alpha": saved["lora_alpha"], "rslora": saved["use_rslora"], "dora": saved["use_dora"]}
    for key, value in shape.items():
        if getattr(config.lora, key) not in (value, getattr(Lora(), key)):
            raise ConfigError(
                f"lora.{key} contradicts the adapter to go on from, which has {value}.", f"Remove lora.{key}."
            )
    changes = {f"lora.{key}": value for key, value in shape.items()}
    changes["lora.targets"] = _targets(files.adapter, saved)
    if (description := files.adapter / DESCRIPTION).exists():
        vocabulary = read_json(description)["vocabulary"]
        inherited = [vocabulary["added"][str(token)] for token in vocabulary["trained_ids"]]
        if set(config.model.new_tokens) - set(inherited):
            raise ConfigError(
                "model.new_tokens cannot be added to an existing adapter.", "Start from its merged export."
            )
        changes["model.new_tokens"] = inherited
    return config.updated(changes)


def check_adapter(adapter: Path | None) -> Iterator[Finding]:
    """For another tool's adapter. Each rank also finds any tensor that is missing or left over."""
    if adapter is None or (adapter / DESCRIPTION).exists():
        return
    saved = read_json(adapter / "adapter_config.json")
    unusual = [
        f"{name}={value}"[:120]
        for name, value in saved.items()
        if _is_set(value) and name not in _TAKEN_OVER | _WITHOUT_EFFECT and value not in _USUAL_VALUES.get(name, ())
    ]
    if unusual:
        what = "The adapter has options of peft's that this launcher does not train with."
        yield Finding("adapter", what, "\n".join(unusual), _MERGE_IT)
    elif others := [key for key in _keys(adapter) if not re.search(r"\.\d+\..*\.lora_(A|B|magnitude_vector)\b", key)]:
        what = "The adapter holds more than LoRA layers in the blocks, as it does for added tokens or an adapted head."
        yield Finding("adapter", what, listing(others), _MERGE_IT)


def _is_set(value: Any) -> bool:
    """`layers_to_transform=0` is."""
    return value is not None and value is not False and value not in ([], {})


def _targets(adapter: Path, saved: dict[str, Any]) -> list[str]:
    """Its tensors say which layers peft matched, whether by name, by a pattern or by `all-linear`."""
    # A bare name among the tensors is one that peft added by itself; `model/weights/format1.py` deals with those.
    tensors = [name for name in saved.get("target_parameters") or () if "." in name]
    modules = saved.get("target_modules") or ()
    if not (adapter / DESCRIPTION).exists():
        found = (re.search(r"\.\d+\.(.+)\.lora_A\.", key) for key in _keys(adapter))
        modules = [match[1] for match in found if match and not (tensors and re.search(r"experts(\.|$)", match[1]))]
    elif isinstance(modules, str):  # a pattern, as format 1's first release wrote them
        modules = modules.rpartition("(")[2].rstrip(")").replace("\\", "").split("|")
    return sorted({re.sub(r"^.*?\.\d+\.", "", name) for name in (*modules, *tensors)})


def _keys(adapter: Path) -> list[str]:
    from finetune.model.weights.shards import Checkpoint

    return list(Checkpoint(adapter))


# `model.name=RUN` takes that run's weights and its prompt. This says which other settings differ.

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
        if config.data.image_size == "auto" and prompting.vision:
            found["data.image_size"] = prompting.vision.size
    if (folder / DESCRIPTION).exists() and not (files.adapter or config.data.control_tokens):
        saved = read_json(folder / DESCRIPTION)
        if "context" not in saved:  # 0.1 made control tokens of model.new_tokens
            found["data.control_tokens"] = [
                saved["vocabulary"]["added"][str(at)] for at in saved["vocabulary"]["new_ids"]
            ]
    return {key: value for key, value in found.items() if value}


def with_earlier_habits(prompting: Prompting, files: ModelFiles) -> Prompting:
    """A model that has learned to reason, to call tools or to see still does, though this job's rows do not show it."""
    if not ((folder := files.adapter or files.folder) / DESCRIPTION).exists():
        return prompting
    earlier = _prompting_of(folder)
    return prompting.replace(
        has_reasoning=prompting.has_reasoning or earlier.has_reasoning,
        has_tools=prompting.has_tools or earlier.has_tools,
        vision=prompting.vision or (earlier.vision and earlier.vision.replace(is_in_every_row=False)),
    )


def earlier_training(files: ModelFiles) -> Earlier:
    model = files.adapter or files.folder
    if not (model / DESCRIPTION).exists():
        return Earlier()
    saved, run = description_and_run(model)
    trained = None
    with suppress(Damaged):  # the model is of use without it
        trained = run.trained() if run else None
    return Earlier(saved.labels, trained.prompts if trained else ())


def _prompting_of(model: Path) -> Prompting:
    saved, run = description_and_run(model)
    return run.prompting() if run else saved.prompting  # a run may know more than its model's description


def description_and_run(model: Path) -> tuple[SavedModel, RunFolder | None]:
    """Only its description is read, since the weights of a model on the Hub are not here yet. An export has no run."""
    saved = read_record(model / DESCRIPTION, "Restore it.", SavedModel.model_validate)
    run = open_run(model.parent.parent if model.parent.name == "models" else model.parent)
    is_its_run = (run.path / "job.json").exists() and saved.job in (None, run.record().job)
    return saved, run if is_its_run else None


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

"""Open the adapters and checkpoints that format 1's first release wrote wrongly.

It trained the language model of some vision checkpoints alone, so their keys lack `language_model.`. And in a model
with both routed and shared experts, peft took `gate_proj`, `up_proj` and `down_proj` to mean the routed ones too; or,
where those were quantized, left out every `down_proj`.
"""

from __future__ import annotations

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from finetune.common.files import read_json, write_json
from finetune.model.families import structure
from finetune.model.weights.shards import ADAPTER_FILE, PEFT_PREFIX, Checkpoint
from finetune.plan.targets import AdapterShape

_INNER = "language_model."


def stored_name(name: str, stored: Collection[str]) -> str:
    """The key under which a parameter, or its optimizer state, was saved."""
    short = name.replace(_INNER, "", 1)
    return short if name not in stored and short in stored else name


def as_trained(planned: AdapterShape, expert_tensors: list[str], stored: Collection[str], rank: int) -> AdapterShape:
    """The shape of the adapter that has these keys, where the plan is for the same targets."""
    if planned.experts or not (expert_tensors and stored):
        return planned
    if not _has_experts(stored):
        has_down = any(".down_proj." in name for name in stored)
        return AdapterShape([name for name in planned.linears if has_down or not name.endswith(".down_proj")], {})
    named = {name.rpartition(".")[2] for name in planned.linears}
    ranks = {"gate_up_proj": 2 * rank * ("gate_proj" in named), "down_proj": rank * ("down_proj" in named)}
    experts = {name: ranks.get(name.rpartition(".")[2], 0) for name in expert_tensors}
    return AdapterShape(planned.linears, {name: each for name, each in experts.items() if each})


def needs_mending(adapter: Path, config: Any) -> bool:
    """`config` is its base's."""
    keys = list(Checkpoint(adapter))
    lacks_experts = read_json(adapter / "adapter_config.json").get("target_parameters") and not _has_experts(keys)
    return bool(lacks_experts) or (structure.is_wrapper(config) and not any(_INNER in key for key in keys))


def write_mended(adapter: Path, outline: Any, folder: Path) -> None:
    """A copy whose keys are those of the base's own class, and whose config names just the layers that it holds."""
    names: list[str] = [name for name, _ in outline.named_modules()]
    whole = {name.replace(_INNER, "", 1): name for name in names} | {name: name for name in names}

    def mended(key: str) -> str:
        path, marker, rest = key.removeprefix(PEFT_PREFIX).partition(".lora_" if ".lora_" in key else ".token_adapter")
        module = path.removesuffix(".base_layer")  # where a second tensor of the same experts is adapted
        return PEFT_PREFIX + whole.get(module, module) + path.removeprefix(module) + marker + rest

    stored, settings = Checkpoint(adapter), read_json(adapter / "adapter_config.json")
    tensors = {mended(key): stored[key] for key in stored}
    adapted = {key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in tensors if ".lora_" in key}
    linears = (name for name, module in outline.named_modules() if structure.linear_shape(module))
    settings["target_modules"] = [name for name in linears if name in adapted]
    if not _has_experts(tensors):
        settings |= {"target_parameters": None, "rank_pattern": {}, "alpha_pattern": {}}
    if tokens := settings.get("trainable_token_indices"):
        settings["trainable_token_indices"] = {whole[name]: ids for name, ids in tokens.items()}
    shutil.copytree(adapter, folder, ignore=shutil.ignore_patterns("adapter_*"), dirs_exist_ok=True)
    save_file(tensors, folder / ADAPTER_FILE, {"format": "pt"})
    write_json(folder / "adapter_config.json", settings)


def _has_experts(keys: Collection[str]) -> bool:
    return any(".experts.lora_" in key for key in keys)

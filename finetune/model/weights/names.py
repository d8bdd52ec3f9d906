"""From a tensor's name in a file to the parameter that transformers or peft loads it into."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

ADAPTER_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."


class Destination(NamedTuple):
    parameter: str
    """It may be one that the model lacks."""
    expert: int | None = None
    """Set where the file has a tensor for each expert, and the model one for all."""
    part: int = 0
    parts: int = 1
    """Several tensors are joined along their outputs, as gate and up are."""
    is_converted: bool = False
    """Whether the loader does more than rename it."""


def destinations(outline: Any, stored: Iterable[str]) -> dict[str, Destination]:
    """By transformers' own rules for this model."""
    rules, state = get_model_conversion_mapping(outline), outline.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def destination(name: str) -> Destination:
        parameter, pattern = rename_source_key(name, renamings, converters, outline.base_model_prefix, state)
        if parameter not in state and name in state:
            return Destination(name)
        if pattern is None:
            return Destination(parameter)
        joined = next(rule.source_patterns for rule in converters if pattern in rule.source_patterns)
        expert = re.search(r"\.experts\.(\d+)\.", name)
        return Destination(parameter, int(expert[1]) if expert else None, joined.index(pattern), len(joined), True)

    return {name: destination(name) for name in stored}


def saved_name(name: str) -> str:
    """A parameter's key in an adapter's file."""
    return name.replace(".default", "").replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def lora_layers(outline: Any, adapter: Path) -> dict[str, Any]:
    """Gives the outline the layers that stock peft makes of the adapter's config. Returns them by their key's start."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig.from_pretrained(str(adapter))
    config.trainable_token_indices = None  # these and DoRA's magnitudes begin as copies of values
    config.use_dora = False
    with torch.device("meta"):
        adapted = get_peft_model(outline, config)
    return {name: module for name, module in adapted.named_modules() if "default" in getattr(module, "lora_A", ())}

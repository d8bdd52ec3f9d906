"""Whether our attention can stand in for a model's own, so that several sequences can share a pass."""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

_PROBE = "finetune_probe"


def why_unpackable(model: Any, blocks_path: str, layer_types: set[str]) -> str | None:
    """The first feature of a model on the meta device that packed attention lacks, if it has one."""
    config, blocks = model.config.get_text_config(), model.get_submodule(blocks_path)
    rope = getattr(config, "rope_parameters", None) or {}
    replaceable = model._supports_attention_backend and "position_ids" in inspect.signature(model.forward).parameters
    has_window = "sliding_attention" in layer_types
    features = {
        "attention soft-capping": getattr(config, "attn_logit_softcapping", None),
        "recurrent layers": any(isinstance(module, nn.Conv1d) for module in blocks.modules()),
        "ALiBi": _has_alibi(model, config),
        "attention sinks": any("sink" in name for name, _ in blocks.named_parameters()),
        "this model's kinds of attention layer": layer_types - {"full_attention", "sliding_attention"},
        "rotary scaling that depends on the length": rope.get("rope_type") in ("dynamic", "longrope"),
        "this model's attention, which cannot be replaced": not replaceable,
    }
    if found := next((feature for feature, is_present in features.items() if is_present), None):
        return found
    if has_window and not _hands_over_its_window(model, blocks_path, config):
        return "a sliding window that lives in the mask"
    return None


def _has_alibi(model: Any, config: Any) -> bool:
    """The decoder has a method that builds the bias, or a switch for it."""
    return any("alibi" in name for name in dir(model.base_model)) and bool(getattr(config, "alibi", True))


class _Reached(Exception):
    """Carries the keywords that attention was called with."""


def _stop_here(*_: Any, **keywords: Any) -> None:
    raise _Reached(keywords)


def _hands_over_its_window(model: Any, blocks_path: str, config: Any) -> bool:
    """Runs the model as far as the attention of a sliding layer, to see whether that is told the window's size."""
    blocks, own_attention = model.get_submodule(blocks_path), config._attn_implementation
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    sliding = blocks[layer_types.index("sliding_attention")]
    AttentionInterface.register(_PROBE, _stop_here)
    model.set_submodule(blocks_path, nn.ModuleList([sliding]))
    config._attn_implementation = _PROBE
    ids = torch.zeros(1, 4, dtype=torch.int64, device="meta")
    with suppress(Exception):  # a model that cannot run without values shows nothing
        try:
            model(input_ids=ids, position_ids=ids, use_cache=False)
        except _Reached as reached:
            return bool(reached.args[0].get("sliding_window"))
        finally:
            model.set_submodule(blocks_path, blocks)
            config._attn_implementation = own_attention
    return False

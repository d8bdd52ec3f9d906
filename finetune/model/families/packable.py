"""Whether our attention and scans can stand in for a model's own, so that several sequences can share a pass."""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from finetune.model.families import layers

_PROBE = "finetune_probe"
# A hybrid layer runs attention beside a mixer.
_ATTENTION_TYPES = {"full_attention", "sliding_attention", "hybrid"}


def why_unpackable(model: Any, blocks_path: str) -> str | None:
    """The first feature of a model on the meta device that the packed path lacks, if it has one."""
    config, blocks = model.config.get_text_config(), model.get_submodule(blocks_path)
    kinds = layers.layer_types(config, len(blocks))
    attending = [index for index, kind in enumerate(kinds) if kind in _ATTENTION_TYPES]
    replaceable = (
        "position_ids" in inspect.signature(model.forward).parameters
        and (
            model._supports_attention_backend  # some families that could do not say so
            or any("pack_layout" in _attention_keywords(model, blocks_path, index) for index in attending[:1])
        )
    )
    recurrent = [block for block, kind in zip(blocks, kinds, strict=True) if kind in layers.RECURRENT_TYPES]
    known_mixers = all(map(layers.describe, layers.mixers_in(blocks))) and all(map(layers.mixers_in, recurrent))
    features = {
        "this model's kind of recurrent layer": not known_mixers,
        "ALiBi": _has_alibi(model, config),
        "this model's kinds of attention layer": set(kinds) - _ATTENTION_TYPES - layers.WITHOUT_ATTENTION,
        "this model's attention, which cannot be replaced": not replaceable,
    }
    if found := next((feature for feature, is_present in features.items() if is_present), None):
        return found
    sliding = [index for index, kind in enumerate(kinds) if kind == "sliding_attention"]
    if sliding and not _attention_keywords(model, blocks_path, sliding[0]).get("sliding_window"):
        return "a sliding window that lives in the mask"
    return None


def _has_alibi(model: Any, config: Any) -> bool:
    """The decoder has a method that builds the bias, or a switch for it."""
    return any("alibi" in name for name in dir(model.base_model)) and bool(getattr(config, "alibi", True))


class _Reached(Exception):
    """Carries the keywords that attention was called with."""


def _stop_here(*_: Any, **keywords: Any) -> None:
    raise _Reached(keywords)


def _attention_keywords(model: Any, blocks_path: str, index: int) -> dict[str, Any]:
    """Runs the model as far as the attention of one block, to see what a replacement for it would be told."""
    config, blocks = model.config.get_text_config(), model.get_submodule(blocks_path)
    own_attention = config._attn_implementation
    AttentionInterface.register(_PROBE, _stop_here)
    model.set_submodule(blocks_path, nn.ModuleList([blocks[index]]))
    config._attn_implementation = _PROBE
    ids = torch.zeros(1, 4, dtype=torch.int64, device="meta")
    with suppress(Exception):  # a model that cannot run without values shows nothing
        try:
            model(input_ids=ids, position_ids=ids, use_cache=False, pack_layout=None)
        except _Reached as reached:
            return dict(reached.args[0])
        finally:
            model.set_submodule(blocks_path, blocks)
            config._attn_implementation = own_attention
    return {}

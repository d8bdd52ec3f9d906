"""How each block mixes tokens: by attention of some shape, or by a convolution and a scan."""

from __future__ import annotations

import inspect
from collections import Counter
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import nn
from transformers import AttentionInterface

from finetune.model.families.stand_ins import functions_called
from finetune.plan.facts import AttentionLayers, Mixers

# transformers' recurrent layers call functions of these names in their own file.
CONVOLUTION = "causal_conv1d_forward"
SCANS: dict[Literal["delta", "mamba2"], str] = {
    "delta": "torch_chunk_gated_delta_rule",
    "mamba2": "mamba2_scan_forward",
}
RECURRENT_TYPES = {"linear_attention", "conv"}
WITHOUT_ATTENTION = RECURRENT_TYPES | {"moe", "mlp"}


def first(config: Any, *names: str) -> Any:
    """The first of these settings that the config has."""
    values = (getattr(config, name, None) for name in names)
    return next((max(value) if isinstance(value, list) else value for value in values if value), None)


def layer_types(config: Any, layers: int) -> list[str]:
    usual = "sliding_attention" if first(config, "sliding_window") else "full_attention"
    return [*(getattr(config, "layer_types", None) or ()), *[usual] * layers][:layers]


def attention_of(config: Any, blocks: nn.ModuleList, hidden: int) -> list[AttentionLayers | None]:
    """For each block, from the language model's config."""

    def shape(index: int, kind: str) -> AttentionLayers:
        own = config.per_layer_config[index] if config.is_heterogeneous else config
        heads = first(own, "num_attention_heads") or 1
        return AttentionLayers(
            count=1,
            heads=heads,
            kv_heads=first(own, "num_key_value_heads") or heads,
            head_dim=first(own, "head_dim") or hidden // heads,
            window=first(own, "sliding_window") if kind == "sliding_attention" else None,
            shares_kv=any(getattr(module, "is_kv_shared_layer", False) for module in blocks[index].modules()),
        )

    kinds = enumerate(layer_types(config, len(blocks)))
    return [None if kind in WITHOUT_ATTENTION else shape(index, kind) for index, kind in kinds]


def grouped(attention: list[AttentionLayers | None]) -> tuple[AttentionLayers, ...]:
    return tuple(shape.replace(count=count) for shape, count in Counter(filter(None, attention)).items())


def mixers_in(blocks: nn.Module) -> list[nn.Module]:
    """The modules that hold a convolution over tokens."""
    return [module for module in blocks.modules() if any(isinstance(child, nn.Conv1d) for child in module.children())]


def describe(mixer: Any) -> Mixers | None:
    """None if it mixes tokens in a way that we cannot start afresh at each example."""
    called = functions_called(type(mixer))
    convolutions = [child for child in mixer.children() if isinstance(child, nn.Conv1d)]
    if CONVOLUTION not in called or any(each.dilation != (1,) for each in convolutions):
        return None
    known = Mixers(count=1, scan=None, channels=sum(each.in_channels for each in convolutions))
    if SCANS["delta"] in called:
        heads = {"heads": mixer.num_v_heads, "key_heads": mixer.num_k_heads}
        return known.replace(scan="delta", **heads, key_dim=mixer.head_k_dim, value_dim=mixer.head_v_dim)
    if SCANS["mamba2"] in called:
        heads = {"heads": mixer.num_heads, "key_heads": mixer.n_groups}
        return known.replace(scan="mamba2", **heads, key_dim=mixer.ssm_state_size, value_dim=mixer.head_dim)
    return None if mixer._parameters else known  # a parameter of its own is the decay of some other scan


def mixers_of(blocks: nn.ModuleList) -> Mixers | None:
    """The widest stands for all."""
    known = list(filter(None, map(describe, mixers_in(blocks))))
    return max(known, key=lambda each: each.channels).replace(count=len(known)) if known else None


def rope_threshold(config: Any) -> int | None:
    """The least length beyond which the rotary frequencies depend on the example's."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [
        each["original_max_position_embeddings"] if each["rope_type"] == "longrope" else config.max_position_embeddings
        for each in (rope, *rope.values())  # it may hold one set for each type of layer
        if isinstance(each, dict) and each.get("rope_type") in ("longrope", "dynamic")
    ]
    return min(limits, default=None)


# Whether our attention and scans can stand in for a model's own, so that several sequences can share a pass.

_PROBE = "finetune_probe"
# A hybrid layer runs attention beside a mixer.
_ATTENTION_TYPES = {"full_attention", "sliding_attention", "hybrid"}


def why_unpackable(model: Any, blocks_path: str) -> str | None:
    """The first feature of a model on the meta device that the packed path lacks, if it has one."""
    config, blocks = model.config.get_text_config(), model.get_submodule(blocks_path)
    kinds = layer_types(config, len(blocks))
    attending = [index for index, kind in enumerate(kinds) if kind in _ATTENTION_TYPES]
    replaceable = (
        "position_ids" in inspect.signature(model.forward).parameters
        and (
            model._supports_attention_backend  # some families that could do not say so
            or any("pack_layout" in _attention_keywords(model, blocks_path, index) for index in attending[:1])
        )
    )
    recurrent = [block for block, kind in zip(blocks, kinds, strict=True) if kind in RECURRENT_TYPES]
    known_mixers = all(map(describe, mixers_in(blocks))) and all(map(mixers_in, recurrent))
    features = {
        "this model's kind of recurrent layer": not known_mixers,
        "ALiBi": _has_alibi(model, config),
        "this model's kinds of attention layer": set(kinds) - _ATTENTION_TYPES - WITHOUT_ATTENTION,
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

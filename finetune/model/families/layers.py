"""How each block mixes tokens: by attention of some shape, or by a convolution and a scan."""

from __future__ import annotations

from collections import Counter
from typing import Any, Literal

from torch import nn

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

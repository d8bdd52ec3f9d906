"""Attention within each example of a pack, registered with transformers. Its cost is the sum over examples."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from finetune.model.kernels.layout import Layout, visible
from finetune.model.kernels.tiled import TiledAttention

NAME = "finetune_packed"
# Queries per call where a mask is needed, so that no mask is as large as a long example squared.
_MASKED_QUERIES = 2048


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    pack_layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    extras = [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]
    if pack_layout is None or attention_mask is not None or extras:
        raise NotImplementedError(f"packed attention lacks {', '.join(extras) or 'a way into this model'}")
    window = (
        sliding_window if sliding_window and sliding_window < pack_layout.prefix + max(pack_layout.lengths) else None
    )
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))  # tokens, heads, width
    output = KERNELS[pack_layout.kernel](q, k, v, pack_layout, scaling or q.shape[-1] ** -0.5, window)
    return output.unsqueeze(0), None


def _sdpa(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    # On CUDA only the flash and math kernels take grouped heads, so a T4 would fall to the quadratic one.
    if (groups := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    sizes = [end - start for start, end, _ in layout.segments]
    queries, keys, values = (tensor.transpose(0, 1).unsqueeze(0).split(sizes, 2) for tensor in (q, k, v))
    outputs = []
    for segment, own_q, own_k, own_v in zip(layout.segments, queries, keys, values, strict=True):
        if segment.prefix:
            own_k, own_v = torch.cat([keys[0], own_k], 2), torch.cat([values[0], own_v], 2)
        elif window is None:
            outputs.append(functional.scaled_dot_product_attention(own_q, own_k, own_v, is_causal=True, scale=scale))
            continue
        last = segment.prefix
        for part in own_q.split(_MASKED_QUERIES, 2):
            first, last = max(0, last - window + 1) if window else 0, last + part.shape[2]
            shape = (part.shape[2], last - first, window)
            if shape not in layout.masks:
                layout.masks[shape] = q.new_zeros(shape[:2]).masked_fill_(~visible(*shape, q.device), -torch.inf)
            seen = own_k[:, :, first:last], own_v[:, :, first:last]
            outputs.append(functional.scaled_dot_product_attention(part, *seen, layout.masks[shape], scale=scale))
    return torch.cat([output.squeeze(0).transpose(0, 1) for output in outputs])


def _varlen_arguments(k: Tensor, v: Tensor, layout: Layout) -> tuple[Any, ...]:
    """Both flash kernels align a causal mask at the bottom right, which is what a prefix needs."""
    *bounds, order = layout.offsets
    return (k, v, *bounds) if order is None else (k[order], v[order], *bounds)


def _varlen(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    from torch.nn.attention import varlen

    reach = (window - 1 if window else -1, 0)
    # PyTorch 2.11 takes grouped heads without being asked, and has no such option.
    grouped: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in (varlen.varlen_attn.__kwdefaults__ or ()) else {}
    output = varlen.varlen_attn(q, *_varlen_arguments(k, v, layout), scale=scale, window_size=reach, **grouped)
    assert isinstance(output, Tensor)
    return output


def _flash_attn(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    reach = (window - 1, 0) if window else (-1, -1)
    arguments = _varlen_arguments(k, v, layout)
    return flash_attn_varlen_func(q, *arguments, softmax_scale=scale, causal=True, window_size=reach)  # type: ignore[no-any-return]


KERNELS = {"sdpa": _sdpa, "varlen": _varlen, "flash_attn": _flash_attn, "tiled": TiledAttention.apply}

AttentionInterface.register(NAME, packed_attention)

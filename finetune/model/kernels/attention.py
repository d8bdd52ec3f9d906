"""Attention within each sequence of a pack, registered with transformers. Its cost is the sum over sequences."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from finetune.config.schema import Dtype
from finetune.data.packs import Segment
from finetune.model.kernels.layout import Call, Layout, Scoring, visible
from finetune.model.kernels.recomputed import computed_once
from finetune.model.kernels.tiled import tiled_attention
from finetune.model.weights.quantized import TORCH
from finetune.plan.facts import Facts
from finetune.plan.kernels import FLASH_KERNELS, fits_flash, kernels_for
from finetune.plan.schema import Attention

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
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    pack_layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if pack_layout is None or attention_mask is not None or options.get("position_bias") is not None:
        raise NotImplementedError("packed attention cannot take this model's own mask or bias")
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, s_aux)
    if (decoded := pack_layout.intercept(module, query, key, value, scoring)) is not None:
        return decoded, None
    window = sliding_window if sliding_window and sliding_window < pack_layout.longest else None
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))  # [tokens, heads, width]
    scoring, kernel = scoring._replace(window=window), pack_layout.kernel
    if kernel not in kernels_for(bool(softcap), s_aux is not None):
        raise NotImplementedError(f"{kernel} attention lacks this model's soft cap or sinks")
    if kernel in FLASH_KERNELS and not fits_flash(q.shape[-1]):  # as Gemma 4's global layers do not
        kernel = "tiled" if softcap or s_aux is not None else "sdpa"

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return KERNELS[kernel](q, k, v, pack_layout, scoring)

    # The other kernels save copies of their inputs, which are as large as all that recomputation would free.
    output = computed_once(attend, q, k, v) if kernel in FLASH_KERNELS else attend(q, k, v)
    output = pack_layout.with_two_way(output, q, lambda at: (k[at], v[at]), scoring._replace(window=sliding_window))
    return output.unsqueeze(0), None


def _sdpa(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    scale, window = scoring.scale, scoring.window

    def by_segment(tensor: Tensor) -> dict[Segment, Tensor]:  # each [1, heads, tokens, width]
        parts = tensor.transpose(0, 1).unsqueeze(0).split([segment.length for segment in layout.segments], 2)
        return dict(zip(layout.segments, parts, strict=True))

    def after_ancestors(own_q: Tensor, *keys_then_values: Tensor) -> Tensor:
        depth = len(keys_then_values) // 2
        seen_k, seen_v = torch.cat(keys_then_values[:depth], 2), torch.cat(keys_then_values[depth:], 2)
        return _sdpa_on_one(own_q, seen_k, seen_v, layout, scale, window)

    queries, keys, values = by_segment(q), by_segment(k), by_segment(v)
    outputs = []
    for segment in layout.segments:
        if segment.parent:
            ancestors = segment.parent.path
            seen_k = [*(keys[ancestor] for ancestor in ancestors), _apart(keys[segment])]
            seen_v = [*(values[ancestor] for ancestor in ancestors), _apart(values[segment])]
            outputs.append(_rebuilding(after_ancestors, layout)(queries[segment], *seen_k, *seen_v))
        else:
            outputs.append(_sdpa_on_one(queries[segment], keys[segment], values[segment], layout, scale, window))
    return torch.cat(outputs)


def _apart(own: Tensor) -> Tensor:
    """Its gradient is a slice, which unless it is copied at once keeps that of its copy of the prefix alive."""
    own = own.view_as(own)
    if own.requires_grad:
        own.register_hook(torch.clone)
    return own


def _sdpa_on_one(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    """From [1, heads, tokens, width] to [tokens, heads, width]. The queries are those of the last keys."""
    # On CUDA only the flash and math kernels take grouped heads, so a T4 would fall to the quadratic one.
    if (groups := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    last, outputs = k.shape[2] - q.shape[2], []
    if not last and window is None:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).squeeze(0).transpose(0, 1)
    for part in q.split(_MASKED_QUERIES, 2):
        first, last = max(0, last - window + 1) if window else 0, last + part.shape[2]
        shape = (part.shape[2], last - first, window)
        if shape not in layout.masks:
            layout.masks[shape] = _mask(q, *shape)
        seen = k[:, :, first:last], v[:, :, first:last]
        outputs.append(functional.scaled_dot_product_attention(part, *seen, layout.masks[shape], scale=scale))
    return (torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]).squeeze(0).transpose(0, 1)


def _mask(q: Tensor, queries: int, keys: int, window: int | None) -> Tensor:
    if window is None:  # it holds no values, so the kernel still skips the keys that a query cannot see
        return causal_lower_right(queries, keys)
    return q.new_zeros(queries, keys).masked_fill_(~visible(queries, keys, window, q.device), -torch.inf)


def without_cudnn() -> AbstractContextManager[None]:
    """On sm_90 and sm_100 SDPA prefers cuDNN, which builds a plan for each new shape. Ours change with every call."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _variable_length(
    kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring
) -> Tensor:
    """Both flash kernels align a causal mask at the bottom right, which is what a prefix needs."""

    def attend(own_q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        _, *bounds, order = call
        seen = (k, v) if order is None else (k[order], v[order])
        return kernel(own_q, *seen, *bounds, scoring=scoring)

    if len(layout.calls) == 1:
        return _rebuilding(attend, layout)(q, k, v, layout.calls[0])
    parts = zip(q.split([call.queries for call in layout.calls]), layout.calls, strict=True)
    return torch.cat([_rebuilding(attend, layout)(own_q, k, v, call) for own_q, call in parts])


def _rebuilding(attend: Callable[..., Tensor], layout: Layout) -> Callable[..., Tensor]:
    """Unless the copies of ancestors' keys and values are few, they are made again for the backward pass, not kept."""
    if layout.keeps_copies or not torch.is_grad_enabled():
        return attend
    return partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)


def _varlen(*arguments: Any, scoring: Scoring) -> Tensor:
    from torch.nn.attention import varlen

    reach = (scoring.window - 1 if scoring.window else -1, 0)
    # PyTorch 2.11 takes grouped heads without being asked, and has no such option.
    grouped: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in (varlen.varlen_attn.__kwdefaults__ or ()) else {}
    options = {"scale": scoring.scale, "window_size": reach, **grouped}
    if scoring.sinks is not None:
        return varlen_with_sinks(scoring.sinks, options, *arguments)
    output = varlen.varlen_attn(*arguments, **options)
    assert isinstance(output, Tensor)
    return output


def _flash_attn(*arguments: Any, scoring: Scoring) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    reach = (scoring.window - 1, 0) if scoring.window else (-1, -1)
    options = {"softmax_scale": scoring.scale, "window_size": reach, "softcap": scoring.softcap or 0.0}
    return flash_attn_varlen_func(*arguments, causal=True, **options)  # type: ignore[no-any-return]


KERNELS: dict[str, Callable[..., Tensor]] = {
    "flash_attn": partial(_variable_length, _flash_attn),
    "varlen": partial(_variable_length, _varlen),
    "sdpa": _sdpa,
    "tiled": tiled_attention,
}


def fallbacks(kernel: Attention, facts: Facts) -> tuple[Attention, ...]:
    """The kernel, and then those to try in its place, fastest first."""
    able = kernels_for(facts.softcap, facts.sinks)
    return able[able.index(kernel) :] if kernel in able else ()


def launch_error(kernel: str, facts: Facts, compute: Dtype, device: torch.device) -> str:
    """Why the kernel cannot run here at all, as when flash-attn was built for another torch; empty if it can."""
    q, k, v = (
        torch.ones(8, heads, facts.head_dim, dtype=TORCH[compute], device=device, requires_grad=True)
        for heads in (facts.heads, facts.kv_heads, facts.kv_heads)
    )
    layout = Layout((Segment(0, 5), Segment(5, 8)), kernel, device)
    try:
        with torch.enable_grad():
            torch.autograd.grad(KERNELS[kernel](q, k, v, layout, Scoring(1.0)).sum(), q)
    except Exception as error:  # a broken installation can raise anything
        return f"{type(error).__name__}: {error}"
    return ""


AttentionInterface.register(NAME, packed_attention)


# Attention sinks on PyTorch's variable-length flash kernel, which has none.
# A sink only adds to the softmax's denominator, so it scales the kernel's output. The kernel's backward pass rebuilds
# the probabilities from the output and the log of that denominator, and is therefore exact when given the new ones.


def varlen_with_sinks(sinks: Tensor, options: dict[str, Any], *arguments: Any) -> Tensor:
    """`arguments` and `options` are those of `varlen_attn`."""
    return _Sinks.apply(sinks, options, *arguments)  # type: ignore[no-any-return, no-untyped-call]


class _Sinks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sinks: Tensor, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, *bounds: Any) -> Any:
        from torch.nn.attention import varlen

        request = varlen.AuxRequest(lse=True)
        output, lse = varlen.varlen_attn(q, k, v, *bounds, return_aux=request, **options)
        total = torch.logaddexp(lse, sinks.float()[:, None])  # [heads, tokens]
        output.mul_((lse - total).exp().T[..., None])
        ctx.save_for_backward(sinks, q, k, v, output, total)
        ctx.bounds, ctx.options = bounds, options
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, q, k, v, output, total = ctx.saved_tensors
        scale, window = ctx.options["scale"], list(ctx.options["window_size"])
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=q.device)
        is_causal = window == [-1, 0]  # as `varlen_attn` decides it
        grads = torch.ops.torch_attn._varlen_attn_backward(
            grad.contiguous(), q, k, v, output, total, *ctx.bounds, is_causal, no_dropout, scale, window
        )
        grad_sinks = None
        if ctx.needs_input_grad[0]:
            sunk = (sinks.float()[:, None] - total).exp()
            grad_sinks = -(sunk * (grad * output).sum(-1, dtype=torch.float32).T).sum(1)
        return grad_sinks, None, *grads, *[None] * len(ctx.bounds)

"""Attention as plain matrix products over tiles of queries: for a CPU, and for what a GPU's kernels lack.

PyTorch's CPU flash kernel gains nothing from bf16 hardware; matrix products do. Like flash attention, this skips
what the causal mask hides and keeps no scores for the backward pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.data.packs import Segment
from finetune.model.kernels.layout import Layout, Scoring, visible

_TILE = 128


class _Tile(NamedTuple):
    rows: slice
    keys: slice
    probabilities: Tensor
    slope: Tensor | None
    """Of the soft cap, at each score."""
    sunk: Tensor | None
    """The probability that each row gives to its sink."""


def tiled_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    return _TiledAttention.apply(q, k, v, scoring.sinks, layout, scoring._replace(sinks=None))  # type: ignore[no-any-return, no-untyped-call]


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, layout: Layout, scoring: Scoring
    ) -> Tensor:
        kv_heads = k.shape[1]
        groups = q.shape[1] // kv_heads
        q, k, v = _by_kv_head(q, kv_heads), _by_kv_head(k, kv_heads), _by_kv_head(v, kv_heads)
        output = q.new_empty(*q.shape[:2], v.shape[2])
        for segment in layout.segments:
            keys, values = _seen(k, segment), _seen(v, segment)
            for tile in _tiles(q, keys, segment, groups, layout, scoring._replace(sinks=sinks)):
                output[:, tile.rows] = tile.probabilities @ values[:, tile.keys]
        ctx.save_for_backward(q, k, v, sinks)
        ctx.settings = groups, layout, scoring
        return _by_token(output, groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks = ctx.saved_tensors
        groups, layout, scoring = ctx.settings
        grad, grad_q = _by_kv_head(grad, len(k)), torch.empty_like(q)
        grad_k, grad_v = torch.zeros_like(k, dtype=torch.float32), torch.zeros_like(v, dtype=torch.float32)
        grad_sinks = torch.zeros_like(sinks, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        for segment in layout.segments:
            keys, values = _seen(k, segment), _seen(v, segment)
            for rows, seen, probabilities, slope, sunk in _tiles(
                q, keys, segment, groups, layout, scoring._replace(sinks=sinks)
            ):
                grad_probabilities = grad[:, rows] @ values[:, seen].mT
                # A sink has no value, so the softmax's backward pass is the same with it or without.
                grad_scores = torch._softmax_backward_data(grad_probabilities, probabilities, -1, q.dtype)
                if grad_sinks is not None and sunk is not None:
                    by_row = sunk * (grad_probabilities * probabilities).sum(-1, dtype=torch.float32)
                    grad_sinks -= by_row.view(len(k), -1, groups).sum(1).flatten()
                if slope is not None:
                    grad_scores *= slope
                grad_q[:, rows] = grad_scores @ keys[:, seen]
                _accumulate(grad_k, grad_scores.mT @ q[:, rows], segment, seen)
                _accumulate(grad_v, probabilities.mT @ grad[:, rows], segment, seen)
        grad_q = _by_token(grad_q.mul_(scoring.scale), groups)
        grad_k, grad_v = grad_k.mul_(scoring.scale).to(k.dtype), grad_v.to(v.dtype)
        return grad_q, grad_k.transpose(0, 1), grad_v.transpose(0, 1), grad_sinks, None, None


def _tiles(q: Tensor, keys: Tensor, segment: Segment, groups: int, layout: Layout, scoring: Scoring) -> Iterator[_Tile]:
    scale, window, softcap, sinks = scoring
    for start in range(segment.start, segment.end, _TILE):
        end = min(start + _TILE, segment.end)
        size, last = end - start, segment.context + end - segment.start
        first = max(0, last - size - window + 1) if window else 0
        rows = slice(start * groups, end * groups)
        scores = torch.baddbmm(q.new_empty(()), q[:, rows], keys[:, first:last].mT, beta=0, alpha=scale)
        slope = None
        if softcap:
            slope = 1 - scores.div_(softcap).tanh_().square()
            scores *= softcap
        masked = last - first if window else size
        if (shape := (size, masked, window, groups)) not in layout.masks:
            hidden = ~visible(size, masked, window, q.device).repeat_interleave(groups, 0)
            layout.masks[shape] = q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        scores[:, :, -masked:] += layout.masks[shape]
        if sinks is None:
            yield _Tile(rows, slice(first, last), scores.softmax(-1), slope, None)
        else:
            column = sinks.view(len(keys), groups).repeat(1, size)[..., None]  # [kv heads, rows, 1]
            shares = torch.cat([scores, column], -1).softmax(-1)
            yield _Tile(rows, slice(first, last), shares[..., :-1].contiguous(), slope, shares[..., -1])


def _seen(tensor: Tensor, segment: Segment) -> Tensor:
    """Of keys or values [kv heads, tokens, width], those of the segment's ancestors and then its own."""
    parts = [tensor[:, part.start : part.end] for part in segment.path]
    return torch.cat(parts, 1) if segment.parent else parts[0]


def _accumulate(total: Tensor, gradient: Tensor, segment: Segment, seen: slice) -> None:
    """`gradient` is for the positions `seen` of the segment's sequence. Adds it where those tokens lie in the pack."""
    for part in segment.path:
        first, last = max(seen.start, part.context), min(seen.stop, part.context + part.length)
        if first < last:
            offset = part.start - part.context
            total[:, first + offset : last + offset] += gradient[:, first - seen.start : last - seen.start]


def _by_kv_head(tensor: Tensor, kv_heads: int) -> Tensor:
    """The query heads that share a key head become consecutive rows, so one product serves them all."""
    return torch.unflatten(tensor, 1, (kv_heads, -1)).transpose(0, 1).contiguous().flatten(1, 2)


def _by_token(tensor: Tensor, groups: int) -> Tensor:
    return torch.unflatten(tensor, 1, (-1, groups)).transpose(0, 1).flatten(1, 2).contiguous()

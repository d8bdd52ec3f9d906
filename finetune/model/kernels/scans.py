"""The short convolution, the gated delta rule and Mamba-2's scan over a whole pack, in plain PyTorch.

Each starts afresh at an example, and goes on from a shared prefix. Tensors have a row for each token. The scans work in
fp32, as transformers' own do, and are run again in the backward pass, since they would keep more than the rest of
their layer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from finetune.data.packs import Segment
from finetune.model.kernels.layout import Layout
from finetune.model.kernels.recomputed import computed_once
from finetune.plan.kernels import chunk_size

# A pack's tree of segments, cut into chunks of one size, so that a scan can work on all examples at once.
# Within a chunk, a scan is a few matrix products. Only the state passes from a chunk to its children: the next chunk of
# its segment, or the first of each segment under it. Chunks are ordered by their depth in that tree, so the loop over
# states has one round for each level, however many examples there are.


class Level(NamedTuple):
    chunks: int
    carried: int
    """How many of them, from the first, have children and so need their final state."""
    parents: Tensor | None
    """Each one's place in the level above. None where that is its own place, as it is along a segment."""


class Chunks(NamedTuple):
    size: int
    levels: list[Level]
    tokens: Tensor
    """[chunks * size]: the token in each slot. A slot of padding repeats token 0."""
    is_real: Tensor
    """[chunks, 1, size]"""
    slots: Tensor
    """[tokens]: the slot of each token."""

    def gather(self, values: Tensor) -> Tensor:
        """From [tokens, heads, ...] to [chunks, heads, size, ...]. Padding comes last in a chunk."""
        return values.index_select(0, self.tokens).unflatten(0, (-1, self.size)).transpose(1, 2)  # type: ignore[no-any-return]

    def scatter(self, values: Tensor) -> Tensor:
        """The other way."""
        return values.transpose(1, 2).flatten(0, 1).index_select(0, self.slots)


class _Chunk(NamedTuple):
    start: int
    end: int
    parent: int | None
    """The `start` of the chunk before it."""
    depth: int


def chunks_of(layout: Layout) -> Chunks:
    if "chunks" not in layout.indices:
        layout.indices["chunks"] = _index(layout)
    return layout.indices["chunks"]  # type: ignore[no-any-return]


def _index(layout: Layout) -> Chunks:
    size = chunk_size([segment.length for segment in layout.segments])
    chunks = _cut(layout.segments, size)
    carried = {chunk.parent for chunk in chunks}
    chunks.sort(key=lambda chunk: (chunk.depth, chunk.start not in carried))
    levels, above = list[Level](), dict[int | None, int]()
    for depth, group in itertools.groupby(chunks, lambda chunk: chunk.depth):
        level = list(group)
        places = [above[chunk.parent] for chunk in level] if depth else []
        parents = layout.send(np.array(places)) if depth and places != list(range(levels[-1].carried)) else None
        levels.append(Level(len(level), sum(chunk.start in carried for chunk in level), parents))
        above = {chunk.start: place for place, chunk in enumerate(level)}
    tokens = np.array([chunk.start for chunk in chunks])[:, None] + np.arange(size)  # [chunks, size]
    is_real = tokens < np.array([chunk.end for chunk in chunks])[:, None]
    slots = np.flatnonzero(is_real)[tokens[is_real].argsort()]
    return Chunks(size, levels, *map(layout.send, ((tokens * is_real).ravel(), is_real[:, None], slots)))


def _cut(segments: Sequence[Segment], size: int) -> list[_Chunk]:
    chunks: list[_Chunk] = []
    last: dict[Segment | None, _Chunk] = {}
    for segment in segments:
        before = last.get(segment.parent)
        for index in range(math.ceil(segment.length / size)):
            start = segment.start + index * size
            parent, depth = (before.start, before.depth + 1) if before else (None, 0)
            chunks.append(before := _Chunk(start, min(start + size, segment.end), parent, depth))
        last[segment] = chunks[-1]
    return chunks


# The short convolution, the gated delta rule and Mamba-2's scan over a whole pack, in plain PyTorch.


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, layout: Layout) -> Tensor:
    """Causal, on each channel alone: `x` is [tokens, channels], and `weight` is [channels, width]."""
    tokens, own = _with_history(layout, weight.shape[1] - 1)
    spaced = functional.pad(x, (0, 0, 0, 1)).index_select(0, tokens)
    # As a channels-last image of one row, which a convolution takes without a transposed copy.
    image = spaced[None, None].permute(0, 3, 1, 2)
    mixed = functional.conv2d(image, weight[:, None, None], bias, groups=len(weight))
    output = mixed[0, :, 0].T.index_select(0, own)
    return ACT2FN[activation](output) if activation else output


def _with_history(layout: Layout, reach: int) -> tuple[Tensor, Tensor]:
    """Each segment's tokens after the `reach` that precede them; and where its own outputs then lie.

    The index after the pack's last token stands for a zero.
    """
    if reach not in layout.indices:
        nothing, pieces, own = np.full(reach, layout.segments[-1].end), [], []
        for number, segment in enumerate(layout.segments):
            ancestors = [np.arange(max(part.start, part.end - reach), part.end) for part in segment.path[:-1]]
            history = np.concatenate([nothing, *ancestors])
            pieces += [history[len(history) - reach :], np.arange(segment.start, segment.end)]
            own.append(pieces[-1] + number * reach)
        layout.indices[reach] = layout.send(np.concatenate(pieces)), layout.send(np.concatenate(own))
    return layout.indices[reach]  # type: ignore[no-any-return]


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, layout: Layout) -> Tensor:
    """`state = exp(g) * state`, then `state += beta * k (v - k @ state)`, and the output is `q @ state`.

    `q`, `k` and `v` are [tokens, heads, width], and `g` and `beta` are [tokens, heads]. `q` and `k` are normalized.
    """
    return _recomputed(_delta_rule, q, k, v, g, beta, chunks_of(layout))


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, chunks: Chunks) -> Tensor:
    dtype, groups = v.dtype, v.shape[1] // k.shape[1]
    q, k, v = (_wide(chunks.gather(each)) for each in (q, k, v))  # [chunks, heads, size, width]
    q, k = _unit(q) * q.shape[-1] ** -0.5, _unit(k)
    g, beta = (chunks.gather(each).float() * chunks.is_real for each in (g, beta))  # padding changes no state
    decays = _Decays(g)
    scores, overlaps = (_by_value_head(each @ k.mT, groups) * decays.between for each in (q, k))
    # What each token writes depends on what those before it in the chunk wrote: a triangular system.
    solved = torch.linalg.solve_triangular(
        overlaps * beta[..., None], torch.diag_embed(beta), upper=False, unitriangular=True
    )
    written = solved @ v
    if len(chunks.levels) == 1:
        return chunks.scatter((scores @ written).to(dtype))
    q, k = _by_value_head(q, groups), _by_value_head(k, groups)
    erased = (solved * decays.from_start.mT) @ k
    return chunks.scatter(_carry(chunks, decays, scores, q, k, written, erased).to(dtype))


def mamba2(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, layout: Layout) -> Tensor:
    """`state = exp(dt * A) * state + dt * B x`, and the output is `C @ state + D * x`.

    `x` is [tokens, heads, width], `dt` is [tokens, heads], and `B` and `C` are [tokens, groups, state size].
    """
    return _recomputed(_mamba2, x, dt, A, B, C, D, chunks_of(layout))


def _mamba2(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, chunks: Chunks) -> Tensor:
    groups, dt = x.shape[1] // B.shape[1], chunks.gather(dt).float() * chunks.is_real  # padding changes no state
    written = _wide(chunks.gather(x)) * dt[..., None]
    B, C, decays = _wide(chunks.gather(B)), _wide(chunks.gather(C)), _Decays(dt * A[:, None])
    scores = _by_value_head(C @ B.mT, groups) * decays.between
    if len(chunks.levels) == 1:
        output = scores @ written
    else:
        output = _carry(chunks, decays, scores, _by_value_head(C, groups), _by_value_head(B, groups), written)
    return chunks.scatter(output) + D[:, None] * x.float()


class _Decays:
    """How much of the state is left, from each token's log of that [chunks, heads, size]."""

    def __init__(self, logs: Tensor) -> None:
        size = logs.shape[-1]
        later = torch.ones(size, size, dtype=torch.bool, device=logs.device).triu(1)
        # Each span is summed alone. A difference of running totals loses its digits after a token that forgets much.
        spans = torch.where(later.mT, logs[..., None], 0).cumsum(-2)
        self.between = spans.masked_fill(later, -torch.inf).exp()
        """[chunks, heads, size, size]: from an earlier token to a later one, and 0 the other way."""
        self.from_start = logs.cumsum(-1)[..., None].exp()

    def to_end(self) -> Tensor:
        return self.between[:, :, -1, :, None]


def _carry(
    chunks: Chunks, decays: _Decays, scores: Tensor, q: Tensor, k: Tensor, written: Tensor, erased: Tensor | None = None
) -> Tensor:
    """The outputs, with the state [chunks, heads, key width, value width] handed down the tree a level at a time."""
    sizes = [level.chunks for level in chunks.levels]
    parts = (q * decays.from_start, k * decays.to_end(), decays.from_start[:, :, -1:], written)
    erasures = erased.split(sizes) if erased is not None else [None] * len(sizes)
    levels = zip(chunks.levels, erasures, *(each.split(sizes) for each in parts), strict=True)
    state: Tensor | None = None
    reads, writes = [], []
    for level, erasure, queries, keys, left, values in levels:
        if state is not None:
            state = state if level.parents is None else state.index_select(0, level.parents)
            values = values if erasure is None else values - erasure @ state
        reads.append(torch.zeros_like(values) if state is None else queries @ state)
        writes.append(values)
        if level.carried:
            added = _first(keys, level.carried).mT @ _first(values, level.carried)
            state = added if state is None else added.addcmul(_first(state, level.carried), _first(left, level.carried))
    return torch.cat(reads) + scores @ (written if erased is None else torch.cat(writes))


def _first(values: Tensor, count: int) -> Tensor:
    """Even a slice of everything costs two kernels in the backward pass."""
    return values if count == len(values) else values[:count]


def _recomputed(scan: Callable[..., Tensor], *arguments: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return scan(*arguments)
    *inputs, chunks = arguments

    def run(*inputs: Tensor) -> Tensor:
        return checkpoint(scan, *inputs, chunks, use_reentrant=False, preserve_rng_state=False)  # type: ignore[no-any-return]

    return computed_once(run, *inputs)  # or in a recomputed block it would run three times


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def _unit(vectors: Tensor) -> Tensor:
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)


def _by_value_head(values: Tensor, groups: int) -> Tensor:
    """Several value heads share a key head."""
    return values if groups == 1 else values[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2)

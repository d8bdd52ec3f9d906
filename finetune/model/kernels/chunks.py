"""A pack's tree of segments, cut into chunks of one size, so that a scan can work on all examples at once.

Within a chunk, a scan is a few matrix products. Only the state passes from a chunk to its children: the next chunk of
its segment, or the first of each segment under it. Chunks are ordered by their depth in that tree, so the loop over
states has one round for each level, however many examples there are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from finetune.data.packs import Segment
from finetune.model.kernels.layout import Layout
from finetune.plan.recurrence import chunk_size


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

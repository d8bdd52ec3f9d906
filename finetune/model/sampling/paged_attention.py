"""One pass of the sampler: the new tokens of many sequences, laid end to end, each attending to its own pages."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from finetune.model.images import Placed
from finetune.model.kernels.layout import Layout, Scoring, TwoWay
from finetune.model.sampling.pages import SCRATCH, Pages

# Plain attention takes this many of a prompt's queries at a time, and copies about this many keys.
_QUERIES_PER_CALL = 256
_KEYS_PER_CALL = 2048
# Rows that differ by more keys than this are not padded to one length.
_MOST_PADDING = 64


class Chunk(NamedTuple):
    """What one sequence adds in a pass."""

    ids: Sequence[int]
    writes: Sequence[int]
    """The page that each of them fills."""
    pages: NDArray[np.int64]
    """Of the whole sequence, up to the chunk's end."""
    wants_logits: bool
    placed: Sequence[Placed] = ()
    """Its images, by their indices in `ids`."""
    rotary: NDArray[np.int64] | None = None
    """[3, tokens], where an image has moved their positions."""


PADDING = Chunk([0], [SCRATCH], np.array([SCRATCH]), True)


class Inputs(NamedTuple):
    """Views of one tensor, so that one copy takes them to the device. The first four have a value for each token."""

    ids: Tensor
    positions: Tensor
    writes: Tensor
    starts: Tensor
    """Where its sequence begins in `pages`."""
    predicting: Tensor
    """The tokens whose logits are wanted."""
    tiles: Tensor
    """The bounds of the runs of tokens that one Triton program takes."""
    rotary: Tensor
    """[3 × tokens], for a model that may be shown images with a grid, and otherwise empty."""
    pages: Tensor


def flat_inputs(chunks: Sequence[Chunk], tile: int, has_grid: bool = False) -> tuple[Tensor, list[int]]:
    """`Inputs` end to end on the host, and the sizes of all but the last."""
    ids, positions, writes, starts, predicting, tiles = fields = [list[int]() for _ in range(6)]
    start = 0
    for chunk in chunks:
        count, length = len(chunk.ids), len(chunk.pages)
        tiles += range(len(ids), len(ids) + count, tile)
        ids += chunk.ids
        positions += range(length - count, length)
        writes += chunk.writes
        starts += [start] * count
        start += length
        if chunk.wants_logits:
            predicting.append(len(ids) - 1)
    tiles.append(len(ids))
    rotary: list[int] = []
    for axis in range(3 * has_grid):
        for chunk in chunks:
            length = len(chunk.pages)
            rotary += range(length - len(chunk.ids), length) if chunk.rotary is None else chunk.rotary[axis].tolist()
    fields.append(rotary)
    head = np.fromiter(itertools.chain(*fields), np.int64)
    return torch.from_numpy(np.concatenate([head, *(chunk.pages for chunk in chunks)])), list(map(len, fields))


class _Call(NamedTuple):
    """One call of plain attention: a few sequences with one query each, or one sequence with several."""

    tokens: slice
    pages: Tensor
    """[sequences × keys]"""
    mask: Tensor | None
    """[sequences, 1, queries × heads that share keys, keys]"""
    sequences: int


@dataclass(kw_only=True)
class PagedPass(Layout):
    cache: Pages
    chunks: Sequence[Chunk]
    flat: Tensor
    sizes: list[int]
    tile: int
    """The most tokens in one of `Inputs.tiles`."""
    triton: Any = None
    """The module `triton_kernels`, where it is used."""
    placed: Sequence[Placed] = ()

    def place_images(self, two_way_layers: str | None) -> None:
        placed, two_way = [], []
        first = 0
        for chunk in self.chunks:
            for each in chunk.placed:
                placed.append(each._replace(indices=first + each.indices))
                if two_way_layers:
                    queries = slice(first + int(each.indices[0]), first + int(each.indices[-1]) + 1)
                    two_way.append(TwoWay(queries, self.send(chunk.pages[: each.image.end])))
            first += len(chunk.ids)
        self.placed, self.two_way, self.two_way_layers = placed, two_way, two_way_layers

    @cached_property
    def inputs(self) -> Inputs:
        flat = self.flat.to(self.device, non_blocking=True)
        return Inputs(*flat.split([*self.sizes, len(flat) - sum(self.sizes)]))

    def intercept(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """From [1, heads, tokens, width] to [1, tokens, heads, width]."""
        q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
        new = torch.cat([k.flatten(1), v.flatten(1)], 1)
        table = self.cache.table(layer, new.shape[1], new)
        table.index_copy_(0, self.inputs.writes, new)
        return self.attend(q, table, k.shape[1], scoring)[None]

    def attend(self, q: Tensor, table: Tensor, kv_heads: int, scoring: Scoring) -> Tensor:
        """From [tokens, heads, width] to the same. The table already holds this pass's keys and values."""

        def seen_at(pages: Tensor) -> tuple[Tensor, Tensor]:
            k, v = table[pages].view(len(pages), 2, kv_heads, -1).unbind(1)
            return k, v

        return self.with_two_way(self._causal(q, table, kv_heads, scoring), q, seen_at, scoring)

    def _causal(self, q: Tensor, table: Tensor, kv_heads: int, scoring: Scoring) -> Tensor:
        if self.triton:
            return self.triton.attend(q, table, kv_heads, scoring, self.inputs, self.tile)  # type: ignore[no-any-return]
        kind = (scoring.window, q.shape[1] // kv_heads)
        if kind not in self.indices:
            self.indices[kind] = [self._plain_call(run, *kind, q) for run in _runs(self.chunks, scoring.window)]
        outputs = [
            _attend(q[call.tokens], self.cache.gather(table, call.pages), kv_heads, scoring, call)
            for call in self.indices[kind]
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _plain_call(self, run: list[_Queries], window: int | None, group: int, like: Tensor) -> _Call:
        keys = max(len(each.pages) for each in run)
        queries = run[0].size
        # A shorter sequence repeats its first page in front, where the mask hides it.
        pages = np.empty((len(run), keys), np.int64)
        for row, each in zip(pages, run, strict=True):
            row[:] = each.pages[0]
            row[keys - len(each.pages) :] = each.pages
        padding = np.array([keys - len(each.pages) for each in run])
        mask = None
        if queries > 1 or padding.any():
            distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)  # [queries, keys]
            is_hidden = (distance < 0) | (distance >= (window or keys)) | (np.arange(keys) < padding[:, None, None])
            by_head = self.send(is_hidden).repeat_interleave(group, 1)[:, None]
            mask = like.new_zeros(by_head.shape).masked_fill_(by_head, -torch.inf)
        return _Call(slice(run[0].first, run[-1].first + queries), self.send(pages.ravel()), mask, len(run))


class _Queries(NamedTuple):
    first: int
    size: int
    pages: NDArray[np.int64]
    """Those that any of them sees."""


def _runs(chunks: Sequence[Chunk], window: int | None) -> list[list[_Queries]]:
    """The pass's queries in order, with neighbours together where each has one query and they are alike in length."""
    runs: list[list[_Queries]] = []
    first = 0
    for chunk in chunks:
        for left in range(len(chunk.ids), 0, -_QUERIES_PER_CALL):
            count = min(left, _QUERIES_PER_CALL)
            position = len(chunk.pages) - left
            oldest = max(position - window + 1, 0) if window else 0
            queries = _Queries(first, count, chunk.pages[oldest : position + count])
            if runs and _may_join(runs[-1], queries):
                runs[-1].append(queries)
            else:
                runs.append([queries])
            first += count
    return runs


def _may_join(run: list[_Queries], queries: _Queries) -> bool:
    keys = len(run[0].pages)
    is_alike = abs(len(queries.pages) - keys) <= _MOST_PADDING
    return run[0].size == queries.size == 1 and is_alike and (len(run) + 1) * keys <= _KEYS_PER_CALL


def _attend(q: Tensor, seen: Tensor, kv_heads: int, scoring: Scoring, call: _Call) -> Tensor:
    tokens, heads, width = q.shape
    sequences, group = call.sequences, heads // kv_heads
    k, v = seen.view(sequences, -1, seen.shape[1]).tensor_split([kv_heads * width], 2)
    k = k.view(sequences, -1, kv_heads, width).transpose(1, 2)
    v = v.view(sequences, k.shape[2], kv_heads, -1).transpose(1, 2)
    # The heads that share keys stand in for further queries, so that no key is copied or read twice.
    if tokens == sequences:
        output = _softmax_product(q.view(sequences, kv_heads, group, width), k, v, call.mask, scoring)
    else:
        grouped = q.reshape(tokens, kv_heads, -1).transpose(0, 1).reshape(1, kv_heads, -1, width)
        output = _softmax_product(grouped, k, v, call.mask, scoring)[0].unflatten(1, (tokens, group)).transpose(0, 1)
    return output.reshape(tokens, heads, -1)


def _softmax_product(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    if not scoring.softcap and scoring.sinks is None:
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=scoring.scale)
    scores = ((q * scoring.scale) @ k.mT).float()  # [sequences, key heads, its queries, keys]
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if mask is not None:
        scores = scores + mask
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(q.shape[1], -1)
        total = torch.logaddexp(total, sinks.repeat(1, q.shape[2] // sinks.shape[1])[..., None])
    return (scores - total).exp().to(v.dtype) @ v

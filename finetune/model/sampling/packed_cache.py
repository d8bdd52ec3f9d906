"""A batch that is being decoded, for a model whose attention we can replace.

The prompts run as packs, so nothing is padded, and whatever they share is computed once. Their keys and values then go
into one tensor a layer, aligned at the right, so that every row's next token lands in the same column.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.data.examples import Example
from finetune.data.packs import Pack, pack_all
from finetune.model.kernels.layout import Layout, Scoring
from finetune.model.network import Network

# Columns that are allocated ahead. A generous limit on the length then costs nothing until it is used.
_RESERVED = 1024


class PackedCache:
    def __init__(self, network: Network, prompts: Sequence[Sequence[int]], new_tokens: int) -> None:
        self._network, self._prompts = network, prompts
        self._lengths = np.array([len(prompt) for prompt in prompts])
        """Of each row so far."""
        self._filled = int(self._lengths.max())
        self._columns = self._filled + min(new_tokens, _RESERVED)
        self._layers: dict[nn.Module, list[Tensor]] = {}
        """Keys and values, each [rows, heads, columns, width]."""

    def start(self) -> Tensor:
        """[rows, vocabulary]: the logits of each row's first token."""
        rows_of: dict[tuple[int, ...], list[int]] = {}
        for row, prompt in enumerate(self._prompts):
            rows_of.setdefault(tuple(prompt), []).append(row)
        # Only the token after the prompt counts as supervised, so the pack says where its logits are.
        examples = {
            Example(np.array([*prompt, 0]), np.arange(len(prompt) + 1) == len(prompt)): rows
            for prompt, rows in rows_of.items()
        }
        logits, order = [], []
        for pack in pack_all(list(examples), self._network.execution.packing):
            rows = [examples[row.sequences[0]] for row in pack.rows]
            logits.append(self._prefill(pack, rows))
            order += [row for each in rows for row in each]
        return torch.cat(logits)[self._send(np.argsort(order))]

    def advance(self, tokens: Tensor) -> Tensor:
        """From each row's latest token, the logits of its next."""
        positions, self._filled = self._send(self._lengths), self._filled + 1
        self._lengths = self._lengths + 1
        layout = _Decoding((), "", self._network.device, cache=self)
        return self._run(tokens.to(self._network.device)[:, None], positions[:, None], layout)[:, 0]

    def keep(self, rows: list[int]) -> None:
        """Row i becomes what row `rows[i]` was. Only those that move are copied."""
        moved = np.flatnonzero(np.array(rows) != np.arange(len(rows)))
        targets, sources, filled = self._send(moved), self._send(np.array(rows)[moved]), slice(self._filled)
        for tensors in self._layers.values():
            for tensor in tensors if len(moved) else ():
                tensor[targets.to(tensor.device), :, filled] = tensor[sources.to(tensor.device), :, filled]
            tensors[:] = [tensor[: len(rows)] for tensor in tensors]
        self._lengths = self._lengths[rows]

    def _prefill(self, pack: Pack, rows: list[list[int]]) -> Tensor:
        """`rows` has, for each of the pack's prompts, the rows that start with it."""
        by_last_token = {segment.end - 1: segment for segment in pack.segments}
        sources = np.zeros((len(rows), self._filled), np.int64)  # the padding repeats a token, and is masked
        for index, place in enumerate(pack.predicting):
            tokens = np.concatenate([np.arange(part.start, part.end) for part in by_last_token[int(place)].path])
            sources[index, -len(tokens) :] = tokens
        copies = np.repeat(np.arange(len(rows)), [len(each) for each in rows])
        places = self._send(np.concatenate(rows)), self._send(sources[copies])
        network, predicting = self._network, self._send(pack.predicting)
        layout = _Prefilling(pack.segments, network.execution.attention, network.device, cache=self, places=places)
        with network.head.register_forward_pre_hook(lambda _, args: args[0][:, predicting.to(args[0].device)]):
            logits = self._run(self._send(pack.ids)[None], self._send(pack.positions)[None], layout)[0]
        # A model that multiplies by its head's weight without calling the module gives them for every token.
        return (logits if len(logits) == len(rows) else logits[predicting])[self._send(copies)]

    def store(self, layer: nn.Module, k: Tensor, v: Tensor, rows: Tensor, sources: Tensor) -> None:
        """From a pack's [1, heads, tokens, width]."""
        if layer not in self._layers:
            shapes = ((len(self._prompts), each.shape[1], self._columns, each.shape[3]) for each in (k, v))
            self._layers[layer] = [k.new_empty(shape) for shape in shapes]
        rows, sources = rows.to(k.device), sources.to(k.device)
        for stored, new in zip(self._layers[layer], (k, v), strict=True):
            stored[rows, :, : self._filled] = new[0][:, sources].transpose(0, 1)

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, masks: dict[Any, Any]
    ) -> Tensor:
        """From one token's [rows, heads, 1, width] to [rows, 1, heads, width]."""
        if self._filled > self._layers[layer][0].shape[2]:
            self._layers[layer] = [functional.pad(each, (0, 0, 0, _RESERVED)) for each in self._layers[layer]]
        keys, values = self._layers[layer]
        keys[:, :, self._filled - 1], values[:, :, self._filled - 1] = k[:, :, 0], v[:, :, 0]
        count = min(int(self._lengths.max()), scoring.window or self._filled)
        seen = slice(self._filled - count, self._filled)
        if (count, q.device) not in masks:
            is_padding = torch.from_numpy(np.arange(count, 0, -1) > self._lengths[:, None]).to(q.device)
            masks[count, q.device] = q.new_zeros(is_padding.shape).masked_fill_(is_padding, -torch.inf)[:, None, None]
        # The heads that share keys stand in for a sequence of queries, so that no key is copied or read twice.
        grouped = q.reshape(len(q), keys.shape[1], -1, q.shape[-1])
        output = _attention(grouped, keys[:, :, seen], values[:, :, seen], masks[count, q.device], scoring)
        return output.reshape(len(q), 1, q.shape[1], -1)

    def _run(self, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        output = self._network.base(input_ids=ids, position_ids=positions, pack_layout=layout, use_cache=False)
        return output.logits.to(self._network.device)  # type: ignore[no-any-return]

    def _send(self, values: Any) -> Tensor:
        return torch.from_numpy(values).to(self._network.device, torch.int64, non_blocking=True)


@dataclass(kw_only=True)
class _Prefilling(Layout):
    cache: PackedCache
    places: tuple[Tensor, Tensor]

    def intercept(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> None:
        self.cache.store(layer, k, v, *self.places)


@dataclass(kw_only=True)
class _Decoding(Layout):
    cache: PackedCache

    def intercept(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        return self.cache.attend(layer, q, k, v, scoring, self.masks)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    if not scoring.softcap and scoring.sinks is None:
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=scoring.scale)
    scores = ((q * scoring.scale) @ k.mT).float()  # [rows, key heads, heads for each, keys]
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores + mask
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        total = torch.logaddexp(total, scoring.sinks.float().view(*q.shape[1:3], 1))
    return (scores - total).exp().to(v.dtype) @ v

"""The two caches of a batch that is being decoded."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from transformers.generation.utils import ALL_CACHE_NAMES

from finetune.data.examples import Example
from finetune.data.packs import Pack, pack_all
from finetune.model.kernels.layout import Layout, Scoring
from finetune.model.network import Network

# A batch that is being decoded, for a model whose attention we can replace.
# The prompts run as packs, so nothing is padded, and whatever they share is computed once. Their keys and values then
# go into one tensor a layer, aligned at the right, so that every row's next token lands in the same column.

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


# A batch that is being decoded by the model's own code and cache, as a recurrent model's must be.

# The scans pad a shorter prompt to this length.
_SCAN_CHUNK = 64


class OwnCache:
    def __init__(self, network: Network, prompts: Sequence[Sequence[int]], new_tokens: int) -> None:
        self._network, self._prompts = network, [tuple(prompt) for prompt in prompts]
        self._accepted = inspect.signature(network.base.forward).parameters
        self._cache_name = next((name for name in ALL_CACHE_NAMES if name in self._accepted), None)
        self._cache: Any = None

    def start(self) -> Tensor:
        """[rows, vocabulary]: the logits of each row's first token. Equal prompts run once."""
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(self._prompts))}
        width, device = max(map(len, places)), self._network.device
        ids = torch.tensor([[each[0]] * (width - len(each)) + list(each) for each in places], device=device)
        mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in places], device=device)
        logits = self._prefill(ids, mask)
        rows = [places[prompt] for prompt in self._prompts]
        self.keep(rows)
        return logits[rows]

    def _prefill(self, ids: Tensor, mask: Tensor) -> Tensor:
        """A pack's worth of prompts at a time, since a scan takes far more memory for a token than the cache does."""
        count, width = ids.shape
        at_once = max(self._network.execution.pack_tokens // max(width, _SCAN_CHUNK), 1)
        logits, whole = [], None
        for start in range(0, count, at_once):
            rows = slice(start, start + at_once)
            self._ids, self._mask, self._cache = ids[rows], mask[rows], None
            logits.append(self._run(width))
            if count <= at_once:
                whole = self._cache
            elif hasattr(self._cache, "layers"):
                whole = _placed(self._cache, whole, rows, count)
        self._ids, self._mask, self._cache = ids, mask, whole
        return torch.cat(logits)

    def advance(self, tokens: Tensor) -> Tensor:
        """From each row's latest token, the logits of its next."""
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)[:, None]], 1)
        # LongRoPE's frequencies change at this length, and those of the cached keys with them.
        if self._ids.shape[1] - 1 == self._network.facts.rope_threshold:
            self._cache = None
        return self._run(self._ids.shape[1] if self._cache is None else 1)

    def keep(self, rows: list[int]) -> None:
        """Row i becomes what row `rows[i]` was."""
        self._ids, self._mask = self._ids[rows], self._mask[rows]
        if hasattr(self._cache, "reorder_cache"):
            self._cache.reorder_cache(torch.tensor(rows, device=self._network.device))
        else:  # it is built again from the tokens
            self._cache = None

    def _run(self, new: int) -> Tensor:
        offered = {
            # Without attention there are no earlier tokens to hide, and the mask must be as long as the input.
            "attention_mask": self._mask if self._network.facts.attention else self._mask[:, -new:],
            "position_ids": (self._mask.cumsum(1) - 1).clamp(min=0)[:, -new:],
            "logits_to_keep": 1,
            "use_cache": True,
            self._cache_name: self._cache,
        }
        inputs = {name: value for name, value in offered.items() if name and name in self._accepted}
        output = self._network.base(input_ids=self._ids[:, -new:], **inputs)
        self._cache = output.get(self._cache_name)
        return output.logits[:, -1].to(self._network.device)  # type: ignore[no-any-return]


def _placed(part: Any, whole: Any, rows: slice, count: int) -> Any:
    """A cache of `count` rows, with `part` as these ones. The first part becomes that cache."""
    if whole is None:
        part.reorder_cache(torch.arange(count).clamp(max=rows.stop - 1))
        return part
    for target, source in zip(_by_row(whole), _by_row(part), strict=True):
        target[rows] = source
    return whole


def _by_row(cache: Any) -> list[Tensor]:
    """Its keys, values and states."""
    held = tree_leaves([vars(layer) for layer in cache.layers])
    return [each for each in held if isinstance(each, Tensor) and each.ndim > 1]

"""A batch that is being decoded by the model's own code and cache, as a recurrent model's must be."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.generation.utils import ALL_CACHE_NAMES

from finetune.data.tokens.vision import Vision, positions_of
from finetune.model.images import Placed, own_inputs, placed_in, showing
from finetune.model.network import Network
from finetune.model.sampling.generation import Generation

# The scans pad a shorter prompt to this length.
_SCAN_CHUNK = 64


class OwnCache:
    def __init__(self, network: Network, rows: Sequence[Generation]) -> None:
        self._network = network
        self._rows = list(rows)
        self._accepted = inspect.signature(network.base.forward).parameters
        self._cache_name = next((name for name in ALL_CACHE_NAMES if name in self._accepted), None)
        self._cache: Any = None

    def start(self) -> Tensor:
        """[rows, vocabulary]: the logits of each row's first token. Equal prompts run once."""
        distinct = {tuple(row.keys): row for row in self._rows}
        places = {keys: place for place, keys in enumerate(distinct)}
        rows = [places[tuple(row.keys)] for row in self._rows]
        prompts = [row.tokens for row in distinct.values()]
        width, device = max(map(len, prompts)), self._network.device
        ids = torch.tensor([[each[0]] * (width - len(each)) + each for each in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=device)
        logits = self._prefill(ids, mask, list(distinct.values()))
        self.keep(rows)
        return logits[rows]

    def _prefill(self, ids: Tensor, mask: Tensor, distinct: list[Generation]) -> Tensor:
        """A pack's worth of prompts at a time, since a scan takes far more memory for a token than the cache does."""
        count, width = ids.shape
        at_once = max(self._network.execution.pack_tokens // max(width, _SCAN_CHUNK), 1)
        logits, whole = [], None
        for start in range(0, count, at_once):
            rows = slice(start, start + at_once)
            self._ids, self._mask, self._cache = ids[rows], mask[rows], None
            self._rows = distinct[rows]
            logits.append(self._run(width))
            if count <= at_once:
                whole = self._cache
            elif hasattr(self._cache, "layers"):
                whole = _placed(self._cache, whole, rows, count)
        self._ids, self._mask, self._cache = ids, mask, whole
        self._rows = distinct
        return torch.cat(logits)

    def advance(self, latest: list[int]) -> Tensor:
        """From each row's latest token, the logits of its next."""
        tokens = torch.tensor(latest, device=self._network.device)
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)[:, None]], 1)
        # LongRoPE's frequencies change at this length, and those of the cached keys with them.
        if self._ids.shape[1] - 1 == self._network.facts.rope_threshold:
            self._cache = None
        return self._run(self._ids.shape[1] if self._cache is None else 1)

    def keep(self, rows: list[int]) -> None:
        """Row i becomes what row `rows[i]` was."""
        self._ids, self._mask = self._ids[rows], self._mask[rows]
        self._rows = [self._rows[row] for row in rows]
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
        ids = self._ids[:, -new:]
        placed: list[Placed] = []
        if self._network.tower and any(row.request.media for row in self._rows):
            placed, further = self._images(self._network.tower.vision, ids)
            inputs |= further
        with showing(self._network.base, self._network.tower, placed):
            output = self._network.base(input_ids=ids, **inputs)
        self._cache = output.get(self._cache_name)
        return output.logits[:, -1].to(self._network.device)  # type: ignore[no-any-return]

    def _images(self, vision: Vision, ids: Tensor) -> tuple[list[Placed], dict[str, Tensor]]:
        """For a pass over these last columns. Rows are padded on the left."""
        new = ids.shape[1]
        placed, positions = [], []
        for place, (row, length) in enumerate(zip(self._rows, self._mask.sum(1).tolist(), strict=True)):
            read = range(max(length - new, 0), length)
            padding = new - len(read)
            media = row.request.media
            placed += placed_in(row.request.prompt, media, vision.token_id, read, place * new + padding)
            positions.append(np.pad(positions_of(length, media)[:, read.start :], ((0, 0), (padding, 0))))
        return placed, own_inputs(vision, placed, np.concatenate(positions, 1), ids)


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

"""A batch that is being decoded by the model's own code and cache, as a recurrent model's must be."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.generation.utils import ALL_CACHE_NAMES

from finetune.model.network import Network

# The scans pad a shorter prompt to this length.
_SCAN_CHUNK = 64


class OwnCache:
    def __init__(self, network: Network, prompts: Sequence[Sequence[int]]) -> None:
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

"""A batch that is being decoded by the model's own code and cache, as a recurrent model's must be."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from finetune.model.network import Network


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
        self._ids = torch.tensor([[each[0]] * (width - len(each)) + list(each) for each in places], device=device)
        self._mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in places], device=device)
        logits, rows = self._run(width), [places[prompt] for prompt in self._prompts]
        self.keep(rows)
        return logits[rows]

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

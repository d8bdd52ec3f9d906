"""A base's tensors with the values that a quantized run trained against, one at a time and in the files' layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from finetune.model.weights.quantized import through_quantization
from finetune.model.weights.shards import Destination
from finetune.plan.precision import Precision


class AsTrained:
    def __init__(
        self,
        read: Callable[[str], Tensor],
        destinations: Mapping[str, Destination],
        outline: Any,
        quantized: set[str],
        precision: Precision,
        device: torch.device,
    ) -> None:
        """`quantized` names parameters of the `outline`."""
        self._read, self._destinations, self._precision, self._device = read, destinations, precision, device
        self._shapes = {name: each.shape for name, each in outline.named_parameters() if name in quantized}
        self._transposed = {f"{name}.weight" for name, module in outline.named_modules() if isinstance(module, Conv1D)}
        self._pieces: dict[str, list[str]] = defaultdict(list)
        for name, found in destinations.items():
            self._pieces[found.parameter].append(name)
        # Files list a block's experts in turn, each with its two tensors.
        self._whole = lru_cache(maxsize=2)(self._quantize_whole)

    def __call__(self, name: str) -> Tensor:
        parameter, expert, part, parts, _ = self._destinations[name]
        if parameter not in self._shapes:
            return self._read(name)
        if len(self._pieces[parameter]) > 1:
            whole = self._whole(parameter)
            return (whole if expert is None else whole[expert]).chunk(parts)[part]
        stored = self._read(name)
        if parameter in self._transposed or (stored.ndim == 3 and stored.shape != self._shapes[parameter]):
            return through_quantization(stored.mT, self._precision, self._device).mT
        return through_quantization(stored, self._precision, self._device)

    def _quantize_whole(self, parameter: str) -> Tensor:
        """The model holds these pieces as one tensor, and its scales are quantized together."""
        names = sorted(self._pieces[parameter], key=lambda name: self._destinations[name][1:3])
        whole = torch.cat([self._read(name) for name in names]).reshape(self._shapes[parameter])
        return through_quantization(whole, self._precision, self._device)

"""Where each example lies in a pack, in the forms that attention kernels want."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finetune.plan.memory import KEPT_PREFIX_SHARE, KEYS_PER_CALL


class Segment(NamedTuple):
    """Tokens `start` to `end`, which attend to the pack's first `prefix` tokens and then to each other."""

    start: int
    end: int
    prefix: int


class Call(NamedTuple):
    """The arguments of a variable-length kernel, for some neighbouring segments."""

    queries: int
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    longest_query: int
    longest_key: int
    key_order: Tensor | None
    """Repeats the prefix before each example."""


@dataclass
class Layout:
    prefix: int
    lengths: tuple[int, ...]
    kernel: str
    device: torch.device
    masks: dict[Any, Tensor] = field(default_factory=dict)
    """Made by the first layer that needs one, and used by the rest."""

    @cached_property
    def segments(self) -> list[Segment]:
        bounds = itertools.pairwise(itertools.accumulate(self.lengths, initial=self.prefix))
        shared = [Segment(0, self.prefix, 0)] if self.prefix else []
        return shared + [Segment(start, end, self.prefix) for start, end in bounds]

    @property
    def keeps_copies(self) -> bool:
        """Whether a copy of the prefix's keys for each example is little enough to keep for the backward pass."""
        return self.prefix * len(self.lengths) <= KEPT_PREFIX_SHARE * self.segments[-1].end

    @cached_property
    def calls(self) -> list[Call]:
        groups: list[list[Segment]] = [[]]
        keys = 0
        for segment in self.segments:
            size = segment.end - segment.start + segment.prefix
            if groups[-1] and keys + size > KEYS_PER_CALL and not self.keeps_copies:
                groups.append([])
                keys = 0
            groups[-1].append(segment)
            keys += size
        return [self._call(group) for group in groups]

    def _call(self, segments: list[Segment]) -> Call:
        queries = [end - start for start, end, _ in segments]
        keys = [end - start + prefix for start, end, prefix in segments]
        spans = [span for start, end, prefix in segments for span in ((0, prefix), (start, end))]
        order = self._send(np.concatenate([np.arange(*span) for span in spans])) if self.prefix else None
        cu_seqlens_q, cu_seqlens_k = (self._send(np.cumsum([0, *sizes], dtype=np.int32)) for sizes in (queries, keys))
        return Call(sum(queries), cu_seqlens_q, cu_seqlens_k, max(queries), max(keys), order)

    def _send(self, values: NDArray[Any]) -> Tensor:
        """A blocking copy would make the host wait for every kernel that it has queued."""
        return torch.from_numpy(values).to(self.device, non_blocking=True)


def visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """A causal mask aligned at the bottom right: the last query sits on the last key."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    return (distance >= 0) & (distance < (window or keys))

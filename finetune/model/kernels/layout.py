"""Where each example lies in a pack, in the forms that attention kernels want."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Segment(NamedTuple):
    """Tokens `start` to `end`, which attend to the pack's first `prefix` tokens and then to each other."""

    start: int
    end: int
    prefix: int


class Offsets(NamedTuple):
    queries: Tensor
    keys: Tensor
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

    @cached_property
    def offsets(self) -> Offsets:
        queries = [end - start for start, end, _ in self.segments]
        keys = [end - start + prefix for start, end, prefix in self.segments]
        spans = [span for start, end, prefix in self.segments for span in ((0, prefix), (start, end))]
        order = torch.cat([torch.arange(*span) for span in spans]).to(self.device) if self.prefix else None

        def cumulative(sizes: list[int]) -> Tensor:
            return torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device=self.device)

        return Offsets(cumulative(queries), cumulative(keys), max(queries), max(keys), order)


def visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """A causal mask aligned at the bottom right: the last query sits on the last key."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    return (distance >= 0) & (distance < (window or keys))

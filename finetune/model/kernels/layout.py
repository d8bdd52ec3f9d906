"""A pack's tree of segments, in the forms that kernels want."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from finetune.data.packs import Segment
from finetune.data.tokens.vision import Media
from finetune.plan.activations import KEPT_PREFIX_SHARE, KEYS_PER_CALL


class Scoring(NamedTuple):
    """How one layer turns its queries and keys into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads]: one more score in each softmax, which has no value."""


class Call(NamedTuple):
    """The arguments of a variable-length kernel, for some neighbouring segments."""

    segments: list[Segment]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    key_order: Tensor | None
    """Indices into the pack that put a copy of its ancestors before each segment. None if no segment has any."""

    @property
    def queries(self) -> int:
        return sum(segment.length for segment in self.segments)


class TwoWay(NamedTuple):
    """An image whose tokens all see each other."""

    queries: slice
    keys: Tensor
    """Where to find every token of its sequence, up to the image's last."""


@dataclass
class Layout:
    segments: Sequence[Segment]
    kernel: str
    device: torch.device
    masks: dict[Any, Tensor] = field(default_factory=dict)
    """Made by the first layer that needs one, and used by the rest."""
    indices: dict[Any, Any] = field(default_factory=dict)
    """The same, for the recurrent layers."""
    copies: dict[torch.device, Layout] = field(default_factory=dict)
    """For the other devices of a model that is spread over several."""
    two_way: Sequence[TwoWay] = ()
    two_way_layers: str | None = None
    """`all`, or `sliding`."""

    def intercept(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor | None:
        """For the sampler, which keeps each layer's keys and values, and may give attention's result itself."""
        return None

    def with_two_way(
        self, causal: Tensor, q: Tensor, seen_at: Callable[[Tensor], tuple[Tensor, Tensor]], scoring: Scoring
    ) -> Tensor:
        """Attention's result, with the rows of such images computed again. No kernel then needs to know of them.

        `seen_at` gives the keys and values at `TwoWay.keys`. All tensors are [tokens, heads, width].
        """
        if not self.two_way or (self.two_way_layers == "sliding" and not scoring.window):
            return causal
        pieces, done = [], 0
        for queries, keys in self.two_way:
            count = queries.stop - queries.start
            keys = keys[-(count + scoring.window - 1) :] if scoring.window else keys
            mask = None
            if scoring.window and len(keys) > scoring.window:  # the window bounds only how far back it sees
                places = torch.arange(len(keys), device=q.device)
                mask = places[-count:, None] - places < scoring.window
            k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in seen_at(keys.to(q.device)))
            own_q, k, v = (each.transpose(0, 1)[None] for each in (q[queries], k, v))
            attended = functional.scaled_dot_product_attention(own_q, k, v, mask, scale=scoring.scale)
            pieces += [causal[done : queries.start], attended[0].transpose(0, 1)]
            done = queries.stop
        return torch.cat([*pieces, causal[done:]])

    def see_both_ways(self, media: Sequence[Media], layers: str) -> None:
        """For a pack's images."""
        found = []
        for image in media:
            segment = next(each for each in self.segments if image.start < each.end)
            keys = np.concatenate([np.arange(part.start, min(part.end, image.end)) for part in segment.path])
            found.append(TwoWay(slice(image.start, image.end), self.send(keys)))
        self.two_way, self.two_way_layers = found, layers

    @cached_property
    def longest(self) -> int:
        """The most keys that any query could see."""
        return max(segment.context + segment.length for segment in self.segments)

    @cached_property
    def copied_keys(self) -> int:
        """The kernels know no trees, so each segment gets a copy of its ancestors' keys and values."""
        return sum(segment.context for segment in self.segments)

    @property
    def keeps_copies(self) -> bool:
        """Whether those copies are few enough to keep for the backward pass."""
        return self.copied_keys <= KEPT_PREFIX_SHARE * self.segments[-1].end

    @cached_property
    def calls(self) -> list[Call]:
        """One; or, where there are many copies, enough that each has about `KEYS_PER_CALL` keys."""
        groups: list[list[Segment]] = [[]]
        keys = 0
        for segment in self.segments:
            size = segment.context + segment.length
            if groups[-1] and keys + size > KEYS_PER_CALL and not self.keeps_copies:
                groups.append([])
                keys = 0
            groups[-1].append(segment)
            keys += size
        return [self._call(group) for group in groups]

    def _call(self, segments: list[Segment]) -> Call:
        queries = [segment.length for segment in segments]
        keys = [segment.context + segment.length for segment in segments]
        key_order = None
        if self.copied_keys:
            seen = [np.arange(part.start, part.end) for segment in segments for part in segment.path]
            key_order = self.send(np.concatenate(seen))
        cu_seqlens_q, cu_seqlens_k = (self.send(np.cumsum([0, *sizes], dtype=np.int32)) for sizes in (queries, keys))
        return Call(segments, cu_seqlens_q, cu_seqlens_k, max(queries), max(keys), key_order)

    def send(self, values: NDArray[Any]) -> Tensor:
        """A blocking copy would make the host wait for every kernel that it has queued."""
        return torch.from_numpy(values).to(self.device, non_blocking=True)


def visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """A causal mask aligned at the bottom right: the last query sits on the last key."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    return (distance >= 0) & (distance < (window or keys))

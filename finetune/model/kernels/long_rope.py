"""Rotary scaling that depends on the length (LongRoPE and dynamic NTK), decided for each example of a pack.

transformers takes the largest position that it is given for the length, so one long example would change them all.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from finetune.data.packs import Pack


@contextmanager
def rotating_by_length(decoder: nn.Module, pack: Pack, threshold: int | None) -> Iterator[None]:
    lengths = [len(sequence.ids) for row in pack.rows for sequence in row.sequences] if threshold else []
    if not threshold or max(lengths, default=0) <= threshold:
        yield
        return
    if len(lengths) != len(pack.segments):
        raise NotImplementedError("examples with different rotary frequencies cannot share a prefix")
    by_token = np.repeat(lengths, [segment.length for segment in pack.segments])
    embeddings = [module for module in decoder.children() if hasattr(module, "rope_type")]
    for embedding in embeddings:
        # LongRoPE has one set of frequencies for all longer examples.
        longest = threshold + 1 if embedding.rope_type == "longrope" else None
        embedding.forward = partial(_by_length, embedding, by_token.clip(threshold, longest))
    try:
        yield
    finally:
        for embedding in embeddings:
            del embedding.forward


def _by_length(embedding: Any, lengths: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The model's own cosines and sines, from one call for each length, with that length's last position added."""

    def own(positions: Tensor) -> Any:
        return type(embedding).forward(embedding, x, positions[None], *args, **kwargs)

    def send(indices: Any) -> Tensor:
        return torch.from_numpy(indices).to(x.device, non_blocking=True)

    shape = x.shape[:2]
    positions, order = position_ids.expand(shape).flatten(), lengths.argsort(kind="stable")
    parts = []
    for length in np.unique(lengths):
        own(positions[:1] * 0)  # dynamic scaling remembers the longest that it has seen, until it sees a short one
        last = positions.new_full((1,), int(length) - 1)
        parts.append(
            [each[0, :-1] for each in own(torch.cat([positions[send(np.flatnonzero(lengths == length))], last]))]
        )
    own(positions[:1] * 0)
    return tuple(torch.cat(each)[send(order.argsort())].unflatten(0, shape) for each in zip(*parts, strict=True))

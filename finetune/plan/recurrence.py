"""How the plain scans of `model/kernels/scans.py` cut a pack into chunks, and what that costs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from finetune.plan.facts import Mixers

_SIZES = range(8, 65, 8)
# Handing a state from one chunk to the next costs about as much as this many tokens.
_STATE_COST = 32
# How many fp32 tensors of each of four sizes (values, scores, keys, states) are moved in the forward pass, are moved in
# the backward pass, and are alive at its peak. They are fitted to traces of 18 shapes, each to within 30%.
_TENSORS = {
    "delta": ((13, 21, 13, 15), (35, 69, 52, 52), (4.2, 9.3, 4.5, 4.5)),
    "mamba2": ((17, 13, 3.5, 12), (35, 38, 18, 40), (6.1, 4.9, 2.3, 2.9)),
}
_LAUNCHES = {"delta": (43, 6), "mamba2": (27, 4)}  # at least, and for each further level of chunks


class ScanCost(NamedTuple):
    """Of one layer. The backward pass runs the scan again, and has three times the launches."""

    forward_bytes: float = 0
    backward_bytes: float = 0
    peak_bytes: float = 0
    launches: float = 0


def chunk_size(lengths: Sequence[float]) -> int:
    """For segments of these lengths: small chunks need less padding, and large ones fewer states."""

    def cost(size: int) -> float:
        chunks = sum(math.ceil(length / size) for length in lengths)
        return chunks * size + _STATE_COST * (chunks - len(lengths))

    return min(_SIZES, key=cost)


def scan_cost(mixers: Mixers | None, tokens: float, length: float) -> ScanCost:
    """For a pass of examples of that length."""
    if mixers is None or mixers.scan is None or not tokens:
        return ScanCost()
    length = min(length, tokens)
    size = chunk_size([length])
    levels, examples = math.ceil(length / size), tokens / length
    slots = examples * levels * size
    sizes = (
        slots * mixers.heads * mixers.value_dim,
        slots * mixers.heads * size,
        slots * (mixers.heads if levels > 1 else mixers.key_heads) * mixers.key_dim,
        examples * (levels - 1) * mixers.heads * mixers.key_dim * mixers.value_dim,
    )
    totals = (4 * sum(n * each for n, each in zip(counts, sizes, strict=True)) for counts in _TENSORS[mixers.scan])
    least, per_level = _LAUNCHES[mixers.scan]
    return ScanCost(*totals, launches=least + per_level * (levels - 1))  # type: ignore[misc]

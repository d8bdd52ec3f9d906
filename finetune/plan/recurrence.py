"""The size of the chunks that a scan cuts a pack into."""

from __future__ import annotations

import math
from collections.abc import Sequence

_SIZES = range(8, 65, 8)
# Handing a state from one chunk to the next costs about as much as this many tokens.
_STATE_COST = 32


def chunk_size(lengths: Sequence[float]) -> int:
    """For segments of these lengths: small chunks need less padding, and large ones fewer states."""

    def cost(size: int) -> float:
        chunks = sum(math.ceil(length / size) for length in lengths)
        return chunks * size + _STATE_COST * (chunks - len(lengths))

    return min(_SIZES, key=cost)

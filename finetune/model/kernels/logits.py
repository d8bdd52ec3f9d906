"""The head's product on a CPU, a block of the vocabulary at a time.

MKL multiplies a few rows by tens of thousands of columns at about half of its rate on blocks that stay in the cache.
"""

from __future__ import annotations

import torch
from torch import Tensor

_BLOCK = 512


def blocked(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = hidden.new_empty(len(hidden), len(weight))
    for rows, columns in zip(weight.split(_BLOCK), logits.split(_BLOCK, 1), strict=True):
        torch.mm(hidden, rows.T, out=columns)
    return logits if bias is None else logits.add_(bias)

"""Add a pass's 16-bit gradients into their stretch of the fp32 buffer."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def plain(total: Tensor, gradients: Sequence[Tensor]) -> None:
    for part, gradient in zip(total.split([each.numel() for each in gradients]), gradients, strict=True):
        part.view(gradient.shape).add_(gradient)


def fused(total: Tensor, gradients: Sequence[Tensor]) -> None:
    """Two kernels for any number of tensors. `_foreach_add_` would launch one for each, as the dtypes differ."""
    flat = [gradient.flatten() for gradient in gradients]
    total.add_(torch.cat(flat) if len(flat) > 1 else flat[0])

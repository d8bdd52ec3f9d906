"""A matrix product for each expert, over rows that are sorted by expert. `ends` says where each expert's rows end.

PyTorch has one kernel for this only on sm_90 and sm_100, in bf16. On other cards it waits for `ends` and then launches
a product for each expert, so there the plan takes ours.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.moe import _can_use_grouped_mm, _grouped_mm

from finetune.model.kernels.compiled import Region

# With three stages in flight this takes 48 KiB of shared memory, so that two programs fit on a consumer card's core.
_TILE, _DEPTH = 128, 32
_LAUNCH = {"num_warps": 8, "num_stages": 3}
_SMALLEST_DOT = 16


class GroupedProducts(NamedTuple):
    product: Callable[[Tensor, Tensor, Tensor], Tensor]
    """From `x` [rows, inputs], `weight` [experts, inputs, outputs] and `ends`, to [rows, outputs]."""
    outer: Callable[[Tensor, Tensor, Tensor], Tensor]
    """From `x` [rows, inputs], `grad` [rows, outputs] and `ends`, to the weight's gradient."""


class TritonRegion(Region):
    """A region whose kernel is written by hand. Its `function` is the same in PyTorch."""

    def __init__(self, function: Callable[..., Tensor], launch: Callable[..., Tensor]) -> None:
        super().__init__(function)
        self.launch = launch

    @property
    def _compiled(self) -> Callable[..., Any]:
        return self.launch


def _product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return _grouped_mm(x, weight, ends)  # type: ignore[no-any-return]


def _outer(x: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    if not _can_use_grouped_mm(x, grad, ends):  # before Ampere, PyTorch has not even the loop
        sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
        return torch.stack([rows.T @ grads for rows, grads in zip(x.split(sizes), grad.split(sizes), strict=True)])
    return torch._grouped_mm(x.T, grad, ends)


def _launch_product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    from finetune.model.kernels.grouped_triton import product_kernel

    experts, inputs, outputs = weight.shape
    output = x.new_empty(len(x), outputs)
    block_out = _block(outputs, _TILE)
    row_tiles = len(x) // _TILE + experts
    product_kernel[(row_tiles * math.ceil(outputs / block_out),)](
        x.contiguous(),
        weight,
        output,
        ends,
        *weight.stride(),
        EXPERTS=experts,
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK_EXPERTS=power_of_two(experts),
        BLOCK_ROWS=_TILE,
        BLOCK_IN=_block(inputs, _DEPTH),
        BLOCK_OUT=block_out,
        **_LAUNCH,
    )
    return output


def _launch_outer(x: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    from finetune.model.kernels.grouped_triton import outer_kernel

    experts, inputs, outputs = len(ends), x.shape[1], grad.shape[1]
    output = x.new_empty(experts, inputs, outputs)
    block_in = _block(inputs, _TILE)
    block_out = _block(outputs, _TILE)
    outer_kernel[(math.ceil(outputs / block_out), math.ceil(inputs / block_in), experts)](
        x.contiguous(),
        grad.contiguous(),
        output,
        ends,
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK_ROWS=_DEPTH,
        BLOCK_IN=block_in,
        BLOCK_OUT=block_out,
        **_LAUNCH,
    )
    return output


def _block(width: int, most: int) -> int:
    """LoRA's rank is far narrower than a tile."""
    return min(max(power_of_two(width), _SMALLEST_DOT), most)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


product = TritonRegion(_product, _launch_product)
outer = TritonRegion(_outer, _launch_outer)
OURS = GroupedProducts(product, outer)
PYTORCH = GroupedProducts(_product, _outer)

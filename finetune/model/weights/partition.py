"""Loading a 4-bit model straight into ZeRO-3's shards, which transformers does only for unquantized ones.

Its loader reads and quantizes one tensor at a time, in the same order on every rank. Each is handed over to be
partitioned as soon as it is in its place, so that a rank holds its share and one whole tensor at most.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from finetune.model.weights import quantized
from finetune.model.weights.quantized import TORCH
from finetune.plan.precision import Precision

Partition = Callable[[nn.Parameter], None]
"""Leaves this rank's share of a parameter. A collective."""


@contextmanager
def partitioning(partition: Partition, precision: Precision, whole_shapes: Collection[torch.Size]) -> Iterator[None]:
    """Inside `quantizing_experts`, so that experts arrive here packed. Tensors of `whole_shapes` are left alone."""

    def place(module: nn.Module, _name: str, parameter: Any) -> None:
        is_loaded = getattr(parameter, "_is_hf_initialized", False) and not parameter.is_meta
        if not is_loaded or hasattr(parameter, "ds_id") or parameter.shape in whole_shapes:
            return
        if isinstance(parameter, quantized.bnb.nn.Params4bit):
            quantized.conform_4bit(module, parameter, precision)
        else:  # some architectures ask for fp32, and ZeRO holds one dtype
            parameter.data = parameter.data.to(TORCH[precision.compute])
        partition(parameter)

    own = quantized.bnb.functional.quantize_4bit
    with (
        nn.modules.module.register_module_parameter_registration_hook(place),
        patch.object(quantized.bnb.functional, "quantize_4bit", partial(_quantize_together, own)),
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # or its threads read a quantized checkpoint far ahead
        patch("transformers.modeling_utils.caching_allocator_warmup"),  # it would reserve room for the whole model
    ):
        yield


def _quantize_together(
    own: Callable[..., Any],
    weight: Tensor,
    blocksize: int = 64,
    compress_statistics: bool = False,
    quant_type: str = "nf4",
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, Any]:
    """bitsandbytes' result, bit for bit, with each rank doing a part of the work. Blocks are independent."""
    options = {"blocksize": blocksize, "quant_type": quant_type}
    blocks, ranks = weight.numel() // blocksize, dist.get_world_size()
    if ranks == 1 or weight.numel() % blocksize:
        return own(weight, compress_statistics=compress_statistics, quant_storage=quant_storage, **options)  # type: ignore[no-any-return]
    size = -(-blocks // ranks) * blocksize
    part = weight.reshape(-1)[dist.get_rank() * size :][:size]
    packed, state = own(part if len(part) == size else functional.pad(part, (0, size - len(part))), **options)
    packed, state.absmax = _joined(packed)[: weight.numel() // 2], _joined(state.absmax)[:blocks]
    state.shape = weight.shape
    if compress_statistics:  # around the mean of the whole tensor
        state.offset, state.nested = state.absmax.mean(), True
        state.absmax, state.state2 = quantized.bnb.functional.quantize_blockwise(
            state.absmax - state.offset, blocksize=256
        )
    return packed.view(quant_storage).view(-1, 1), state


def _joined(own: Tensor) -> Tensor:
    whole = own.new_empty(dist.get_world_size(), own.numel())
    dist.all_gather(list(whole), own.flatten())
    return whole.flatten()

"""Trade arithmetic for memory: recompute blocks, keep their inputs on the host, and run MLPs in slices."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from finetune.plan.schema import Execution


def limit_activations(blocks: Any, execution: Execution) -> None:
    """The first blocks are the ones recomputed: what the last ones store is freed before any is rebuilt."""
    for block in blocks[: execution.recompute]:
        block.forward = partial(_recomputed, block.forward, execution.offload_activations)
        if execution.mlp_slice:
            block.mlp.forward = partial(_sliced, block.mlp.forward, execution.mlp_slice)


def to_host(tensor: Tensor) -> tuple[torch.device, Tensor]:
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return tensor.device, host.copy_(tensor, non_blocking=True)


def _from_host(saved: tuple[torch.device, Tensor]) -> Tensor:
    return saved[1].to(saved[0], non_blocking=True, copy=True)


def _recomputed(forward: Callable[..., Any], offload: bool, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    with torch.autograd.graph.saved_tensors_hooks(to_host, _from_host) if offload else nullcontext():
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _sliced(forward: Callable[..., Any], tokens: int, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or x.shape[-2] <= tokens:  # other arguments, such as a residual, would need slicing too
        return forward(x, *args, **kwargs)
    outputs = [checkpoint(forward, piece, use_reentrant=False) for piece in x.split(tokens, -2)]
    return torch.cat(outputs, -2) if isinstance(outputs[0], Tensor) else forward(x)

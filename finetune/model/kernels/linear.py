"""Frozen linear layers, with or without LoRA, as one autograd node.

The node keeps no weight: it asks the layer again in the backward pass. bitsandbytes' own nodes keep weights and
inputs on `ctx`, where neither recomputation nor ZeRO-3 can free them.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from finetune.model.quantized import dense_weight, is_quantized


def fuse_linears(model: Any) -> None:
    for module in model.modules():
        if is_quantized(module):
            module.forward = partial(_frozen_forward, module)
        elif "default" in getattr(module, "lora_A", ()) and _is_ordinary(module.base_layer):
            if module.use_dora["default"]:
                module.forward = partial(_dora_forward, module)
            elif isinstance(module.lora_dropout["default"], nn.Identity):  # else peft's forward adds to the frozen node
                module.forward = partial(_lora_forward, module)


def _is_ordinary(layer: nn.Module) -> bool:
    """A subclass may compute something else."""
    return type(layer) in (nn.Linear, Conv1D) or is_quantized(layer)


def _frozen_forward(layer: nn.Module, x: Tensor) -> Tensor:
    return _FrozenLinear.apply(x, layer, None, None, 0.0)  # type: ignore[no-any-return, no-untyped-call]


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    if layer.disable_adapters:
        return layer.base_layer(x)  # type: ignore[no-any-return]
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return _FrozenLinear.apply(x, layer.base_layer, down, up, layer.scaling["default"])  # type: ignore[no-any-return, no-untyped-call]


def _dora_forward(layer: Any, x: Tensor) -> Tensor:
    """peft's result, without its identity matrix as wide as the input or a second dense weight."""
    base, dropout = layer.base_layer, layer.lora_dropout["default"]
    if layer.disable_adapters:
        return base(x)  # type: ignore[no-any-return]
    with torch.no_grad():
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        merged = torch.addmm(dense_weight(base, x.dtype), up, down, alpha=layer.scaling["default"])
        norms = torch.linalg.vector_norm(merged, dim=1)
        del merged
    dropped, bias = dropout(x), 0 if base.bias is None else base.bias
    output = (_lora_forward(layer, dropped) - bias) * (layer.lora_magnitude_vector["default"].weight / norms) + bias
    return output if dropped is x else output + base(x) - base(dropped)  # type: ignore[no-any-return]


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any, down: Tensor | None, up: Tensor | None, scale: float) -> Tensor:
        ctx.layer, ctx.scale = layer, scale
        weight = dense_weight(layer, x.dtype)
        # Written through a view, so that the result is no view itself and the model may change it in place.
        output = x.new_empty(*x.shape[:-1], len(weight))
        rows, flat = x.reshape(-1, x.shape[-1]), output.view(-1, len(weight))
        if layer.bias is None:
            torch.mm(rows, weight.T, out=flat)
        else:
            torch.addmm(layer.bias, rows, weight.T, out=flat)
        if down is not None and up is not None:
            low_rank = functional.linear(rows, down)
            flat.addmm_(low_rank, up.T, alpha=scale)
            ctx.save_for_backward(rows, low_rank, down, up)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None, Tensor | None, None]:
        flat = grad.reshape(-1, grad.shape[-1])
        grad_x = grad_down = grad_up = None
        saved = ctx.saved_tensors
        if ctx.needs_input_grad[0]:
            grad_x = flat @ dense_weight(ctx.layer, grad.dtype)
        if saved:
            rows, low_rank, down, up = saved
            grad_low_rank = (flat @ up).mul_(ctx.scale)
            grad_down, grad_up = grad_low_rank.T @ rows, (low_rank.T @ flat).mul_(ctx.scale).T
            if grad_x is not None:
                grad_x.addmm_(grad_low_rank, down)
        return None if grad_x is None else grad_x.view(*grad.shape[:-1], -1), None, grad_down, grad_up, None

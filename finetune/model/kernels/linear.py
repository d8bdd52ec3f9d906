"""Frozen linear layers, with or without LoRA, as one autograd node.

The node keeps no weight: it asks the layer again in the backward pass. bitsandbytes' own nodes keep weights and
inputs on `ctx`, where neither recomputation nor ZeRO-3 can free them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from finetune.common.upstream import keeping_the_weight
from finetune.model.weights.quantized import dense_weight, is_quantized


def sites(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if is_quantized(module) or _is_fusable_lora(module)]


def _is_fusable_lora(layer: Any) -> bool:
    """Under dropout without DoRA, peft's own forward adds to the frozen node."""
    if not ("default" in getattr(layer, "lora_A", ()) and is_ordinary(layer.base_layer)):
        return False
    return layer.use_dora["default"] or isinstance(layer.lora_dropout["default"], nn.Identity)


def is_ordinary(layer: nn.Module) -> bool:
    """A subclass may compute something else."""
    return type(layer) in (nn.Linear, Conv1D) or is_quantized(layer)


def forward(layer: Any, x: Tensor) -> Tensor:
    if is_quantized(layer):
        return _FrozenLinear.apply(x, layer, None, None, 0.0)  # type: ignore[no-any-return, no-untyped-call]
    return _dora_forward(layer, x) if layer.use_dora["default"] else _lora_forward(layer, x)


def plain(layer: Any, x: Tensor) -> Any:
    """peft's own forward, over autograd's product with the dense weight.

    bitsandbytes' forward is no reference for an 8-bit layer, since it quantizes the activations too.
    """
    if not is_quantized(layer):
        with keeping_the_weight(layer.base_layer):
            return type(layer).forward(layer, x)
    return checkpoint(lambda x: functional.linear(x, dense_weight(layer, x.dtype), layer.bias), x, use_reentrant=False)


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    if layer.disable_adapters:
        return layer.base_layer(x)  # type: ignore[no-any-return]
    lora_A, lora_B = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return _FrozenLinear.apply(x, layer.base_layer, lora_A, lora_B, layer.scaling["default"])  # type: ignore[no-any-return, no-untyped-call]


def _dora_forward(layer: Any, x: Tensor) -> Tensor:
    """peft's result, without its identity matrix as wide as the input or a second dense weight."""
    base, dropout = layer.base_layer, layer.lora_dropout["default"]
    if layer.disable_adapters:
        return base(x)  # type: ignore[no-any-return]
    with torch.no_grad():
        lora_A, lora_B = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        merged = torch.addmm(dense_weight(base, x.dtype), lora_B, lora_A, alpha=layer.scaling["default"])
        norms = torch.linalg.vector_norm(merged, dim=1)
        del merged
    dropped, bias = dropout(x), 0 if base.bias is None else base.bias
    output = (_lora_forward(layer, dropped) - bias) * (layer.lora_magnitude_vector["default"].weight / norms) + bias
    return output if dropped is x else output + base(x) - base(dropped)  # type: ignore[no-any-return]


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any, lora_A: Tensor | None, lora_B: Tensor | None, scale: float) -> Tensor:
        ctx.layer, ctx.scale = layer, scale
        weight = dense_weight(layer, x.dtype)
        # Written through a view, so that the result is no view itself and the model may change it in place.
        output = x.new_empty(*x.shape[:-1], len(weight))
        rows, flat = x.reshape(-1, x.shape[-1]), output.view(-1, len(weight))
        if lora_A is not None and lora_B is not None:
            # LoRA's part comes first. Added to a result that is already in 16 bits, a small one would be rounded away.
            low_rank = functional.linear(rows, lora_A)
            flat.addmm_(low_rank, lora_B.T, beta=0, alpha=scale)
            flat.addmm_(rows, weight.T)
            if layer.bias is not None:
                flat.add_(layer.bias)
            ctx.save_for_backward(rows, low_rank, lora_A, lora_B)
        elif layer.bias is None:
            torch.mm(rows, weight.T, out=flat)
        else:
            torch.addmm(layer.bias, rows, weight.T, out=flat)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None, Tensor | None, None]:
        flat = grad.reshape(-1, grad.shape[-1])
        grad_x = grad_A = grad_B = None
        saved = ctx.saved_tensors
        if ctx.needs_input_grad[0]:
            grad_x = flat @ dense_weight(ctx.layer, grad.dtype)
        if saved:
            rows, low_rank, lora_A, lora_B = saved
            grad_low_rank = (flat @ lora_B).mul_(ctx.scale)
            grad_A, grad_B = grad_low_rank.T @ rows, (low_rank.T @ flat).mul_(ctx.scale).T
            if grad_x is not None:
                grad_x.addmm_(grad_low_rank, lora_A)
        return None if grad_x is None else grad_x.view(*grad.shape[:-1], -1), None, grad_A, grad_B, None

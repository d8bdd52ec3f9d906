"""RMS norms that keep their input for the backward pass, and not two fp32 copies of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def is_plain_rms_norm(module: nn.Module) -> bool:
    """Decided by running it, since some classes of that name add 1 to the weight or take a gate."""
    if not type(module).__name__.endswith("RMSNorm") or [name for name, _ in module.named_parameters()] != ["weight"]:
        return False
    x, weight = torch.linspace(-1, 2, 16).view(2, 8), torch.linspace(0.5, 3, 8)
    try:
        found = torch.func.functional_call(module, {"weight": weight}, (x,))
        return torch.allclose(found, functional.rms_norm(x, (8,), weight, epsilon_of(module)), atol=1e-6)
    except (RuntimeError, TypeError, AttributeError):
        return False


def sites(model: nn.Module) -> list[nn.Module]:
    weighted = [module for module in model.modules() if "weight" in module._parameters]  # Gemma 4 has some without
    one_of_each = {type(module): module for module in weighted}
    plain = {kind for kind, module in one_of_each.items() if is_plain_rms_norm(module)}
    return [module for module in weighted if type(module) in plain]


def forward(norm: Any, x: Tensor) -> Tensor:
    if x.dtype != norm.weight.dtype:  # a norm that the architecture keeps in fp32 casts in its own way
        return type(norm).forward(norm, x)  # type: ignore[no-any-return]
    if not x.is_cpu:
        return functional.rms_norm(x, norm.weight.shape, norm.weight, epsilon_of(norm))
    return _CpuRmsNorm.apply(x, norm.weight, epsilon_of(norm))  # type: ignore[no-any-return, no-untyped-call]


def epsilon_of(norm: Any) -> float:
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


class _CpuRmsNorm(torch.autograd.Function):
    """PyTorch fuses `rms_norm` on CUDA only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.to(torch.float32, copy=True)
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return wide.mul_(scale).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        # A layer norm's fused backward with a mean of 0 is an RMS norm's, less the term that is added back below.
        wanted = [True, ctx.needs_input_grad[1], False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight.float(), None, wanted
        )
        centring = (grad @ weight).unsqueeze(-1) * scale / x.shape[-1]
        return grad_x.add_(centring.to(x.dtype)), grad_weight, None

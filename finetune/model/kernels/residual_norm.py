"""A pre-norm block in which each RMS norm and the residual addition beside it are one kernel, in both directions."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from finetune.model.families.stand_ins import gives, sample, with_children
from finetune.model.kernels.compiled import Region, as_rows
from finetune.model.kernels.norms import epsilon_of, is_plain_rms_norm


def sites(blocks: nn.ModuleList) -> list[nn.Module]:
    return [block for block in blocks if _is_pre_norm(block)]


def _is_pre_norm(block: Any) -> bool:
    """Whether the block computes what `forward` below does, and hands its attention the same arguments."""
    names = ["hidden_states", "pack_layout", *inspect.signature(type(block).forward).parameters]
    passed = {name: object() for name in names if name not in ("self", "hidden_states", "kwargs")}

    def attention(hidden_states: Tensor, **received: Any) -> tuple[Tensor, None]:
        return hidden_states.cos() * (received == passed), None

    x = sample(1, 3, 8)
    middle = x + x.sin().cos()
    own = with_children(
        block, input_layernorm=torch.sin, self_attn=attention, post_attention_layernorm=torch.tanh, mlp=torch.exp
    )
    return gives(middle + middle.tanh().exp(), own, x, **passed) and all(map(is_plain_rms_norm, _norms(block)))


def _norms(block: Any) -> tuple[Any, Any]:
    return block.input_layernorm, block.post_attention_layernorm


def forward(block: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    first, second = _norms(block)
    if args or hidden_states.dtype != first.weight.dtype:  # a norm that is kept in fp32 casts in its own way
        return type(block).forward(block, hidden_states, *args, **kwargs)
    residual, normed = _AddNorm.apply(hidden_states, None, first.weight, epsilon_of(first))  # type: ignore[no-untyped-call]
    attended = block.self_attn(hidden_states=normed, **kwargs)[0]
    residual, normed = _AddNorm.apply(residual, attended, second.weight, epsilon_of(second))  # type: ignore[no-untyped-call]
    del attended
    return residual + block.mlp(normed)


class _AddNorm(torch.autograd.Function):
    """`x + update`, and its norm. Both pass through here, so that their gradients are added in the same kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        if update is None:
            residual, normed = as_rows(x), norm(as_rows(x), weight, epsilon)
        else:
            residual, normed = add_norm(as_rows(x), as_rows(update), weight, epsilon)
        ctx.save_for_backward(residual, weight)
        ctx.epsilon = epsilon
        return residual.view(x.shape), normed.view(x.shape)

    @staticmethod
    def backward(ctx: Any, grad_residual: Tensor, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
        residual, weight = ctx.saved_tensors
        grad_rows = as_rows(grad_normed)
        grad = add_norm_backward(residual, as_rows(grad_residual), grad_rows, weight, ctx.epsilon)
        grad = grad.view(grad_normed.shape)
        grad_weight = weight_backward(residual, grad_rows, ctx.epsilon) if ctx.needs_input_grad[2] else None
        return grad, grad if ctx.needs_input_grad[1] else None, grad_weight, None


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)


def _norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return (x * _inverse_rms(x, epsilon)).to(x.dtype) * weight


def _add_norm(x: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    residual = x + update
    return residual, _norm(residual, weight, epsilon)


def _add_norm_backward(x: Tensor, grad_residual: Tensor, grad_normed: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    inverse_rms = _inverse_rms(x, epsilon)
    grad = grad_normed.float() * weight
    along_x = (grad * x).mean(-1, keepdim=True) * inverse_rms.square()
    return (grad_residual + inverse_rms * (grad - x * along_x)).to(x.dtype)


def _weight_backward(x: Tensor, grad_normed: Tensor, epsilon: float) -> Tensor:
    return (x * _inverse_rms(x, epsilon) * grad_normed).sum(0).to(x.dtype)


norm, add_norm, add_norm_backward = Region(_norm), Region(_add_norm), Region(_add_norm_backward)
weight_backward = Region(_weight_backward, launches=3)

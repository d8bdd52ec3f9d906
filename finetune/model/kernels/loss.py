"""Cross-entropy from hidden states, a few rows at a time, so that full logits never exist."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_PROBE = (2.0**-10, -0.5, 3.0, -20.0, 150.0, 2.0**30)


class LogitTransform(NamedTuple):
    """What a model does to its head's output: `cap * tanh(scale * x / cap)`, or just the scale."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


class HeadKernels(NamedTuple):
    """The forms, from the registry, of a chunk's two steps."""

    logits: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    softmax: Callable[[Tensor, Tensor, LogitTransform, bool], Tensor]


def probe_logits(vocabulary: int, device: torch.device) -> Tensor:
    return torch.tensor(_PROBE, device=device).repeat(vocabulary // len(_PROBE) + 1)[:vocabulary].view(1, 1, -1)


def fit_transform(probe: Tensor, answer: Tensor) -> LogitTransform | None:
    """From what the model made of `probe_logits`; None if it is neither a scale nor a cap."""
    if answer.shape != probe.shape:
        return None
    small, *_, huge = answer.flatten()[: len(_PROBE)].tolist()
    scale = float(f"{small / _PROBE[0]:.6g}")
    transform = LogitTransform(scale, huge if huge < scale * _PROBE[-1] / 2 else None)
    return transform if torch.allclose(transform(probe), answer.float(), rtol=1e-4) else None


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), targets, reduction="sum")


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    rows: int,
    kernels: HeadKernels,
) -> Tensor:
    """The summed loss of `targets`, one for each row of `hidden`."""
    return _HeadLoss.apply(hidden, weight, bias, targets, transform, rows, kernels, torch.is_grad_enabled())  # type: ignore[no-any-return, no-untyped-call]


class _HeadLoss(torch.autograd.Function):
    """Gradients are taken in the forward pass, while each chunk's logits are at hand, so none is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        rows: int,
        kernels: HeadKernels,
        differentiate: bool,
    ) -> Tensor:
        def accumulator(like: Tensor | None) -> Tensor | None:
            trains = differentiate and like is not None and like.requires_grad
            return torch.zeros_like(like, dtype=torch.float32) if like is not None and trains else None

        total = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden, grad_weight, grad_bias = torch.empty_like(hidden), accumulator(weight), accumulator(bias)
        for start in range(0, len(hidden), rows):
            chunk, wanted = hidden[start : start + rows], targets[start : start + rows, None]
            grad_logits = kernels.logits(chunk, weight, bias)  # the logits, until the next line overwrites them
            total += kernels.softmax(grad_logits, wanted, transform, differentiate)
            if differentiate:
                torch.mm(grad_logits, weight, out=grad_hidden[start : start + rows])
            if grad_weight is not None:
                grad_weight += grad_logits.T @ chunk
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0, dtype=torch.float32)
            del grad_logits
        ctx.gradients, ctx.scale = (grad_hidden, grad_weight, grad_bias), transform.scale
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        factor, dtype = grad * ctx.scale, gradients[0].dtype
        # Scaled in fp32: the factor holds the loss scale, which fp16 may be unable to represent.
        scaled = [None if each is None else each.float().mul_(factor).to(dtype) for each in gradients]
        return (*scaled, None, None, None, None, None)

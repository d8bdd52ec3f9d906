"""Attention sinks on PyTorch's variable-length flash kernel, which has none.

A sink only adds to the softmax's denominator, so it scales the kernel's output. The kernel's backward pass rebuilds
the probabilities from the output and the log of that denominator, and is therefore exact when given the new ones.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def varlen_with_sinks(sinks: Tensor, options: dict[str, Any], *arguments: Any) -> Tensor:
    """`arguments` and `options` are those of `varlen_attn`."""
    return _Sinks.apply(sinks, options, *arguments)  # type: ignore[no-any-return, no-untyped-call]


class _Sinks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sinks: Tensor, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, *bounds: Any) -> Any:
        from torch.nn.attention import varlen

        request = varlen.AuxRequest(lse=True)
        output, lse = varlen.varlen_attn(q, k, v, *bounds, return_aux=request, **options)
        total = torch.logaddexp(lse, sinks.float()[:, None])  # [heads, tokens]
        output.mul_((lse - total).exp().T[..., None])
        ctx.save_for_backward(sinks, q, k, v, output, total)
        ctx.bounds, ctx.options = bounds, options
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, q, k, v, output, total = ctx.saved_tensors
        scale, window = ctx.options["scale"], list(ctx.options["window_size"])
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=q.device)
        is_causal = window == [-1, 0]  # as `varlen_attn` decides it
        grads = torch.ops.torch_attn._varlen_attn_backward(
            grad.contiguous(), q, k, v, output, total, *ctx.bounds, is_causal, no_dropout, scale, window
        )
        grad_sinks = None
        if ctx.needs_input_grad[0]:
            sunk = (sinks.float()[:, None] - total).exp()
            grad_sinks = -(sunk * (grad * output).sum(-1, dtype=torch.float32).T).sum(1)
        return grad_sinks, None, *grads, *[None] * len(ctx.bounds)

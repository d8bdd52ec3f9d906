"""`down(activation(gate) * up)` as one autograd node that keeps only gate and up, which is half of what autograd keeps.

Its backward pass allocates one tensor as wide as the MLP, and writes the gradients over gate and up.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.model.families.stand_ins import gives, sample, with_children
from finetune.model.kernels.compiled import Region, as_rows
from finetune.model.kernels.products import products_of

# SiLU, or GELU under the name that torch gives its approximation.
_ACTIVATIONS = ("silu", "tanh", "none")


def sites(blocks: nn.ModuleList) -> list[nn.Module]:
    """Each MLP that computes this, told its activation."""
    mlps: list[Any] = [block.mlp for block in blocks if hasattr(getattr(block, "mlp", None), "act_fn")]
    x = sample(1, 3, 8) / 4
    for mlp in mlps:
        own = with_children(mlp, gate_proj=torch.neg, up_proj=torch.exp, down_proj=torch.asinh, act_fn=mlp.act_fn)
        matches = (kind for kind in _ACTIVATIONS if gives(_gated(-x, x.exp(), kind).asinh(), own, x))
        mlp.gated_by = next(matches, None)
    return [mlp for mlp in mlps if mlp.gated_by and products_of(mlp.down_proj)]


def forward(mlp: Any, x: Tensor) -> Any:
    if getattr(mlp.down_proj, "disable_adapters", False):
        return type(mlp).forward(mlp, x)
    down = products_of(mlp.down_proj)
    assert down
    output, hidden = _GatedDown.apply(mlp.gate_proj(x), mlp.up_proj(x), mlp.gated_by, down, *down.trainable)  # type: ignore[no-untyped-call]
    # Recomputation stops once the last node has saved its tensors, so out here the base product is not repeated.
    with torch.no_grad():
        down.finish(hidden, [output.detach()])
    return output


class _GatedDown(torch.autograd.Function):
    """The caller completes the output, from the second result. The backward pass is that of the whole."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, kind: str, down: Any, *trainable: Tensor) -> tuple[Tensor, Tensor]:
        hidden = gated(as_rows(gate), as_rows(up), kind)
        (output,), low_rank = down.begin(hidden, gate.shape[:-1])
        ctx.save_for_backward(gate, up, low_rank)
        ctx.kind, ctx.down = kind, down
        ctx.mark_non_differentiable(hidden)
        ctx.set_materialize_grads(False)
        return output, hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        (gate, up, low_rank), down, grads = ctx.saved_tensors, ctx.down, [as_rows(grad)]
        grad_low_rank = down.low_rank_gradient(grads)
        hidden = down.input_gradient(grads, grad_low_rank)
        grad_gate, grad_up = as_rows(gate.detach()), as_rows(up.detach())
        gated_backward(hidden, grad_gate, grad_up, ctx.kind)
        weights = down.gradients(grads, grad_low_rank, hidden, low_rank)
        return grad_gate.view(gate.shape), grad_up.view(up.shape), None, None, *weights


def _activation(x: Tensor, kind: str) -> Tensor:
    return functional.silu(x) if kind == "silu" else functional.gelu(x, approximate=kind)


def _gated(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    return _activation(gate, kind) * up


def _gated_backward(grad: Tensor, gate: Tensor, up: Tensor, kind: str) -> None:
    """In place: `gate` and `up` become their gradients, and `grad` becomes the forward pass's result."""
    activated = _activation(gate, kind)
    if kind == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
    else:
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate=kind)
    grad_up, hidden = grad * activated, activated * up
    gate.copy_(grad_gate)
    up.copy_(grad_up)
    grad.copy_(hidden)


gated, gated_backward = Region(_gated), Region(_gated_backward)

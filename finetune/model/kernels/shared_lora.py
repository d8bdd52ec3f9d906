"""LoRA layers that read the same input as one autograd node: one A product for q, k and v, and one for gate and up."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from finetune.model.kernels.compiled import as_rows
from finetune.model.kernels.products import LoraProducts, is_plain_lora
from finetune.plan.facts import SIBLINGS


@dataclass
class _Group:
    """The first layer to be called computes every output, and the others collect theirs."""

    layers: list[Any]
    waiting: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Each uncollected output, after the input that it belongs to."""


def sites(blocks: nn.ModuleList) -> list[nn.Module]:
    """Every LoRA layer, each told its group. One without siblings is a group of its own."""
    layers: list[Any] = [module for module in blocks.modules() if is_plain_lora(module)]
    for layer in layers:
        layer.lora_group = _Group([layer])
    for parent in blocks.modules():
        for names in SIBLINGS:
            group = _Group([getattr(parent, name) for name in names if is_plain_lora(getattr(parent, name, None))])
            if len({(layer.in_features, layer.r["default"], layer.scaling["default"]) for layer in group.layers}) == 1:
                for layer in group.layers:
                    layer.lora_group = group
    return layers


def forward(layer: Any, x: Tensor) -> Tensor:
    if layer.disable_adapters:
        return layer.base_layer(x)  # type: ignore[no-any-return]
    group: _Group = layer.lora_group
    if layer not in group.waiting or group.waiting[layer][0] is not x:
        products = LoraProducts(group.layers)
        outputs = _SharedLora.apply(x, products, *products.trainable)  # type: ignore[no-untyped-call]
        group.waiting = {member: (x, output) for member, output in zip(group.layers, outputs, strict=True)}
    return group.waiting.pop(layer)[1]


class _SharedLora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, products: LoraProducts, *trainable: Tensor) -> tuple[Tensor, ...]:
        rows = as_rows(x)
        outputs, low_rank = products.begin(rows, x.shape[:-1])
        products.finish(rows, outputs)
        ctx.save_for_backward(rows, low_rank)
        ctx.products, ctx.shape = products, x.shape
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        products, saved, grads = ctx.products, ctx.saved_tensors, list(map(as_rows, grad_outputs))
        grad_low_rank = products.low_rank_gradient(grads)
        grad_x = products.input_gradient(grads, grad_low_rank).view(ctx.shape) if ctx.needs_input_grad[0] else None
        return grad_x, None, *products.gradients(grads, grad_low_rank, *saved)

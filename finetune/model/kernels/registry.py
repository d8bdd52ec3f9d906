"""Every kernel: where it applies, its fast form and its plain form.

The plan lists the kernels that a run uses, by these names, and the rehearsal proves them in this order. Attention has
several fast forms, so the plan names the one from `attention.KERNELS`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.nn import functional

from finetune.model.kernels import (
    accumulate,
    cuda_scans,
    experts,
    fused_experts,
    fused_norm,
    gated_mlp,
    grouped,
    head,
    linear,
    norms,
    residual_norm,
    rotary,
    scans,
    shared_lora,
    softmax,
)
from finetune.model.kernels.compiled import Region

Form = Callable[..., Any]


class Kernel(NamedTuple):
    title: str
    sites: Callable[[nn.Module, nn.ModuleList], list[nn.Module]] | None
    """From the model and its blocks, the modules whose `forward` it replaces. None if our own code calls it."""
    fast: Form
    plain: Form
    regions: tuple[Region, ...] = ()


def _own_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _in_blocks(sites: Callable[[nn.ModuleList], list[nn.Module]]) -> Form:
    return lambda _model, blocks: sites(blocks)


def _anywhere(sites: Callable[[nn.Module], list[nn.Module]]) -> Form:
    return lambda model, _blocks: sites(model)


KERNELS = {
    # These need no compiler, and every run uses them.
    "linear": Kernel("The node for frozen and LoRA layers", _anywhere(linear.sites), linear.forward, linear.plain),
    "norm": Kernel("The lean RMS norm", _anywhere(norms.sites), norms.forward, _own_forward),
    "head": Kernel("The chunked loss", None, head.ChunkedHead, head.plain),
    # These apply to some models only. The last three are other people's, and are used where they are installed.
    "experts": Kernel("The product for adapted experts", _in_blocks(experts.sites), experts.forward, experts.plain),
    "causal_conv1d": Kernel("causal-conv1d's kernel", None, cuda_scans.convolution, scans.convolution),
    "fla": Kernel("fla's delta rule", None, cuda_scans.delta_rule, scans.delta_rule),
    "mamba_ssm": Kernel("mamba-ssm's scan", None, cuda_scans.mamba2, scans.mamba2),
    # `train.kernels=fused` adds these.
    "shared_lora": Kernel("The shared LoRA product", _in_blocks(shared_lora.sites), shared_lora.forward, _own_forward),
    "gated_mlp": Kernel(
        "The fused MLP",
        _in_blocks(gated_mlp.sites),
        gated_mlp.forward,
        _own_forward,
        (gated_mlp.gated, gated_mlp.gated_backward),
    ),
    "residual_norm": Kernel(
        "The norm with its residual",
        _in_blocks(residual_norm.sites),
        residual_norm.forward,
        _own_forward,
        (residual_norm.norm, residual_norm.add_norm, residual_norm.add_norm_backward, residual_norm.weight_backward),
    ),
    "rotary": Kernel(
        "The fused rotary embedding", _in_blocks(rotary.sites), rotary.forward, _own_forward, (rotary.rotate,)
    ),
    "fused_norm": Kernel(
        "The fused norm",
        _in_blocks(fused_norm.sites),
        fused_norm.forward,
        _own_forward,
        (fused_norm.norm, fused_norm.norm_backward, fused_norm.weight_backward),
    ),
    "fused_experts": Kernel(
        "The fused experts",
        _in_blocks(fused_experts.sites),
        partial(fused_experts.forward, grouped.PYTORCH),
        fused_experts.plain,
        (
            fused_experts.complete,
            fused_experts.activate,
            fused_experts.add_up,
            fused_experts.router_backward,
            fused_experts.projected_backward,
        ),
    ),
    "grouped_product": Kernel(
        "Our grouped product",
        _in_blocks(fused_experts.sites),
        partial(fused_experts.forward, grouped.OURS),
        fused_experts.plain,
        (grouped.product, grouped.outer),
    ),
    "logits": Kernel("The head's product in blocks", None, head.blocked, functional.linear),
    "softmax": Kernel("The head's fused softmax", None, softmax.fused, softmax.plain, (softmax.cross_entropy,)),
    "accumulate": Kernel("Adding gradients in buckets", None, accumulate.fused, accumulate.plain),
}


def form(name: str, enabled: Collection[str]) -> Form:
    return KERNELS[name].fast if name in enabled else KERNELS[name].plain


def find_sites(model: nn.Module, blocks: nn.ModuleList) -> dict[str, list[nn.Module]]:
    return {name: kernel.sites(model, blocks) for name, kernel in KERNELS.items() if kernel.sites}


def install(sites: dict[str, list[nn.Module]], enabled: Collection[str]) -> None:
    """Where two kernels apply to one module, the later fast form wins, and then the earlier plain one."""
    for name in (*reversed(sites), *(name for name in sites if name in enabled)):
        for module in sites[name]:
            module.forward = partial(form(name, enabled), module)


def compile_failure(enabled: Collection[str]) -> str:
    return next((region.failure for name in enabled for region in KERNELS[name].regions if region.failure), "")

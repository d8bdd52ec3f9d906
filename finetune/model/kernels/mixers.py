"""Make a model's recurrent layers start afresh at each example of a pack.

Each layer keeps its own code, so its linear layers see the whole pack. Only the functions that mix tokens are ours.
They have transformers' signatures, and find the pack's layout among the keywords that the layer hands on.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from finetune.common.upstream import without_scan_packages
from finetune.model.families import layers
from finetune.model.families.stand_ins import calling
from finetune.model.kernels.layout import Layout

Form = Callable[..., Tensor]


def install_packed(blocks: nn.ModuleList, forms: Mapping[str, Form]) -> None:
    """`forms` has those of the registry's three kernels."""
    for mixer in layers.mixers_in(blocks):
        kind: Any = type(mixer)
        mixer.forward = partial(_packed(kind, **forms), mixer)


def install_own(blocks: nn.ModuleList, with_packages: bool) -> None:
    """Give the layers back their own functions: in plain PyTorch, or with the CUDA kernels that are installed."""
    for mixer in layers.mixers_in(blocks):
        own = partial(type(mixer).forward, mixer)
        mixer.forward = own if with_packages else without_scan_packages()(own)


@cache
def _packed(kind: Any, causal_conv1d: Form, fla: Form, mamba_ssm: Form) -> Callable[..., Any]:
    functions = {
        layers.CONVOLUTION: partial(_convolution, causal_conv1d),
        layers.SCANS["delta"]: partial(_delta_rule, fla),
        layers.SCANS["mamba2"]: partial(_mamba2, mamba_ssm),
    }
    return calling(kind, functions)


def _convolution(
    form: Form, conv1d: Any, x: Tensor, *_: Any, pack_layout: Layout, activation: str | None = None, **_others: Any
) -> Tensor:
    """On [1, channels, tokens]."""
    return form(x[0].T, conv1d.weight.squeeze(1), conv1d.bias, activation, pack_layout).T[None]


def _delta_rule(
    form: Form, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, pack_layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    if not options.get("use_qk_l2norm_in_kernel"):
        raise NotImplementedError("the packed delta rule always normalizes its queries and keys")
    return form(q[0], k[0], v[0], g[0], beta[0], pack_layout)[None], None


def _mamba2(
    form: Form, mixer: Any, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, *_: Any, pack_layout: Layout, **_others: Any
) -> Tensor:
    dt = functional.softplus(dt[0] + mixer.dt_bias.to(dt.dtype)).clamp(*mixer.time_step_limit)
    x = x[0].unflatten(1, (mixer.num_heads, -1))
    B, C = (each[0].unflatten(1, (mixer.n_groups, -1)) for each in (B, C))
    return form(x, dt, -mixer.A_log.float().exp(), B, C, mixer.D, pack_layout).flatten(1)[None]

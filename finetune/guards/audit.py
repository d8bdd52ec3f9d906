"""Compare the live model with the plan's dtypes, after the engine has wrapped it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from finetune.findings import Finding
from finetune.model.network import Network
from finetune.model.weights.dtypes import TORCH, parameter_dtype
from finetune.model.weights.quantized import is_packed, is_quantized
from finetune.plan.precision import Precision

_FIX = "Something cast the model behind the plan's back. Install the tested versions: pip install -c constraints.txt ."


def audit_model(network: Network, precision: Precision, masters: Iterable[Tensor] = ()) -> Iterator[Finding]:
    compute = TORCH[precision.compute]
    packed = torch.int8 if precision.storage is None else TORCH[precision.storage]
    for name, parameter in network.model.named_parameters():
        if is_packed(name, parameter) or parameter.is_floating_point():
            expected = packed if is_packed(name, parameter) else parameter_dtype(name, precision)
            yield from _compare(name, expected, parameter.dtype)
    for name, buffer in network.model.named_buffers():
        # Other buffers are the architecture's own constants, in either of the plan's dtypes.
        if buffer.is_floating_point() and buffer.dtype != torch.float32:
            yield from _compare(name, torch.float32 if "inv_freq" in name else compute, buffer.dtype)
    layers: dict[str, Any] = {name: module for name, module in network.model.named_modules() if is_quantized(module)}
    for name, layer in layers.items():
        if state := getattr(layer.weight, "quant_state", None):
            yield from _compare(f"{name} (dequantized)", compute, state.dtype)
    if precision.method in ("qlora", "lora8bit") and not layers:
        yield Finding(
            "dtypes", "No layer of the model was quantized.", f"method={precision.method}", "Use method=lora."
        )
    for master in masters:
        yield from _compare("the optimizer's master weights", TORCH[precision.masters], master.dtype)


@contextmanager
def auditing_activations(
    network: Network, precision: Precision, report: Callable[[Iterable[Finding]], None]
) -> Iterator[None]:
    """Reports a block's input before the block can fail on it with a less helpful error."""
    # Some architectures, Mamba among them, carry their residual stream in fp32 on purpose.
    widened = precision.fp32_modules or getattr(network.base.config, "residual_in_fp32", False)

    def check(name: str, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        found = (args[0] if args else kwargs["hidden_states"]).dtype
        if not (widened and found == torch.float32):
            report(_compare(f"the input of {name}", TORCH[precision.compute], found))

    hooks = [
        block.register_forward_pre_hook(partial(check, f"{network.facts.blocks}.{index}"), with_kwargs=True)
        for index, block in enumerate(network.blocks)
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _compare(name: str, expected: torch.dtype, found: torch.dtype) -> Iterator[Finding]:
    if found != expected:
        yield Finding("dtypes", f"{name} has the wrong dtype.", f"expected {expected}, found {found}", _FIX)

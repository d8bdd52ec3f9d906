"""Workarounds for defects in our libraries. tests/test_upstream.py fails when one is mended."""

from __future__ import annotations

import itertools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ctypes import c_longlong
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


def import_bitsandbytes() -> ModuleType:
    """Importing it loads torch's compiler for fallbacks that seldom run, which takes seconds. On a CPU with
    AVX512-bf16 it also fetches a kernel from the Hub, if `kernels` is installed."""
    complaints = logging.getLogger("bitsandbytes.backends.cpu.ops")
    complaints.disabled = True
    loaded = sys.modules.pop("kernels", None)  # transformers may have imported it already
    try:
        with hiding_modules(["kernels"]), _compiling_at_first_call():
            import bitsandbytes
    finally:
        complaints.disabled = False
        if loaded:
            sys.modules["kernels"] = loaded
    return bitsandbytes  # type: ignore[no-any-return]


def import_deepspeed() -> Any:
    """It loads MLflow for its autotuner, and torch's compiler for Muon. We use neither, and each takes seconds."""
    with hiding_modules(["mlflow"]), _compiling_at_first_call():
        import deepspeed
        import deepspeed.runtime.zero.muon.original_muon
    return deepspeed


@contextmanager
def _compiling_at_first_call() -> Iterator[None]:
    """A function that is given to `torch.compile` inside this does not load the compiler until it is called."""
    import torch

    def compile_later(function: Callable[..., Any] | None = None, **options: Any) -> Callable[..., Any]:
        if function is None:  # as a decorator with options
            return partial(compile_later, **options)
        compiled = cache(partial(compile_now, function, **options))
        return lambda *args, **kwargs: compiled()(*args, **kwargs)

    compile_now = torch.compile
    torch.compile = compile_later  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.compile = compile_now


def dequantize_4bit_by_block(library: Any) -> None:
    """With AVX-512, bitsandbytes' C library takes every row to begin a block, and else gives it other rows' scales."""

    def by_block(kernel: Callable[..., None], *arguments: Any) -> None:
        *pointers, blocksize, rows, columns = arguments
        size = rows.value * columns.value
        width = size if size % blocksize.value else blocksize.value
        if columns.value % blocksize.value:
            rows, columns = c_longlong(size // width), c_longlong(width)
        kernel(*pointers, blocksize, rows, columns)

    for kind, dtype in itertools.product(("nf4", "fp4"), ("fp32", "bf16", "fp16")):
        name = f"cdequantize_blockwise_cpu_{kind}_{dtype}"
        setattr(library, name, partial(by_block, getattr(library, name)))


@contextmanager
def hiding_modules(names: Iterable[str]) -> Iterator[None]:
    """Inside this, importing one of them fails, unless it has been imported before."""
    hidden = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def keep_4bit_layout(model: nn.Module) -> None:
    """On such a CPU, one forward pass in eval mode repacks a Linear4bit, and its gradients are wrong from then on."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def keep_8bit_scales(model: Any) -> None:
    """On a CPU, peft's DoRA swaps an 8-bit weight for a copy without scales, which the layer's next call takes over."""
    for module in model.modules():
        if hasattr(module, "init_8bit_state"):
            module.register_forward_pre_hook(lambda layer, _: setattr(layer.weight, "CB", None))


@contextmanager
def keeping_the_weight(layer: Any) -> Iterator[None]:
    """It swaps a 4-bit weight too, for a copy that ZeRO-3 does not know."""
    weight = layer.weight
    try:
        yield
    finally:
        layer.weight = weight


def skip_deepspeed_shm_build() -> None:
    """DeepSpeed compiles a shared-memory op at every cold start on a CPU, and a killed build stalls the next run."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def link_zero2_state(zero_optimizer: Any) -> None:
    """ZeRO-2 links optimizer state to parameters once the first group has stepped, so later groups never get it."""
    zero_optimizer._hp_optimizer_states_linked = False
    zero_optimizer._lazy_init_hp_params_optimizer_state()


@contextmanager
def peft_reading_gathered_tokens() -> Iterator[None]:
    """Under ZeRO-3 peft gathers trainable tokens onto a CUDA device, even if there is none. We gather them for it."""
    from peft.tuners.trainable_tokens import layer

    original, layer.check_deepspeed_zero3_enabled = layer.check_deepspeed_zero3_enabled, lambda: False
    try:
        yield
    finally:
        layer.check_deepspeed_zero3_enabled = original


def let_accelerate_use_a_held_port() -> None:
    """`accelerate launch` takes a port that its own process holds for a stranger's, and listens on every interface."""
    from accelerate.utils import launch

    launch.is_port_in_use = lambda port=None: False


@contextmanager
def without_scan_packages() -> Iterator[None]:
    """Once fla, causal-conv1d or mamba-ssm is installed, transformers calls it, and has no option not to.

    It does take its own PyTorch code while it believes that the model is being exported.
    """
    from transformers.integrations import hub_kernels

    original = hub_kernels.is_torchdynamo_exporting
    hub_kernels.is_torchdynamo_exporting = lambda: True
    try:
        yield
    finally:
        hub_kernels.is_torchdynamo_exporting = original

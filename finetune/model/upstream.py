"""Workarounds for defects in our libraries. tests/model/test_upstream.py fails when one is mended."""

from __future__ import annotations

import sys
from types import ModuleType

from torch import nn


def import_bitsandbytes() -> ModuleType:
    """On a CPU with AVX512-bf16, importing bitsandbytes fetches a kernel from the Hub if `kernels` is installed."""
    hide = "bitsandbytes" not in sys.modules and "kernels" not in sys.modules
    if hide:
        sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import bitsandbytes
    finally:
        if hide:
            del sys.modules["kernels"]
    return bitsandbytes  # type: ignore[no-any-return]


def keep_4bit_layout(model: nn.Module) -> None:
    """On such a CPU, one forward pass in eval mode repacks a Linear4bit, and its gradients are wrong from then on."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def skip_deepspeed_shm_build() -> None:
    """DeepSpeed compiles a shared-memory op at every cold start on a CPU, and a killed build stalls the next run."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def let_accelerate_use_a_held_port() -> None:
    """`accelerate launch` takes a port that its own process holds for a stranger's, and listens on every interface."""
    from accelerate.utils import launch

    launch.is_port_in_use = lambda port=None: False

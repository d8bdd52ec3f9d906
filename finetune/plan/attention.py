"""Which kernels mix a pack's tokens: one for attention, and any that are installed for recurrent layers."""

from __future__ import annotations

from finetune.plan.facts import Facts
from finetune.plan.hardware import Hardware
from finetune.plan.installation import SCAN_PACKAGES
from finetune.plan.precision import Precision
from finetune.plan.schema import Attention

_WIDEST_FLASH_HEAD = 256


def fits_flash(head_dim: int) -> bool:
    return head_dim % 8 == 0 and head_dim <= _WIDEST_FLASH_HEAD


def kernels_for(softcap: bool, sinks: bool) -> tuple[Attention, ...]:
    """Those that implement these features, fastest on a GPU first."""
    able: dict[Attention, bool] = {
        "flash_attn": not sinks,
        "varlen": not softcap,
        "sdpa": not (softcap or sinks),
        "tiled": True,
    }
    return tuple(kernel for kernel, is_able in able.items() if is_able)


def attention_kernel(facts: Facts, hardware: Hardware, precision: Precision) -> Attention:
    if facts.unpackable:
        return "model"
    if hardware.kind == "cpu":
        return "tiled"
    flash = hardware.capability >= 8 and precision.compute != "fp32" and fits_flash(facts.head_dim)
    runs = {"flash_attn": flash and hardware.flash_attn, "varlen": flash}
    return next(kernel for kernel in kernels_for(facts.softcap, facts.sinks) if runs.get(kernel, True))


def scan_packages(facts: Facts) -> dict[str, str]:
    """Those that have a kernel for this model's recurrent layers, by the name of their module."""
    if facts.mixers is None or facts.unpackable:
        return {}
    scan = {"delta": "fla", "mamba2": "mamba_ssm", None: None}[facts.mixers.scan]
    return {module: package for module, package in SCAN_PACKAGES.items() if module in ("causal_conv1d", scan)}


def scan_kernels(facts: Facts, hardware: Hardware, precision: Precision) -> list[str]:
    """fla's delta rule takes no fp32."""
    installed = (module for module in scan_packages(facts) if module in hardware.scan_kernels)
    return [module for module in installed if not (module == "fla" and precision.compute == "fp32")]

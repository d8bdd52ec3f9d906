"""Which kernels a card gets for attention, experts and recurrent layers, and what the plain scans cost."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from finetune.plan.facts import Facts, Mixers
from finetune.plan.hardware import SCAN_PACKAGES, Hardware
from finetune.plan.precision import Precision
from finetune.plan.schema import Attention

# Which kernels a card gets for attention, for the experts' products and for recurrent layers.

FLASH_KERNELS = ("flash_attn", "varlen")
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


def keeps_scans(facts: Facts, kernels: Collection[str]) -> bool:
    """Whether the scans are ours, whose output can be kept as attention's is. The libraries' save far more."""
    return bool(facts.mixers and facts.mixers.scan) and not facts.unpackable and not {"fla", "mamba_ssm"} & set(kernels)


def can_keep_attention(facts: Facts, attention: Attention, kernels: Collection[str]) -> bool:
    return attention in FLASH_KERNELS or keeps_scans(facts, kernels)


def has_grouped_kernel(hardware: Hardware, precision: Precision) -> bool:
    """Whether PyTorch multiplies all experts in one kernel. Otherwise it waits for the card, and loops over them."""
    return int(hardware.capability) in (9, 10) and precision.compute == "bf16"


def wants_our_grouped_product(hardware: Hardware, precision: Precision) -> bool:
    """Triton's products get no tensor cores before Ampere, and round fp32. The loop is the better choice there."""
    is_fast = hardware.capability >= 8 and precision.compute != "fp32"
    return is_fast and not has_grouped_kernel(hardware, precision)


def scan_packages(facts: Facts) -> dict[str, str]:
    """Those that have a kernel for this model's recurrent layers, by the name of their module."""
    if facts.mixers is None or facts.unpackable:
        return {}
    scan = {"delta": "fla", "mamba2": "mamba_ssm", None: None}[facts.mixers.scan]
    return {module: package for module, package in SCAN_PACKAGES.items() if module in ("causal_conv1d", scan)}


def scan_kernels(facts: Facts, hardware: Hardware, precision: Precision) -> list[str]:
    usable = [module for module in scan_packages(facts) if module in hardware.scan_kernels]
    if hardware.lacks_to_compile:  # the other two are written in Triton
        return [module for module in usable if module == "causal_conv1d"]
    if precision.compute == "fp32":  # which fla's delta rule does not take
        return [module for module in usable if module != "fla"]
    return usable


# How the plain scans of `model/kernels/scans.py` cut a pack into chunks, and what that costs.

_SIZES = range(8, 65, 8)
# Handing a state from one chunk to the next costs about as much as this many tokens.
_STATE_COST = 32
# How many fp32 tensors of each of four sizes (values, scores, keys, states) are moved in the forward pass, are moved in
# the backward pass, and are alive at its peak. They are fitted to traces of 18 shapes, each to within 30%.
_TENSORS = {
    "delta": ((13, 21, 13, 15), (35, 69, 52, 52), (4.2, 9.3, 4.5, 4.5)),
    "mamba2": ((17, 13, 3.5, 12), (35, 38, 18, 40), (6.1, 4.9, 2.3, 2.9)),
}
_LAUNCHES = {"delta": (43, 6), "mamba2": (27, 4)}  # at least, and for each further level of chunks


class ScanCost(NamedTuple):
    """Of one layer. The backward pass runs the scan again, and has three times the launches."""

    forward_bytes: float = 0
    backward_bytes: float = 0
    peak_bytes: float = 0
    launches: float = 0


def chunk_size(lengths: Sequence[float]) -> int:
    """For segments of these lengths: small chunks need less padding, and large ones fewer states."""

    def cost(size: int) -> float:
        chunks = sum(math.ceil(length / size) for length in lengths)
        return chunks * size + _STATE_COST * (chunks - len(lengths))

    return min(_SIZES, key=cost)


def scan_cost(mixers: Mixers | None, tokens: float, length: float) -> ScanCost:
    """For a pass of examples of that length."""
    if mixers is None or mixers.scan is None or not tokens:
        return ScanCost()
    length = min(length, tokens)
    size = chunk_size([length])
    levels, examples = math.ceil(length / size), tokens / length
    slots = examples * levels * size
    sizes = (
        slots * mixers.heads * mixers.value_dim,
        slots * mixers.heads * size,
        slots * (mixers.heads if levels > 1 else mixers.key_heads) * mixers.key_dim,
        examples * (levels - 1) * mixers.heads * mixers.key_dim * mixers.value_dim,
    )
    totals = (4 * sum(n * each for n, each in zip(counts, sizes, strict=True)) for counts in _TENSORS[mixers.scan])
    least, per_level = _LAUNCHES[mixers.scan]
    return ScanCost(*totals, launches=least + per_level * (levels - 1))  # type: ignore[misc]


def plain_head_rows(facts: Facts, hardware: Hardware) -> int:
    """How many positions' logits exist at a time under the plain softmax."""
    logits = {"cpu": 2**23, "cuda": 2**26}[hardware.kind]
    return max(logits // facts.vocabulary // 64 * 64, 128)

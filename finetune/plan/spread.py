"""Where each block of a model goes outside training, when it does not fit one card."""

from __future__ import annotations

import math

from finetune.errors import UsageError
from finetune.plan.facts import Facts
from finetune.plan.hardware import CONTEXT_GIB, GIB, Hardware
from finetune.plan.precision import BYTES, Precision
from finetune.plan.sizes import bytes_per_weight, whole_weights_bytes

# On each card, for a pass and a small key-value cache.
_WORKING_GIB = 0.75


def spread_blocks(facts: Facts, precision: Precision, hardware: Hardware) -> list[int]:
    """Each block's card; empty if one card holds the model. The first card also has all that is no block."""
    whole = whole_weights_bytes(facts, precision)
    # One tensor at a time is unquantized, as it is loaded or multiplied.
    room = (hardware.usable_gib - CONTEXT_GIB - _WORKING_GIB) * GIB - facts.largest_in_block * BYTES[precision.compute]
    if hardware.kind == "cpu" or whole <= room:
        return []
    block = facts.quantizable * bytes_per_weight(facts, precision) / facts.layers
    rest = whole - facts.layers * block
    level = whole / hardware.count
    at_home = min(max(round((level - rest) / block), 0), facts.layers)
    others = [1 + index * (hardware.count - 1) // (facts.layers - at_home) for index in range(facts.layers - at_home)]
    fullest = max(rest + at_home * block, math.ceil(len(others) / max(hardware.count - 1, 1)) * block)
    if fullest > room + _WORKING_GIB * GIB:
        what = f"The model's {whole / GIB:.1f} GiB of weights do not fit {hardware}."
        raise UsageError(
            what, "Make more cards visible, or free them. CUDA_VISIBLE_DEVICES='' runs it on the CPU, slowly."
        )
    return [0] * at_home + others if others else []

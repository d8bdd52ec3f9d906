"""Memory outside training: what sampling takes, and where the blocks go when a model does not fit one card."""

from __future__ import annotations

import math
from typing import NamedTuple

from finetune.common.errors import UsageError
from finetune.plan.facts import Facts
from finetune.plan.hardware import CONTEXT_GIB, GIB, Hardware
from finetune.plan.kernels import scan_cost
from finetune.plan.precision import BYTES, Precision
from finetune.plan.sizes import FP32_BYTES, bytes_per_weight, whole_weights_bytes

# The memory that sampling takes, and how spare memory is shared out to it. Every size is in bytes.

# Rows that are decoded together. Beyond this a step is bound by arithmetic, and gains nothing.
MOST_ROWS = 256
_CONVOLUTION_WIDTH = 4
# Copies of one layer's recurrent state that its update makes.
_STATES_IN_FLIGHT = 3


class Room(NamedTuple):
    cache_bytes: int
    dense_bytes: int
    """For quantized weights that are dequantized once, and not for each token."""
    size: float
    """Of both, with all that passes through."""


def row_bytes(facts: Facts, value_bytes: int, length: int) -> int:
    """What one sequence holds while it is decoded: its keys and values, its recurrent states and its logits."""
    layers = [(each.count, 2 * each.keys * value_bytes) for each in facts.attention]
    # One layer more for the copy on its way in, or for a model's own cache, which grows by copying.
    per_token = sum(count * size for count, size in layers) + max((size for _, size in layers), default=0)
    states = 0
    if mixers := facts.mixers:
        state = mixers.values * mixers.key_dim * FP32_BYTES + _CONVOLUTION_WIDTH * mixers.channels * value_bytes
        states = (mixers.count + _STATES_IN_FLIGHT) * state
    return length * per_token + states + facts.vocabulary * (value_bytes + 3 * FP32_BYTES)


def rows_that_fit(facts: Facts, value_bytes: int, length: int, room: float) -> int:
    """One is always allowed for."""
    return min(max(int(room // row_bytes(facts, value_bytes, length)), 1), MOST_ROWS)


def sampling_room(facts: Facts, precision: Precision, spare: float, rows: int, length: int, prefill: int) -> Room:
    """For up to `rows` sequences of `length`, whose prompts run `prefill` tokens at a time.

    The cache comes first, since twice the rows make sampling about twice as fast.
    """
    value = BYTES[precision.compute]
    passing: float = prefill * (6 * facts.hidden + 3 * facts.active_mlp_width) * value
    passing += scan_cost(facts.mixers, prefill, prefill).peak_bytes
    dense = 0.0
    if precision.method in ("qlora", "lora8bit"):
        passing += (facts.largest_linear + facts.fused_experts // facts.layers) * value
        dense = (facts.quantizable - facts.fused_experts) * value
    rows = min(rows, rows_that_fit(facts, value, length, spare - passing))
    cache = rows * row_bytes(facts, value, length)
    dense = max(min(dense, spare - passing - cache), 0)
    return Room(cache, int(dense), passing + cache + dense)


# Where each block of a model goes outside training, when it does not fit one card.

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

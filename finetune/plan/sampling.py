"""Memory outside training: what sampling takes, and where the blocks go when a model does not fit one card."""

from __future__ import annotations

import math
from typing import NamedTuple

from finetune.common.errors import UsageError
from finetune.plan.facts import SIBLINGS, Facts
from finetune.plan.hardware import CONTEXT_GIB, GIB, Hardware
from finetune.plan.kernels import scan_cost
from finetune.plan.precision import BYTES, Precision
from finetune.plan.sizes import FP32_BYTES, bytes_per_weight, whole_weights_bytes

# The memory that sampling takes, and how spare memory is shared out to it. Every size is in bytes.

# Rows that are decoded together. Beyond this a step is bound by arithmetic, and gains nothing.
MOST_ROWS = 256
JOINED_4BIT_BYTES = 0.5 + 4 / 64
"""For each weight of 4-bit matrices that are joined into one, whose scales are in fp32."""
_CONVOLUTION_WIDTH = 4
# Copies of one layer's recurrent state that its update makes.
_STATES_IN_FLIGHT = 3


class Room(NamedTuple):
    cache_bytes: int
    dense_bytes: int
    """For copies of weights that decode faster: dequantized, joined, or with the adapter added in."""
    size: float
    """Of both, with all that passes through."""


def token_bytes(facts: Facts, value_bytes: int) -> int:
    """One token's keys and values."""
    layers = [(each.count, 2 * each.keys * value_bytes) for each in facts.attention]
    # One layer more, since a cache grows by copying a layer at a time.
    return sum(count * size for count, size in layers) + max((size for _, size in layers), default=0)


def row_bytes(facts: Facts, value_bytes: int, length: int) -> int:
    """What one sequence holds while it is decoded: its keys and values, its recurrent states and its logits."""
    states = 0
    if mixers := facts.mixers:
        state = mixers.values * mixers.key_dim * FP32_BYTES + _CONVOLUTION_WIDTH * mixers.channels * value_bytes
        states = (mixers.count + _STATES_IN_FLIGHT) * state
    return length * token_bytes(facts, value_bytes) + states + facts.vocabulary * (value_bytes + 3 * FP32_BYTES)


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
    if precision.method in ("qlora", "lora8bit"):
        passing += (2 * facts.largest_linear + facts.fused_experts // facts.layers) * value  # gate and up are joined
    rows = min(rows, rows_that_fit(facts, value, length, spare - passing))
    cache = rows * row_bytes(facts, value, length)
    dense = max(min(_copies_bytes(facts, precision), spare - passing - cache), 0)
    return Room(cache, int(dense), passing + cache + dense)


def _copies_bytes(facts: Facts, precision: Precision) -> float:
    """Of all that `model/sampling/linears.py` would make."""
    value = BYTES[precision.compute]
    is_quantized = precision.method in ("qlora", "lora8bit")
    folds = precision.compute == "fp32" and precision.method != "full"
    siblings = tuple(name for names in SIBLINGS[:2] for name in names)
    joined = sum(linear.size for linear in facts.linears if linear.role == "dense" and linear.name.endswith(siblings))
    copied = sum(linear.size for linear in facts.linears) if is_quantized or folds else joined
    return copied * value + (joined * JOINED_4BIT_BYTES if precision.method == "qlora" else 0)


def has_pages(facts: Facts) -> bool:
    """Whether the sampler's own cache can serve this model."""
    return not (facts.unpackable or facts.mixers)


def cached_length(facts: Facts, prompt: int, new_tokens: int, samples: int) -> int:
    """What each of a prompt's samples adds to the cache. Pages are shared, and a model's own cache is not."""
    return new_tokens + (math.ceil(prompt / samples) if has_pages(facts) else prompt)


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

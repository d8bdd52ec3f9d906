"""The memory that sampling takes, and how spare memory is shared out to it. Every size is in bytes."""

from __future__ import annotations

from typing import NamedTuple

from finetune.plan.facts import Facts
from finetune.plan.precision import BYTES, Precision
from finetune.plan.sizes import FP32_BYTES

# Rows that are decoded together. Beyond this a step is bound by arithmetic, and gains nothing.
MOST_ROWS = 256


class Room(NamedTuple):
    cache_tokens: int
    dense_bytes: int
    """For quantized weights that are dequantized once, and not for each token."""
    size: float
    """Of both, with all that passes through."""


def sampling_room(facts: Facts, precision: Precision, spare: float, rows: int, length: int, prefill: int) -> Room:
    """For up to `rows` sequences of `length`, whose prompts run `prefill` tokens at a time. One is always allowed for.

    The cache comes first, since twice the rows make sampling about twice as fast.
    """
    value = BYTES[precision.compute]
    layers = [(each.count, 2 * each.keys * value) for each in facts.attention]
    # One layer more for the copy on its way in, or for a model's own cache, which grows by copying.
    per_token = sum(count * size for count, size in layers) + max((size for _, size in layers), default=0)
    state = facts.mixers.count * facts.mixers.values * facts.mixers.key_dim * FP32_BYTES if facts.mixers else 0
    per_row = length * per_token + state + facts.vocabulary * (value + 3 * FP32_BYTES)
    is_quantized = precision.method in ("qlora", "lora8bit")
    passing = prefill * (6 * facts.hidden + 3 * facts.active_mlp_width) * value
    passing += is_quantized * (facts.largest_linear + facts.fused_experts // facts.layers) * value
    rows = max(min(rows, MOST_ROWS, int((spare - passing) // per_row)), 1)
    dense = is_quantized * (facts.quantizable - facts.fused_experts) * value
    dense = int(max(min(dense, spare - passing - rows * per_row), 0))
    return Room(rows * length, dense, passing + rows * per_row + dense)

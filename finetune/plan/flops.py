"""The arithmetic that a pass needs: no padding, no recomputation, no gradient for a frozen weight."""

from __future__ import annotations

from finetune.data.packs import Pack
from finetune.plan.facts import Facts


def step_flops(facts: Facts, adapters: int | None, tokens: float, attended: float, supervised: float) -> float:
    """`adapters` is their parameter count, or None when all weights train. `attended` counts query-key pairs."""
    products = 3 if adapters is None else 2  # forward, input gradient, and weight gradient if it trains
    blocks = 2 * tokens * (products * facts.active_in_blocks + 3 * (adapters or 0))
    attention = 12 * attended * facts.layers * facts.heads * facts.head_dim
    return blocks + attention + 2 * products * supervised * facts.embedding


def attended_pairs(length: float, window: int | None) -> float:
    """In one causal sequence."""
    seen = min(length, window or length)
    return seen * (seen + 1) / 2 + (length - seen) * seen


def pack_pairs(pack: Pack, window: int | None) -> float:
    return sum(
        attended_pairs(segment.context + segment.length, window) - attended_pairs(segment.context, window)
        for segment in pack.segments
    )


def pack_flops(pack: Pack, facts: Facts, adapters: int | None) -> float:
    return step_flops(facts, adapters, len(pack.ids), pack_pairs(pack, facts.window), len(pack.targets))

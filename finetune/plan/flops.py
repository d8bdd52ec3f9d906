"""The arithmetic that a pass needs: no padding, no recomputation, no gradient for a frozen weight."""

from __future__ import annotations

from finetune.data.packs import Pack
from finetune.plan.facts import Facts


def step_flops(facts: Facts, adapters: int | None, tokens: float, attended: float, supervised: float) -> float:
    """`adapters` is how many of their values multiply a token, or None when all weights train. Scans are left out."""
    products = 3 if adapters is None else 2  # forward, input gradient, and weight gradient if it trains
    blocks = 2 * tokens * (products * facts.active_in_blocks + 3 * (adapters or 0))
    return blocks + 12 * attended + 2 * products * supervised * facts.embedding


def attended_pairs(length: float, window: int | None) -> float:
    """In one causal sequence."""
    seen = min(length, window or length)
    return seen * (seen + 1) / 2 + (length - seen) * seen


def attended_values(facts: Facts, length: float) -> float:
    """The pairs of a query and a key that it sees in one sequence, times the queries' width, over all layers."""
    return sum(each.count * each.queries * attended_pairs(length, each.window) for each in facts.attention)


def attended_in(pack: Pack, facts: Facts) -> float:
    ends = ((segment.context, segment.context + segment.length) for segment in pack.segments)
    return sum(attended_values(facts, end) - attended_values(facts, start) for start, end in ends)


def pack_flops(pack: Pack, facts: Facts, adapters: int | None) -> float:
    return step_flops(facts, adapters, len(pack.ids), attended_in(pack, facts), len(pack.targets))

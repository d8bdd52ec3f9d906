"""Where an objective meets an engine: examples become rows, rows become packs, and the engine takes it from there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from finetune.data.examples import Example
from finetune.data.packs import Pack
from finetune.objectives.base import Objective
from finetune.train.engines.base import Engine, StepResult


def train_on(engine: Engine, objective: Objective[Any], examples: Sequence[Example], lr: float) -> StepResult:
    """One update. Every rank is given all of the step's examples, and works on its own share."""
    rows = [objective.row(example) for example in examples]
    packs = engine.own_packs(rows)
    return engine.step(packs, objective.loss, objective.denominator(rows), lr, objective.metrics)


def loss_on(engine: Engine, objective: Objective[Any], batches: Iterable[Sequence[Example]]) -> float:
    """The loss that all of the batches would have as one step. Only one of them is in memory at a time."""
    denominators: list[float] = []

    def packs() -> Iterator[Pack]:
        for examples in batches:
            rows = [objective.row(example) for example in examples]
            denominators.append(objective.denominator(rows))
            yield from engine.own_packs(rows)

    total = engine.evaluate(packs(), objective.loss)
    return total / sum(denominators)

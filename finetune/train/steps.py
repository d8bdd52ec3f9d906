"""Where an objective meets an engine: examples become rows, rows become packs, and the engine takes it from there.

Every function here is a collective. Every rank is given all of the examples, and works on its own share.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from finetune.data.examples import Example
from finetune.model.log_probs import LogProbs, Loss
from finetune.objectives.base import Objective
from finetune.train.engines.base import Engine, StepResult


def train_on(engine: Engine, objective: Objective[Any], examples: Sequence[Example], lr: float) -> StepResult:
    """One update."""
    rows = rows_of(engine, objective, examples)
    packs = engine.own_packs(rows)
    return engine.step(packs, objective.loss, objective.denominator(rows), lr, objective.metrics)


def evaluate_on(engine: Engine, objective: Objective[Any], batches: Iterable[Sequence[Example]]) -> dict[str, float]:
    """The `loss` and the metrics that all of the batches would have as one step. One is in memory at a time."""
    sums, denominator = torch.zeros(1 + len(objective.metrics), device=engine.group.device), 0.0
    for examples in batches:
        rows = rows_of(engine, objective, examples)
        denominator += objective.denominator(rows)
        sums += engine.evaluate(engine.own_packs(rows), objective.loss, objective.metrics)
    totals = engine.group.all_reduce(sums).tolist()
    return {name: total / denominator for name, total in zip(("loss", *objective.metrics), totals, strict=True)}


def loss_on(engine: Engine, objective: Objective[Any], batches: Iterable[Sequence[Example]]) -> float:
    return evaluate_on(engine, objective, batches)["loss"]


def rows_of(engine: Engine, objective: Objective[Any], examples: Sequence[Example]) -> list[Any]:
    return objective.rows(examples, score(engine, objective.scored_first(examples)))


def refer(engine: Engine, objective: Objective[Any], examples: Sequence[Example]) -> None:
    """Let the model as it now stands be the reference for those of these that have none."""
    lacking = (each for each in examples if any(sequence.key not in objective.reference for sequence in each.sequences))
    for key, value in score(engine, list(lacking)).items():
        objective.reference.setdefault(key, value)


def score(engine: Engine, examples: Sequence[Example]) -> dict[int, float]:
    """Each sequence's summed log-probability, by its key."""
    if not examples:
        return {}
    keys: list[int] = []
    sums: list[torch.Tensor] = []

    def keep(log_probs: LogProbs[Example]) -> Loss:
        keys.extend(sequence.key for row in log_probs.rows for sequence in row.sequences)
        sums.append(log_probs.by_sequence()[0])
        return Loss(-log_probs.total)

    engine.evaluate(engine.own_packs(examples), keep)
    own = dict(zip(keys, torch.cat(sums).tolist() if sums else [], strict=True))
    return {key: value for found in engine.group.all_gather_object(own) for key, value in found.items()}

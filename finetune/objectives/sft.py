"""Supervised fine-tuning: the mean negative log-probability of the step's supervised tokens."""

from __future__ import annotations

from collections.abc import Sequence

from finetune.data.examples import Example
from finetune.model.log_probs import LogProbs, Loss
from finetune.objectives.base import Objective


class Supervised(Objective[Example]):
    def row(self, example: Example) -> Example:
        return example

    def denominator(self, rows: Sequence[Example]) -> float:
        return sum(row.supervised_tokens for row in rows)

    def loss(self, log_probs: LogProbs[Example]) -> Loss:
        return Loss(-log_probs.total)

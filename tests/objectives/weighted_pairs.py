"""An objective that only the tests use. It weighs rows unequally, and couples the two sequences of a row."""

from typing import NamedTuple

import numpy as np
import torch

from finetune.data.examples import Example
from finetune.model.log_probs import Loss
from finetune.objectives.base import Objective


class Pair(NamedTuple):
    sequences: tuple[Example, Example]
    weight: float


class WeightedPairs(Objective[Pair]):
    metrics = ("margin",)

    def row(self, example):
        """The answer, against the same answer reversed and cut short."""
        prompt, answer = example.last_answer()
        ids = np.array(prompt + answer[::-2])
        rejected = Example(ids, np.arange(len(ids)) >= len(prompt))
        return Pair((example, rejected), weight=1 + len(prompt) % 3)

    def denominator(self, rows):
        return sum(row.weight for row in rows)

    def loss(self, log_probs):
        loss = margins = 0
        for row, (chosen, rejected) in log_probs.by_row():
            margin = chosen.mean() - rejected.mean()
            loss -= row.weight * torch.nn.functional.logsigmoid(margin)
            margins += row.weight * margin
        return Loss(loss - 0.01 * log_probs.total, {"margin": margins})

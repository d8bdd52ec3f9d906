"""KTO: each answer is good or bad by itself, and should become likelier or less likely than under the reference.

With c an answer's summed log-probability and c₀ the reference's, its loss is 1 − σ(±β(c − c₀ − z)), with + for a good
answer, and a bad one is weighted so that the sides are balanced.

z estimates how far the model has moved in general. It is the mean of c − c₀ over the whole step's prompts, each
with the answer of the row before it; it is at least 0, and has no gradient.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from finetune.data.examples import Example
from finetune.model.log_probs import LogProbs, Loss
from finetune.objectives.base import Objective

_TIE = 1e-4


class Judged(NamedTuple):
    sequences: tuple[Example]
    z: float


class Kto(Objective[Judged]):
    metrics = ("margin", "accuracy", "kl")

    def __init__(self, beta: float, sft_weight: float, max_length: int, undesirable_weight: float = 1) -> None:
        super().__init__()
        self.beta, self.sft_weight, self._max_length = beta, sft_weight, max_length
        self.undesirable_weight = undesirable_weight

    def scored_first(self, examples: Sequence[Example]) -> list[Example]:
        mismatched = []
        for example, other in zip(examples, [examples[-1], *examples[:-1]], strict=True):
            prompt, answer = example.last_answer()[0], other.last_answer()[1]
            ids = np.array(prompt + answer)[: self._max_length]
            mismatched.append(Example(ids, np.arange(len(ids)) >= len(prompt)))
        return mismatched

    def referred_to(self, examples: Sequence[Example]) -> Sequence[Example]:
        return [*examples, *self.scored_first(examples)]

    def rows(self, examples: Sequence[Example], scores: Mapping[int, float]) -> list[Judged]:
        z = fmean(scores[each.key] - self.reference[each.key] for each in self.scored_first(examples))
        return [Judged((example,), max(z, 0)) for example in examples]

    def row(self, example: Example) -> Judged:
        return Judged((example,), 0)

    def denominator(self, rows: Sequence[Judged]) -> float:
        return len(rows)

    def loss(self, log_probs: LogProbs[Judged]) -> Loss:
        sums, means = log_probs.by_sequence()  # [rows]
        known = [(self.reference[answer.key], z, bool(answer.label)) for (answer,), z in log_probs.rows]
        reference, z, is_good = sums.new_tensor(known).unbind(1)
        margin = (2 * is_good - 1) * self.beta * (sums - reference - z)
        weights = is_good + (1 - is_good) * self.undesirable_weight
        losses = weights * (1 - margin.sigmoid()) - self.sft_weight * is_good * means
        accuracy = torch.where(margin.abs() < _TIE, 0.5, (margin > 0).float())
        return Loss(losses.sum(), {"margin": margin.sum(), "accuracy": accuracy.sum(), "kl": z.sum()})


def balancing_weight(good_share: float | None) -> float:
    """The weight of a bad answer that is nearest to 1, and leaves the good side 1 to 4/3 times as heavy.

    That range is the paper's advice.
    """
    if not good_share or good_share == 1:
        return 1
    ratio = good_share / (1 - good_share)
    return min(max(1, ratio * 3 / 4), ratio)

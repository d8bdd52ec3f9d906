"""KTO: each answer is good or bad by itself, and should become likelier or less likely than under the reference.

With c an answer's summed log-probability and c₀ the reference's, its loss is 1 − σ(±β(c − c₀ − z)), with + for a good
answer, and a bad one is weighted so that the sides are balanced. `preference.sft_weight` adds the good answers'
mean negative log-probability.

z estimates how far the model has moved in general. It is the mean of c − c₀ over the whole step's prompts, each
with the answer of the row before it; it is at least 0, and has no gradient.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from finetune.config.traits import Traits
from finetune.data.examples import Example
from finetune.model.log_probs import LogProbs, Loss
from finetune.objectives.base import Objective
from finetune.objectives.pairwise import accuracy_of


class KtoRow(NamedTuple):
    sequences: tuple[Example]
    z: float


class Kto(Objective[KtoRow]):
    traits = Traits("kto", "labelled", adapter_lr=1e-5, full_lr=1e-6, beta=0.1, reference_passes=2, extra_passes=1)
    metrics = ("margin", "accuracy", "kl")
    judged_by = ("preference_accuracy", "accuracy")
    zero_at_reference = "margin"

    @property
    def undesirable_weight(self) -> float:
        weight = self.config.preference.undesirable_weight
        if weight == "auto":
            return balancing_weight(self.data.good_share)
        return weight

    def needs_logprobs(self, examples: Sequence[Example]) -> list[Example]:
        return self._mismatched(examples)

    def _mismatched(self, examples: Sequence[Example]) -> list[Example]:
        """Each prompt, with the answer of the example before it."""
        mismatched = []
        for index, example in enumerate(examples):
            prompt, _ = example.last_answer()
            _, answer = examples[index - 1].last_answer()
            ids = np.array(prompt + answer)[: self.data.max_length]
            mismatched.append(Example(ids, np.arange(len(ids)) >= len(prompt), media=example.media))
        return mismatched

    def needs_ref_logprobs(self, examples: Sequence[Example]) -> Sequence[Example]:
        return [*examples, *self._mismatched(examples)]

    def rows(self, examples: Sequence[Example], logprobs: Mapping[int, float]) -> list[KtoRow]:
        mismatched = self._mismatched(examples)
        z = fmean(logprobs[example.key] - self.ref_logprobs[example.key] for example in mismatched)
        return [KtoRow((example,), max(z, 0)) for example in examples]

    def row(self, example: Example) -> KtoRow:
        return KtoRow((example,), 0)

    def denominator(self, rows: Sequence[KtoRow]) -> float:
        return len(rows)

    def loss(self, log_probs: LogProbs[KtoRow]) -> Loss:
        sums, means = log_probs.by_sequence()  # [rows]
        known = [(self.ref_logprobs[answer.key], z, bool(answer.label)) for (answer,), z in log_probs.rows]
        # One copy to the device, and not three. Each is [rows], and `is_good` is 0 or 1.
        ref_sums, z, is_good = sums.new_tensor(known).unbind(1)
        sign = 2 * is_good - 1
        margin = sign * self.config.beta * (sums - ref_sums - z)
        weights = is_good + (1 - is_good) * self.undesirable_weight
        losses = weights * (1 - margin.sigmoid())
        losses = losses - self.config.preference.sft_weight * is_good * means
        return Loss(losses.sum(), {"margin": margin.sum(), "accuracy": accuracy_of(margin).sum(), "kl": z.sum()})

    def scores(self, measured: Mapping[str, float]) -> dict[str, float]:
        return {name: measured[name] for name in ("loss", "accuracy", "margin")}


def balancing_weight(good_share: float | None) -> float:
    """The weight of a bad answer that is nearest to 1, and leaves the good side 1 to 4/3 times as heavy.

    That range is the paper's advice.
    """
    if not good_share or good_share == 1:
        return 1
    ratio = good_share / (1 - good_share)
    return min(max(1, ratio * 3 / 4), ratio)

"""DPO, SimPO and ORPO: each wants the chosen answer to be likelier than the rejected one, by its own measure.

With c and r the answers' summed log-probabilities, c̄ and r̄ their means over tokens, and c₀ and r₀ the reference's:

    dpo      margin = β((c − c₀) − (r − r₀))       loss = −log σ(margin)
    simpo    margin = β(c̄ − r̄)                     loss = −log σ(margin − γ)
    orpo     margin = β(logit e^c̄ − logit e^r̄)     loss = −c̄ − β log σ(margin / β)

`sft_weight` adds that much of −c̄. A step's loss is the mean over its pairs.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from finetune.common.findings import Finding
from finetune.config.traits import Traits
from finetune.data.examples import Example
from finetune.guards.watchdog import Watchdog
from finetune.model.log_probs import LogProbs, Loss
from finetune.objectives.base import Objective

# Margins this small are rounding.
_TIE = 1e-4


def accuracy_of(margin: Tensor) -> Tensor:
    """1 where the margin is positive, 0 where it is negative, and a half for a tie."""
    return torch.where(margin.abs() < _TIE, 0.5, (margin > 0).float())


class Pairwise(Objective[Example]):
    metrics = ("margin", "accuracy", "chosen_logp", "rejected_logp")
    judged_by = ("preference_accuracy", "accuracy")

    def row(self, example: Example) -> Example:
        return example

    def denominator(self, rows: Sequence[Example]) -> float:
        return len(rows)

    def loss(self, log_probs: LogProbs[Example]) -> Loss:
        sums, means = log_probs.by_sequence()
        sums = sums.view(-1, 2)  # [pairs, (chosen, rejected)]
        means = means.view(-1, 2)
        margin, losses = self.compare(log_probs.rows, sums, means)  # [pairs]
        losses = losses - self.config.preference.sft_weight * means[:, 0]
        metrics = {
            "margin": margin.sum(),
            "accuracy": accuracy_of(margin).sum(),
            "chosen_logp": means[:, 0].sum(),
            "rejected_logp": means[:, 1].sum(),
        }
        return Loss(losses.sum(), metrics)

    @abstractmethod
    def compare(self, pairs: Sequence[Example], sums: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's margin and loss, from log-probabilities of [pairs, (chosen, rejected)]."""

    def check(self, step: int, metrics: Mapping[str, float], watchdog: Watchdog) -> Iterator[Finding]:
        return watchdog.observe_pair(step, metrics["chosen_logp"], metrics["rejected_logp"])

    def is_sound(self, watchdog: Watchdog) -> bool:
        return watchdog.pairs_are_sound()

    def scores(self, measured: Mapping[str, float]) -> dict[str, float]:
        return {name: measured[name] for name in ("loss", "accuracy", "margin")}


class Dpo(Pairwise):
    traits = Traits("dpo", "pairs", adapter_lr=1e-5, full_lr=1e-6, beta=0.1, reference_passes=1, may_degrade=True)
    zero_at_reference = "margin"

    def needs_ref_logprobs(self, examples: Sequence[Example]) -> Sequence[Example]:
        return examples

    def compare(self, pairs: Sequence[Example], sums: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        ref_sums = [[self.ref_logprobs[sequence.key] for sequence in pair.sequences] for pair in pairs]
        log_ratios = sums - sums.new_tensor(ref_sums)
        margin = self.config.beta * (log_ratios[:, 0] - log_ratios[:, 1])
        return margin, -logsigmoid(margin)


class Simpo(Pairwise):
    traits = Traits("simpo", "pairs", adapter_lr=1e-5, full_lr=1e-6, beta=2, may_degrade=True)

    def compare(self, pairs: Sequence[Example], sums: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        margin = self.config.beta * (means[:, 0] - means[:, 1])
        gamma = self.config.preference.margin
        return margin, -logsigmoid(margin - gamma)


class Orpo(Pairwise):
    # It does the work of supervised tuning too, and so takes a higher rate.
    traits = Traits("orpo", "pairs", adapter_lr=5e-5, full_lr=5e-6, beta=0.1, may_degrade=True)

    def compare(self, pairs: Sequence[Example], sums: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        # The odds of an answer that the model is sure of would be infinite.
        log_odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))
        log_odds_ratio = log_odds[:, 0] - log_odds[:, 1]
        margin = self.config.beta * log_odds_ratio
        return margin, -means[:, 0] - self.config.beta * logsigmoid(log_odds_ratio)

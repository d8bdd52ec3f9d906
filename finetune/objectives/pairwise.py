"""DPO, SimPO and ORPO: each wants the chosen answer to be likelier than the rejected one, by its own measure.

With c and r the answers' summed log-probabilities, c̄ and r̄ their means over tokens, and c₀ and r₀ the reference's:

    dpo      margin = β((c − c₀) − (r − r₀))       loss = −log σ(margin)
    simpo    margin = β(c̄ − r̄)                     loss = −log σ(margin − γ)
    orpo     margin = β(logit e^c̄ − logit e^r̄)     loss = −c̄ − β log σ(margin / β)

`sft_weight` adds that much of −c̄. A step's loss is the mean over its pairs.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from finetune.data.examples import Example
from finetune.model.log_probs import LogProbs, Loss
from finetune.objectives.base import Objective

# Margins this small are rounding, and count as half right.
_TIE = 1e-4


class Pairwise(Objective[Example]):
    metrics = ("margin", "accuracy", "chosen_logp", "rejected_logp")

    def __init__(self, beta: float, sft_weight: float = 0) -> None:
        super().__init__()
        self.beta, self.sft_weight = beta, sft_weight

    def row(self, example: Example) -> Example:
        return example

    def denominator(self, rows: Sequence[Example]) -> float:
        return len(rows)

    def loss(self, log_probs: LogProbs[Example]) -> Loss:
        sums, means = (each.view(-1, 2) for each in log_probs.by_sequence())  # [pairs, (chosen, rejected)]
        margin, losses = self.compare(log_probs.rows, sums, means)  # [pairs]
        losses = losses - self.sft_weight * means[:, 0]
        accuracy = torch.where(margin.abs() < _TIE, 0.5, (margin > 0).float())
        values = margin, accuracy, means[:, 0], means[:, 1]
        return Loss(losses.sum(), {name: value.sum() for name, value in zip(self.metrics, values, strict=True)})

    @abstractmethod
    def compare(self, pairs: Sequence[Example], sums: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's margin and loss."""


class Dpo(Pairwise):
    def referred_to(self, examples: Sequence[Example]) -> Sequence[Example]:
        return examples

    def compare(self, pairs: Sequence[Example], sums: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        log_ratios = sums - sums.new_tensor([[self.reference[each.key] for each in pair.sequences] for pair in pairs])
        margin = self.beta * (log_ratios[:, 0] - log_ratios[:, 1])
        return margin, -logsigmoid(margin)


class Simpo(Pairwise):
    def __init__(self, beta: float, gamma: float, sft_weight: float = 0) -> None:
        super().__init__(beta, sft_weight)
        self.gamma = gamma

    def compare(self, pairs: Sequence[Example], sums: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        margin = self.beta * (means[:, 0] - means[:, 1])
        return margin, -logsigmoid(margin - self.gamma)


class Orpo(Pairwise):
    def compare(self, pairs: Sequence[Example], sums: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        # The odds of an answer that the model is sure of would be infinite.
        log_odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))
        log_odds_ratio = log_odds[:, 0] - log_odds[:, 1]
        return self.beta * log_odds_ratio, -means[:, 0] - self.beta * logsigmoid(log_odds_ratio)

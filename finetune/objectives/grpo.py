"""GRPO: of several answers sampled for one prompt, make the better ones likelier.

    advantage = (reward − its group's mean) / (its group's standard deviation + 1e-4)
    loss      = Σ over sampled tokens of (−advantage · log p + kl · (e^d − d − 1)), with d = log p₀ − log p

A step's loss is that sum divided by its number of sampled tokens. p₀ is the model before step 1. Each batch of samples
is used for one update, so PPO's ratio is 1, and there is nothing to clip.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from finetune.data.examples import Example, Samples
from finetune.model.log_probs import LogProbs, Loss
from finetune.objectives.base import Objective

# A token that has become e^20 times less likely would otherwise overflow the step.
_LARGEST_LOG_RATIO = 20


class Group(NamedTuple):
    sequences: Sequence[Example]
    advantages: Sequence[float]
    reference: Tensor | None = None
    """log p₀ of each sampled token, sequence by sequence."""


def advantages_of(rewards: Sequence[float | None]) -> list[float]:
    """A sample without a reward has no advantage, and no part in the others'."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(known), statistics.stdev(known)
    return [0.0 if reward is None else (reward - mean) / (deviation + 1e-4) for reward in rewards]


class Grpo(Objective[Group]):
    def __init__(self, kl: float, samples: int, max_tokens: int) -> None:
        super().__init__()
        self.kl, self._samples, self._max_tokens = kl, samples, max_tokens
        self.metrics = ("kl",) if kl else ()

    def row(self, example: Example) -> Group:
        """The largest group that a prompt can become, for the rehearsal."""
        sequences = Samples.longest(example, self._samples, self._max_tokens).sequences
        return Group(sequences, advantages_of(range(self._samples)))

    def has_gradient(self, group: Group) -> bool:
        return bool(self.kl) or any(group.advantages)

    def denominator(self, rows: Sequence[Group]) -> float:
        return sum(sequence.supervised_tokens for row in rows for sequence in row.sequences)

    def loss(self, log_probs: LogProbs[Group]) -> Loss:
        sums, _ = log_probs.by_sequence()  # [samples]
        advantages = sums.new_tensor([advantage for row in log_probs.rows for advantage in row.advantages])
        loss = -(advantages * sums).sum()
        if not self.kl:
            return Loss(loss)
        tokens, references = log_probs.tokens, [row.reference for row in log_probs.rows if row.reference is not None]
        d = ((torch.cat(references) if references else tokens.detach()) - tokens).clamp(max=_LARGEST_LOG_RATIO)
        # The ratio is 1, but its gradient makes the estimate's gradient that of the KL itself.
        kl = ((d.exp() - d - 1) * (tokens - tokens.detach()).exp()).sum()
        return Loss(loss + self.kl * kl, {"kl": kl})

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

from finetune.config.schema import Config
from finetune.config.traits import Traits
from finetune.data.examples import Example, Samples
from finetune.guards.watchdog import Watchdog
from finetune.model.log_probs import LogProbs, Loss
from finetune.objectives.base import DataFacts, Objective

# A token that has become e^20 times less likely would otherwise overflow the step.
_LARGEST_LOG_RATIO = 20


class Group(NamedTuple):
    """The samples of one prompt."""

    sequences: Sequence[Example]
    advantages: Sequence[float]
    ref_logprobs: Tensor | None = None
    """[sampled tokens]: log p₀, sequence by sequence."""


def advantages_of(rewards: Sequence[float | None]) -> list[float]:
    """A sample without a reward has no advantage, and no part in the others'."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean = statistics.fmean(known)
    deviation = statistics.stdev(known)
    return [0.0 if reward is None else (reward - mean) / (deviation + 1e-4) for reward in rewards]


class Grpo(Objective[Group]):
    traits = Traits("grpo", "prompts", adapter_lr=2e-5, full_lr=1e-6, may_degrade=True)
    judged_by = ("reward", "reward")
    loss_shows_divergence = False  # it hovers around 0

    def __init__(self, config: Config, data: DataFacts) -> None:
        super().__init__(config, data)
        self.kl_weight = config.rollout.kl
        if self.kl_weight:
            self.metrics = ("kl",)

    def row(self, example: Example) -> Group:
        """The largest group that a prompt can become, for the rehearsal."""
        rollout = self.config.rollout
        sequences = Samples.longest(example, rollout.samples, rollout.max_tokens).sequences
        return Group(sequences, advantages_of(range(rollout.samples)))

    def has_gradient(self, group: Group) -> bool:
        return bool(self.kl_weight) or any(group.advantages)

    def denominator(self, rows: Sequence[Group]) -> float:
        return sum(sequence.supervised_tokens for row in rows for sequence in row.sequences)

    def loss(self, log_probs: LogProbs[Group]) -> Loss:
        sums, _ = log_probs.by_sequence()  # [samples]
        advantages = sums.new_tensor([advantage for row in log_probs.rows for advantage in row.advantages])
        loss = -(advantages * sums).sum()
        if not self.kl_weight:
            return Loss(loss)

        tokens = log_probs.tokens  # [sampled tokens]
        known = [row.ref_logprobs for row in log_probs.rows if row.ref_logprobs is not None]
        ref_tokens = tokens.detach()  # in the rehearsal the model is its own reference
        if known:
            ref_tokens = torch.cat(known)
        log_ratio = (ref_tokens - tokens).clamp(max=_LARGEST_LOG_RATIO)
        estimate = log_ratio.exp() - log_ratio - 1
        # This ratio is 1, but its gradient makes the estimate's gradient that of the KL itself.
        on_policy_ratio = (tokens - tokens.detach()).exp()
        kl = (estimate * on_policy_ratio).sum()
        return Loss(loss + self.kl_weight * kl, {"kl": kl})

    def is_sound(self, watchdog: Watchdog) -> bool:
        return watchdog.rewards.is_sound()

"""Distillation: make the student's next-token distribution S like the teacher's T.

    on given answers:        loss = Σ T·log(T / S), over the teacher's k likeliest tokens and one bucket for the rest
    on the student's own:    loss = −A · log S(y), with the constant A = log T(y) − log S(y)

A step's loss is the mean over its answer tokens. The first is KL(T‖S). The gradient of the second estimates that of
KL(S‖T), and −A estimates the divergence itself. A teacher with another vocabulary gives only its text, for which the
first is the supervised loss.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune.config.schema import Config
from finetune.config.traits import Traits
from finetune.data.examples import Example, Integers, Samples, SoftTargets
from finetune.model.log_probs import LogProbs, Loss
from finetune.objectives.base import DataFacts, Objective


class TaughtRow(NamedTuple):
    """Some answers, and what the teacher makes of each of their tokens."""

    sequences: Sequence[Example]
    teacher_tokens: Integers
    """[answer tokens]: the one that it finds likeliest there."""
    teacher_logprobs: NDArray[np.floating]
    """[answer tokens]: log T(y); or under soft targets, Σ T·log T."""


class Distill(Objective[TaughtRow]):
    traits = Traits("distill", adapter_lr=2e-4, full_lr=2e-5, follows_job=True, has_teacher=True)
    metrics: tuple[str, ...] = ("agreement",)
    judged_by = ("divergence", "loss")

    def __init__(self, config: Config, data: DataFacts) -> None:
        super().__init__(config, data)
        self.soft_targets_of: Callable[[Example], SoftTargets] | None = None
        """The source of rows sets this, if the teacher has stored them."""
        self.is_on_policy = config.teacher.answers == "student"
        if self.is_on_policy:
            self.metrics = ("divergence", "agreement")
            self.loss_shows_divergence = False

    def row(self, example: Example) -> TaughtRow:
        """On policy, that is the largest row that a prompt can become, for the rehearsal."""
        if self.soft_targets_of:
            targets = self.soft_targets_of(example)
            return TaughtRow([replace(example, soft_targets=targets)], targets.ids[:, 0], -_entropy(targets))
        sequences: Sequence[Example] = [example]
        if self.is_on_policy:
            sequences = Samples.longest(example, self.config.rollout.samples, self.config.rollout.max_tokens).sequences
        tokens = np.concatenate([sequence.ids[sequence.supervised] for sequence in sequences])
        return TaughtRow(sequences, tokens, np.zeros(len(tokens)))  # as if the teacher were sure of each

    def denominator(self, rows: Sequence[TaughtRow]) -> float:
        return sum(len(row.teacher_tokens) for row in rows)

    def loss(self, log_probs: LogProbs[TaughtRow]) -> Loss:
        assert log_probs.likeliest
        student_tokens = log_probs.likeliest.ids[:, 0]  # [answer tokens]
        teacher_tokens = student_tokens.new_tensor(np.concatenate([row.teacher_tokens for row in log_probs.rows]))
        agreement = (student_tokens == teacher_tokens).sum()

        teacher = log_probs.tokens.new_tensor(np.concatenate([row.teacher_logprobs for row in log_probs.rows]))
        if not self.is_on_policy:  # the head has already taken Σ T·log S
            return Loss(teacher.sum() - log_probs.total, {"agreement": agreement})
        advantages = teacher - log_probs.tokens.detach()
        return Loss(-(advantages * log_probs.tokens).sum(), {"divergence": -advantages.sum(), "agreement": agreement})


def _entropy(targets: SoftTargets) -> NDArray[np.floating]:
    rest = np.maximum(1 - targets.probs.sum(1, keepdims=True), 0)
    buckets = np.concatenate([targets.probs, rest], axis=1)
    entropy: NDArray[np.floating] = -(buckets * np.log(np.where(buckets > 0, buckets, 1))).sum(1)
    return entropy

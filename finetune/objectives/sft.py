"""Supervised fine-tuning: the mean negative log-probability of the step's supervised tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from finetune.config.traits import Traits
from finetune.data.examples import Example
from finetune.model.log_probs import LogProbs, Loss
from finetune.objectives.base import Objective

# The exponential of a larger loss overflows a float.
_LARGEST_LOSS = 700


class Supervised(Objective[Example]):
    traits = Traits("sft", adapter_lr=2e-4, full_lr=2e-5, follows_job=True)

    def row(self, example: Example) -> Example:
        return example

    def denominator(self, rows: Sequence[Example]) -> float:
        return sum(row.supervised_tokens for row in rows)

    def loss(self, log_probs: LogProbs[Example]) -> Loss:
        return Loss(-log_probs.total)

    def scores(self, measured: Mapping[str, float]) -> dict[str, float]:
        loss = measured["loss"]
        if loss >= _LARGEST_LOSS:
            return {"loss": loss, "perplexity": math.inf}
        return {"loss": loss, "perplexity": math.exp(loss)}

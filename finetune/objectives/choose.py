"""From the `objective` key to its loss."""

from __future__ import annotations

from typing import Any

from finetune.config.schema import Config
from finetune.objectives.base import Objective
from finetune.objectives.grpo import Grpo
from finetune.objectives.kto import Kto, balancing_weight
from finetune.objectives.pairwise import Dpo, Orpo, Simpo
from finetune.objectives.sft import Supervised


def objective_for(config: Config, max_length: int, good_share: float | None = None) -> Objective[Any]:
    settings = config.preference
    beta, sft_weight = config.traits.beta if settings.beta == "auto" else settings.beta, settings.sft_weight
    weight = settings.undesirable_weight
    if weight == "auto":
        weight = balancing_weight(good_share)
    objectives: dict[str, Objective[Any]] = {
        "sft": Supervised(),
        "dpo": Dpo(beta, sft_weight),
        "simpo": Simpo(beta, settings.margin, sft_weight),
        "orpo": Orpo(beta, sft_weight),
        "kto": Kto(beta, sft_weight, max_length, weight),
        "grpo": Grpo(config.rollout.kl, config.rollout.samples, config.rollout.max_tokens),
    }
    return objectives[config.objective]

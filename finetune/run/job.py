"""All that the parent tells its ranks when it starts them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from finetune.config.schema import Config
from finetune.config.values import Frozen
from finetune.data.examples import Corpus
from finetune.data.tokens.tokenizer import Vocabulary
from finetune.hub import ModelFiles
from finetune.plan.schema import Plan
from finetune.scoring.rewards import RewardModel


class Training(Frozen):
    """What it takes to save a model and to describe it."""

    config: Config
    plan: Plan
    files: ModelFiles
    vocabulary: Vocabulary
    is_chat: bool
    is_templated: bool = False
    """Trained as plain text, which was already in the chat template."""
    id: str
    """Marks its checkpoints and its model."""


class Job(Training):
    mode: Literal["train", "check", "bench"] = "train"
    corpus: Corpus
    columns: tuple[str, ...] = ()
    reward_models: dict[str, RewardModel] = Field(default_factory=dict)
    identity: dict[str, Any]
    output: Path
    resume: Path | None = None
    best: tuple[int, float] | None = None
    """On resuming under `eval.keep_best`: the step and the held-out loss of the best checkpoint."""

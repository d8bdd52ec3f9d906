"""All that the parent tells its ranks when it starts them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from finetune.common.files import cache_folder, digest
from finetune.common.hub import ModelFiles
from finetune.config.schema import Config
from finetune.config.values import Frozen
from finetune.data.examples import Corpus
from finetune.data.labels import Label
from finetune.data.tokens.prompting import Prompting
from finetune.data.tokens.tokenizer import Vocabulary
from finetune.plan.schema import Plan
from finetune.scoring.rewards import RewardModel

WARM_UP = 2
"""The first steps of a benchmark, which are not timed."""


class Training(Frozen):
    """What it takes to save a model and to describe it."""

    config: Config
    plan: Plan
    files: ModelFiles
    vocabulary: Vocabulary
    is_chat: bool
    is_templated: bool = False
    """Trained as plain text, which was already in the chat template."""
    prompting: Prompting
    labels: tuple[Label, ...] = ()
    """A classifier's, commonest first."""
    id: str
    """Marks its checkpoints and its model."""

    @property
    def chat_prompting(self) -> Prompting | None:
        """None if the model is prompted with plain text."""
        return self.prompting if self.is_chat or self.is_templated else None


class TeacherModel(Frozen):
    """What it takes to load a teacher and to prompt it."""

    files: ModelFiles
    vocabulary: Vocabulary
    prompting: Prompting = Prompting()
    labels: tuple[Label, ...] = ()
    """If it is a run that has trained a classifier."""
    id: str


class Job(Training):
    mode: Literal["train", "check", "bench"] = "train"
    corpus: Corpus
    chat_template: str | None = None
    """The text of `model.chat_template`."""
    began_in_0_1: bool = False
    """Only for the run's record, so that it is migrated again when it is next opened."""
    columns: tuple[str, ...] = ()
    reward_models: dict[str, RewardModel] = Field(default_factory=dict)
    teacher: TeacherModel | None = None
    identity: dict[str, Any]
    output: Path
    resume: Path | None = None
    best: tuple[int, float] | None = None
    """On resuming under `eval.keep_best`: the step and the held-out loss of the best checkpoint."""

    @property
    def other_models(self) -> list[ModelFiles]:
        """Those that score the model's answers."""
        return [model.files for model in (*self.reward_models.values(), self.teacher) if model]

    @property
    def features_folder(self) -> Path:
        """Where this machine's ranks keep the features of images, until the job ends."""
        return cache_folder("features") / digest(self.id, self.output, self.plan.precision.compute)

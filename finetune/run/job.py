"""All that the parent tells its ranks when it starts them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from finetune.config.schema import Config, Frozen
from finetune.data.examples import Corpus
from finetune.data.tokens.tokenizer import Vocabulary
from finetune.hub import ModelFiles
from finetune.plan.schema import Plan


class Job(Frozen):
    mode: Literal["train", "check", "bench"] = "train"
    config: Config
    plan: Plan
    files: ModelFiles
    corpus: Corpus
    vocabulary: Vocabulary
    is_chat: bool
    is_templated: bool = False
    """Trained as plain text, which was already in the chat template."""
    identity: dict[str, Any]
    id: str
    """Marks its checkpoints and its model."""
    output: Path
    resume: Path | None = None
    best: tuple[int, float] | None = None
    """On resuming under `eval.keep_best`: the step and the held-out loss of the best checkpoint."""

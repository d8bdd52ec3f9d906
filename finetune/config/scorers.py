"""How `reward.functions` and `eval.metrics` name what scores an answer. Nothing here runs any of it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from finetune.common.errors import ConfigError, suggest

REWARDS = ("exact_match", "number", "math", "json")
METRICS = (*REWARDS, "f1", "rouge", "chrf")


class Scorer(NamedTuple):
    kind: Literal["built_in", "file", "model"]
    source: str
    """The file, or the model."""
    name: str
    """The built-in's name, the function's, or the model's label. A model with one score has none."""

    def __str__(self) -> str:
        return ":".join(filter(None, ("model" * (self.kind == "model"), self.source, self.name)))


def parse_scorer(text: str, key: str = "", built_in: Sequence[str] = METRICS) -> Scorer:
    if text in built_in:
        return Scorer("built_in", "", text)
    if found := re.fullmatch(r"(?s)(.+\.py):([^\W\d]\w*)", text):
        return Scorer("file", found[1], found[2])
    if key != "eval.metrics" and (found := re.fullmatch(r"model:([^:]+)(?::(.+))?", text)):
        return Scorer("model", found[1], found[2] or "")
    forms = ("FILE.py:FUNCTION",) if key == "eval.metrics" else ("FILE.py:FUNCTION", "model:HUB_ID[:LABEL]")
    fix = f"Add the function's name: {text}:FUNCTION" if text.endswith(".py") else suggest(text, [*built_in, *forms])
    raise ConfigError(f"{key} names nothing that scores an answer: {text}.", fix)

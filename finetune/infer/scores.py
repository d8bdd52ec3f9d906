"""The result of `finetune eval`."""

from __future__ import annotations

from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from finetune.config.schema import Frozen
from finetune.display import Displayable, count, table


class Evaluation(Displayable, Frozen):
    examples: int
    loss: float | None
    """Null if it is not finite."""
    perplexity: float | None
    exact_match: float | None
    """The share of last answers that greedy decoding reproduces, white space at the ends aside. Null for plain text."""
    base_loss: float | None
    base_perplexity: float | None
    base_exact_match: float | None
    accuracy: float | None = None
    """For preferences: the share of rows with a margin above 0. The base is then the model before step 1."""
    margin: float | None = None
    base_accuracy: float | None = None
    base_margin: float | None = None
    predictions: Path | None
    notes: tuple[str, ...] = ()

    def __rich__(self) -> RenderableType:
        patterns = {"loss": ".4f", "perplexity": ",.2f", "exact_match": ".1%"}
        patterns = patterns if self.accuracy is None else {"loss": ".4f", "accuracy": ".1%", "margin": ".3f"}
        rows = [
            [name.replace("_", " "), *("–" if value is None else format(value, pattern) for value in values)]
            for name, pattern in patterns.items()
            for values in [(getattr(self, f"base_{name}"), getattr(self, name))]
        ]
        written = [f"Each prediction is in {self.predictions}"] if self.predictions else []
        return Group(
            table((count(self.examples, "example"), "base", "tuned"), rows), *map(Text, [*self.notes, *written])
        )

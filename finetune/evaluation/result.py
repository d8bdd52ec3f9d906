"""The result of `finetune eval`."""

from __future__ import annotations

from pathlib import Path

from pydantic import ConfigDict
from rich.console import Group, RenderableType
from rich.text import Text

from finetune.common.display import Displayable, count, table
from finetune.config.values import Frozen


class Evaluation(Displayable, Frozen):
    """Each of `eval.metrics` is a field too, under its name, and with `base_` before it. So is a run's `reward`."""

    model_config = ConfigDict(extra="allow")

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
    trained_on: int | None = None
    """How many of the examples have a prompt that was trained on. Null if the run cannot tell."""
    predictions: Path | None
    notes: tuple[str, ...] = ()

    @property
    def json(self) -> float | None:  # type: ignore[override]
        """The metric, which a method of pydantic's would hide."""
        return (self.model_extra or {}).get("json")

    def side_by_side(self) -> list[tuple[str, str, str]]:
        """Each score that there is, as text: its name, the base's value and the tuned model's."""
        values = self.model_dump()
        patterns = {"loss": ".4f", "perplexity": ",.2f", "accuracy": ".1%", "margin": ".3f", "exact_match": ".1%"}
        patterns |= {name: ".3f" for name in self.model_extra or () if not name.startswith("base_")}

        def shown(name: str, pattern: str) -> str:
            return "–" if values[name] is None else format(values[name], pattern)

        rows = [
            (name.replace("_", " "), shown(f"base_{name}", pattern), shown(name, pattern))
            for name, pattern in patterns.items()
        ]
        return [row for row in rows if row[1:] != ("–", "–")]

    def __rich__(self) -> RenderableType:
        rows = self.side_by_side()
        written = [f"Each prediction is in {self.predictions}"] if self.predictions else []
        return Group(
            table((count(self.examples, "example"), "base", "tuned"), rows), *map(Text, [*self.notes, *written])
        )

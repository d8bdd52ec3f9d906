"""The result of `finetune export`."""

from __future__ import annotations

from pathlib import Path

from rich.console import RenderableType

from finetune.config.values import Frozen
from finetune.display import Displayable, fields


class Export(Displayable, Frozen):
    format: str
    path: Path
    dtype: str
    layer_difference: float | None = None
    """The worst merged layer's relative error, against its base plus adapter."""
    difference: float | None = None
    """The share of next-token probability that moves, against the unquantized base plus adapter."""
    difference_from_trained: float | None = None
    """The same, against the quantized model that was trained."""
    modelfile: Path | None = None
    url: str | None = None
    notes: tuple[str, ...] = ()

    def __rich__(self) -> RenderableType:
        checks = {
            "worst layer is {:.2%} off its base plus adapter": self.layer_difference,
            "{:.2%} of next-token probability differs from base plus adapter": self.difference,
            "{:.2%} differs from the quantized model that was trained": self.difference_from_trained,
        }
        rows = [("Written", f"{self.path} ({self.format}, {self.dtype})")]
        rows += [("Checked", text.format(value)) for text, value in checks.items() if value is not None]
        rows += [("Ollama", f"ollama create NAME -f {self.modelfile}")] if self.modelfile else []
        return fields([*rows, *([("Hub", self.url)] if self.url else []), *(("Note", note) for note in self.notes)])

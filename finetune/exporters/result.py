"""The result of `finetune export`."""

from __future__ import annotations

from pathlib import Path

from rich.console import RenderableType

from finetune.common.display import Displayable, fields
from finetune.config.values import Frozen


class Export(Displayable, Frozen):
    format: str
    path: Path
    dtype: str
    layer_difference: float | None = None
    """The worst merged layer's relative error, against its base plus adapter."""
    update_kept: float | None = None
    """In the weights, before any type smaller than 16 bits: ⟨written − base, update⟩ / ‖update‖²."""
    difference: float | None = None
    """The share of next-token probability that moves, against the model that it is to be."""
    gain_kept: float | None = None
    """1 − KL(trained ‖ export) / KL(trained ‖ base). It is below 0 if rounding changes more than training did."""
    difference_from_trained: float | None = None
    """For a quantized run. It is `difference`, unless the adapter is merged into the original weights."""
    files: tuple[Path, ...] = ()
    modelfile: Path | None = None
    url: str | None = None
    notes: tuple[str, ...] = ()

    def noting(self, note: str) -> Export:
        return self.replace(notes=(*self.notes, note))

    def checks(self) -> list[str]:
        lines = []
        if self.update_kept is not None:
            lines.append(f"the 16-bit weights keep {self.update_kept:.1%} of the update")
        if self.difference is not None:
            lines.append(f"{self.difference:.2%} of next-token probability moves, on the run's own prompts")
        if self.gain_kept is not None and self.gain_kept > 0:
            lines.append(f"it keeps {self.gain_kept:.1%} of the gain over the base")
        elif self.gain_kept is not None:
            lines.append("training changed these answers less than rounding does")
        if self.difference_from_trained not in (None, self.difference):
            lines.append(f"it is not the model that was trained: from that, {self.difference_from_trained:.2%} moves")
        return lines

    def __rich__(self) -> RenderableType:
        rows = [("Written", f"{self.path} ({self.format}, {self.dtype})")]
        rows += [("Checked", line) for line in self.checks()]
        if self.modelfile:
            rows.append(("Ollama", f"ollama create NAME -f {self.modelfile}"))
        if self.url:
            rows.append(("Hub", self.url))
        return fields([*rows, *(("Note", note) for note in self.notes)])

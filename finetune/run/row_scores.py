"""`row_scores.json`: how the finished model did on each held-out row, from which the verdict was made."""

from __future__ import annotations

from pathlib import Path

from finetune.common.files import digest
from finetune.common.stored import cached_record, write_record
from finetune.config.values import Stored

_FILE = "row_scores.json"


class ScoredRow(Stored):
    key: str
    """Two runs have the same key for a row if it is the same row, measured in the same way."""
    origin: str
    prompt: str
    expected: str
    prediction: str | None = None
    """None where the score needs no answer, as a loss does not."""
    confidence: float | None = None
    images: tuple[str, ...] = ()
    total: float | None
    """Such as the loss of all its tokens. None if that is not finite."""
    weight: float
    """Such as the number of its tokens."""

    @property
    def score(self) -> float | None:
        return None if self.total is None or not self.weight else self.total / self.weight


class RowScores(Stored):
    format: int = 1
    metric: str
    rows: tuple[ScoredRow, ...]

    @property
    def mark(self) -> str:
        """Runs with the same mark can be ranked by their scores."""
        return digest(sorted(row.key for row in self.rows))[:8]


def write(folder: Path, scores: RowScores) -> None:
    write_record(folder / _FILE, scores.model_dump(mode="json"))


def read(folder: Path) -> RowScores | None:
    """None if the run held nothing out, is of an earlier release, or has lost the file."""
    return cached_record(folder / _FILE, RowScores.model_validate)

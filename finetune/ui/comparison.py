"""What the page shows of several runs: their curves together, their settings, and the rows on which two disagree."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from finetune.report.curves import plots_of
from finetune.run import row_scores
from finetune.run.folder import RunFolder
from finetune.run.listing import note_differences, read_run
from finetune.run.row_scores import ScoredRow
from finetune.scoring.verdict import Difference, mean_of
from finetune.ui.access import Roots
from finetune.ui.run_page import drawn_metrics, matches

# As many as the page has colours.
MOST_RUNS = 6


class Duel(NamedTuple):
    """Two runs on the held-out rows that they have in common."""

    metric: str
    rows: int
    scores: tuple[float, float]
    difference: Difference
    disagreements: list[tuple[ScoredRow, ScoredRow]]
    """The widest first."""


def comparison_values(roots: Roots, paths: Sequence[Path], wanted: str) -> dict[str, Any]:
    runs = list(map(read_run, paths))
    note_differences(runs)
    duel = _duel(roots, *paths[:2]) if all(run.status == "finished" for run in runs[:2]) else None
    pairs = [pair for pair in duel.disagreements if any(matches(row, wanted) for row in pair)] if duel else []
    return {
        "runs": runs,
        "keys": list(dict.fromkeys(key for run in runs for key in run.settings)),
        "plots": _overlaid(roots, paths),
        "duel": duel,
        "pairs": pairs,
    }


def _overlaid(roots: Roots, paths: Sequence[Path]) -> list[dict[str, Any]]:
    """A run keeps its colour in every plot, and its second line is dashed."""
    plots: dict[str, dict[str, Any]] = {}
    for colour, path in enumerate(paths):
        for plot in plots_of(drawn_metrics(RunFolder(path))):
            empty = {"title": plot.title, "from_zero": plot.from_zero, "lines": {}, "styles": []}
            merged = plots.setdefault(plot.title, empty)
            for place, (label, points) in enumerate(plot.lines.items()):
                merged["lines"][roots.name_of(path) + (f", {label}" if len(plot.lines) > 1 else "")] = points
                merged["styles"].append({"colour": colour, "is_dashed": place > 0})
    return list(plots.values())


def _duel(roots: Roots, first_run: Path, second_run: Path) -> Duel | None:
    first, second = row_scores.read(first_run), row_scores.read(second_run)
    if not (first and second):
        return None
    others = {row.key: row for row in second.rows if row.score is not None}
    pairs = [(row, others[row.key]) for row in first.rows if row.key in others and row.score is not None]
    if not pairs:
        return None
    firsts = [(row.total or 0, row.weight) for row, _ in pairs]
    seconds = [(row.total or 0, row.weight) for _, row in pairs]

    def gap(pair: tuple[ScoredRow, ScoredRow]) -> float:
        return abs((pair[0].score or 0) - (pair[1].score or 0))

    differing = [pair for pair in pairs if gap(pair) or pair[0].prediction != pair[1].prediction]
    return Duel(
        first.metric,
        len(pairs),
        (mean_of(firsts), mean_of(seconds)),
        Difference.of(firsts, seconds, first.metric, [roots.name_of(first_run), roots.name_of(second_run)]),
        sorted(differing, key=gap, reverse=True),
    )

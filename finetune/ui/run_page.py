"""What the page shows of one run."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from finetune.common.display import count, duration
from finetune.common.errors import Damaged
from finetune.common.files import tail
from finetune.launch.progress import PHASES, RECENT_STEPS, step_status
from finetune.report.curves import plots_of
from finetune.report.page import report_values
from finetune.run import metrics, row_scores
from finetune.run.folder import RunFolder
from finetune.run.listing import Listed, read_run
from finetune.run.migration import open_run
from finetune.run.row_scores import RowScores, ScoredRow
from finetune.scoring.verdict import is_lower_better, is_share
from finetune.ui import commands
from finetune.ui.access import Roots

MOST_ROWS_SHOWN = 100
_STEPS_READ = 4000
_EVENT_BYTES_READ = 1 << 18


class Progress(NamedTuple):
    step: int
    steps: int | None
    text: str


def run_values(roots: Roots, path: Path, wanted: str) -> dict[str, Any]:
    """`wanted` filters the held-out rows."""
    run = read_run(path)
    folder = open_run(path)
    lines = drawn_metrics(folder)
    values: dict[str, Any] = {
        "run": run,
        "plots": [plot._asdict() for plot in plots_of(lines)],
        "progress": _progress(run, folder, lines),
        "is_stopping": run.is_live and folder.stop_file.exists(),
        "stop_file": roots.as_typed(folder.stop_file),
        "resume": None,
        "log": commands.read_log(roots, folder.command_log),
        "summary": None,
        "scores": None,
        "predictions": commands.predictions_of(roots, path),
    }
    if not run.is_live and run.status != "finished" and (path / "config.yaml").exists():
        values["resume"] = commands.as_shell(commands.resume_words(roots, path))
    if run.status in ("finished", "stopped", "failed"):
        with suppress(Damaged):  # the rest of the page still holds
            if summary := folder.summary():
                values |= report_values(folder, summary, lines)
    if run.status == "finished" and (scores := row_scores.read(path)):
        missed = _missed(scores)
        values |= {"scores": scores, "missed": len(missed), "rows": [row for row in missed if matches(row, wanted)]}
    return values


def drawn_metrics(folder: RunFolder) -> list[metrics.Line]:
    return metrics.sample(folder.metrics_file, _STEPS_READ, RECENT_STEPS)


def matches(row: ScoredRow, wanted: str) -> bool:
    text = " ".join((row.prompt, row.expected, row.prediction or "")).casefold()
    return all(word in text for word in wanted.casefold().split())


def _missed(scores: RowScores) -> list[ScoredRow]:
    """The worst first. Where rows are right or wrong, only the wrong ones, from the most confident down."""
    sign = -1 if is_lower_better(scores.metric) else 1
    rows = [row for row in scores.rows if not (is_share(scores.metric) and row.score == 1)]
    return sorted(rows, key=lambda row: (row.score is not None, sign * (row.score or 0), -(row.confidence or 0)))


def _progress(run: Listed, folder: RunFolder, lines: Sequence[metrics.Line]) -> Progress:
    recent = [line for line in lines if "loss" in line][-RECENT_STEPS:]
    step = recent[-1]["step"] if recent else 0
    steps = None
    with suppress(Damaged):
        steps = folder.plan().steps
    if run.status != "running":
        return Progress(step, steps, "Reading the data and making the plan…" if run.is_live else "")
    text = _activity(folder)
    if text is None:
        text = step_status(recent, steps) if recent and steps else "Training…"
    return Progress(step, steps, text)


def _activity(folder: RunFolder) -> str | None:
    """By the run's latest events. None while it trains."""
    waiting = "Fetching the weights and starting the ranks…"
    log = folder.logs / "events.jsonl"
    with suppress(OSError):
        if log.stat().st_mtime < (folder.path / "job.json").stat().st_mtime:  # they are an earlier attempt's
            return waiting
    for line in reversed(tail(log, _EVENT_BYTES_READ).splitlines()):
        with suppress(ValueError, LookupError, TypeError):
            event = json.loads(line)
            if event["event"] == "Started":
                return waiting
            if event["event"] == "Entered":
                return f"{PHASES[event['phase']]}…" if event["phase"] in PHASES else None
            if event["event"] == "Metrics" and "loss" in event["line"]:
                return None
            if event["event"] == "TeacherProgress":
                done = f"{event['done']:,} of {count(event['rows'], 'row')}"
                return f"The teacher's {event['work']}: {done}, {duration(event['seconds_left'])} left"
    return "Working…" if log.exists() else waiting

"""`eval/NAME.json`: the scores of one `finetune eval`, for the report."""

from __future__ import annotations

from pathlib import Path

from finetune.config.values import Frozen
from finetune.stored import cached_record, write_record


class WorstRow(Frozen):
    score: float
    origin: str
    prompt: str
    expected: str
    prediction: str


class Scored(Frozen):
    format: int = 1
    name: str
    job: str | None
    examples: int
    scores: list[tuple[str, str, str]]
    """As they are shown: the name, the base's and the tuned model's."""
    confusions: list[tuple[str, str, int]]
    judged_by: str
    worst: list[WorstRow]


def write_scored(folder: Path, scored: Scored) -> None:
    write_record(folder / "eval" / f"{scored.name}.json", scored.model_dump(mode="json"))


def read_scored(folder: Path, job: str | None) -> list[Scored]:
    """Those that are sound, and this job's. Any other is made again by running `eval` again."""
    found = (cached_record(path, Scored.model_validate) for path in sorted(folder.glob("eval/*.json")))
    return [each for each in found if each and each.job in (job, None)]

"""`rollouts.jsonl`: one line for each sample of each step. It is a log, and no run depends on it."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.files import atomic

FILE = "rollouts.jsonl"
Line = dict[str, Any]


def append(folder: Path, lines: Sequence[Line]) -> None:
    with (folder / FILE).open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def read(folder: Path) -> Iterator[Line]:
    """The sound lines."""
    with suppress(FileNotFoundError), (folder / FILE).open("rb") as file:
        for text in file:
            with suppress(ValueError, LookupError, TypeError):
                line = json.loads(text)
                if (
                    type(line["step"]) is int
                    and type(line["prompt"]) is type(line["completion"]) is str
                    and type(line["reward"]) in (float, int, type(None))
                ):
                    yield line


def rewind(folder: Path, step: int, per_step: list[int]) -> list[str]:
    """Forget the samples after `step`. Returns a note if there are fewer before it than `per_step` adds up to."""
    if not (per_step or (folder / FILE).exists()):
        return []
    kept = 0
    with atomic(folder / FILE) as partial, partial.open("w", encoding="utf-8") as file:
        for line in read(folder):
            if line["step"] <= step:
                kept += bool(file.write(json.dumps(line) + "\n"))
    lost = sum(per_step) - kept
    return [f"{FILE} has lost {lost:,} samples; the training is not affected."] * (lost > 0)


def extremes(folder: Path, steps: set[int]) -> Iterator[tuple[int, Line, Line]]:
    """For each of these steps, the best and the worst sample of its first group in which they differ."""
    wanted = (line for line in read(folder) if line["step"] in steps and line["reward"] is not None)
    for step, lines in itertools.groupby(wanted, lambda line: line["step"]):
        groups = [list(group) for _, group in itertools.groupby(lines, lambda line: line.get("row"))]
        group = next((each for each in groups if len({line["reward"] for line in each}) > 1), groups[0])
        yield step, max(group, key=lambda line: line["reward"]), min(group, key=lambda line: line["reward"])

"""`rollouts.jsonl`: one line for each sample of each step. It is a log, and no run depends on it."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.files import atomic
from finetune.stored import sealed, set_aside, unseal

FILE = "rollouts.jsonl"
Line = dict[str, Any]


def append(folder: Path, lines: Sequence[Line]) -> None:
    with (folder / FILE).open("a", encoding="utf-8") as file:
        file.writelines(map(_as_text, lines))


def read(folder: Path) -> Iterator[Line]:
    """The lines that are as they were written."""
    with suppress(FileNotFoundError), (folder / FILE).open("rb") as file:
        for text in file:
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                if unseal(line := json.loads(text)):
                    yield line


def losses(folder: Path, step: int, metrics: Sequence[Line]) -> list[str]:
    """A note, if there are fewer samples up to `step` than the metrics count."""
    lost = sum(line.get("samples", 0) for line in metrics) - sum(line["step"] <= step for line in read(folder))
    return [f"{FILE} has lost {lost:,} samples; the training is not affected."] * (lost > 0)


def rewind(folder: Path, step: int, metrics: Sequence[Line]) -> list[str]:
    """Forget the samples after `step`. Returns notes on those that are lost before it."""
    notes = losses(folder, step, metrics)
    if (folder / FILE).exists():
        with atomic(folder / FILE) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(_as_text(line) for line in read(folder) if line["step"] <= step)
            if notes:
                notes.append(f"It is set aside as {set_aside(folder / FILE, 'changed').name}.")
    return notes


def extremes(folder: Path, steps: set[int]) -> Iterator[tuple[int, Line, Line]]:
    """For each of these steps, the best and the worst sample of its first group in which they differ."""
    wanted = (line for line in read(folder) if line["step"] in steps and line["reward"] is not None)
    for step, lines in itertools.groupby(wanted, lambda line: line["step"]):
        groups = [list(group) for _, group in itertools.groupby(lines, lambda line: line.get("row"))]
        group = next((each for each in groups if len({line["reward"] for line in each}) > 1), groups[0])
        yield step, max(group, key=lambda line: line["reward"]), min(group, key=lambda line: line["reward"])


def _as_text(line: Line) -> str:
    return json.dumps(sealed(line)) + "\n"

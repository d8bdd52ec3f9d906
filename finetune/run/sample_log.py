"""`rollouts.jsonl`: one line for each sample of each step. It is a log, and no run depends on it."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.common.files import atomic

FILE = "rollouts.jsonl"
_FIELDS_READ = frozenset(("step", "reward", "prompt", "completion"))
Line = dict[str, Any]


def append(folder: Path, lines: Sequence[Line]) -> None:
    with (folder / FILE).open("a", encoding="utf-8") as file:
        file.writelines(map(_as_text, lines))


def read(folder: Path) -> Iterator[Line]:
    """The lines that can be read. A kill may leave half of one."""
    with suppress(FileNotFoundError), (folder / FILE).open("rb") as file:
        for text in file:
            with suppress(ValueError, TypeError):
                line = dict(json.loads(text))
                if line.keys() >= _FIELDS_READ:
                    yield line


def rewind(folder: Path, step: int) -> None:
    """Forget the samples after `step`."""
    if (folder / FILE).exists():
        with atomic(folder / FILE) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(_as_text(line) for line in read(folder) if line["step"] <= step)


def extremes(folder: Path, steps: set[int]) -> Iterator[tuple[int, Line, Line]]:
    """For each of these steps, the best and the worst sample of its first group in which they differ."""
    wanted = (line for line in read(folder) if line["step"] in steps and line["reward"] is not None)
    for step, lines in itertools.groupby(wanted, lambda line: line["step"]):
        groups = [list(group) for _, group in itertools.groupby(lines, lambda line: line.get("row"))]
        group = next((each for each in groups if len({line["reward"] for line in each}) > 1), groups[0])
        yield step, max(group, key=lambda line: line["reward"]), min(group, key=lambda line: line["reward"])


def _as_text(line: Line) -> str:
    return json.dumps(line) + "\n"

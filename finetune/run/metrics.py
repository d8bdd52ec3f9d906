"""`metrics.jsonl`. Each checkpoint holds a copy of it, from which it is restored."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from finetune.run.checkpoints import METRICS, read_progress

Line = dict[str, Any]


def read(path: Path) -> tuple[list[Line], list[int]]:
    """The sound lines, and the numbers of the others. A kill can leave half a line at the end, which is neither."""
    texts = _whole_lines(path)
    lines = {number: _parsed(text) for number, text in enumerate(texts, 1) if text.strip()}
    return [line for line in lines.values() if line], [number for number, line in lines.items() if not line]


def sample(path: Path, most: int, latest: int) -> list[Line]:
    """For drawing a long run at once: every evaluation, the `latest` lines, and about `most` others, evenly spread."""
    texts = _whole_lines(path)
    stride = len(texts) // most + 1
    first_latest = len(texts) - latest
    chosen = (
        text for index, text in enumerate(texts) if index % stride == 0 or index >= first_latest or b"eval_" in text
    )
    return [line for line in map(_parsed, chosen) if line]


def as_of(path: Path, checkpoint: Path | None) -> tuple[list[Line], list[str]]:
    """The lines up to a sound checkpoint, and a note if any are lost."""
    if checkpoint is None:
        return [], []
    progress = read_progress(checkpoint)
    lines = [
        line
        for line in read(checkpoint / METRICS if METRICS in progress.checksums else path)[0]
        if line["step"] <= progress.step
    ]
    lost = progress.step - sum("loss" in line for line in lines)
    return lines, [f"{path.name} has lost the lines of {lost} steps; the training is not affected."] * (lost > 0)


def as_bytes(lines: list[Line]) -> bytes:
    return "".join(json.dumps(line, allow_nan=False) + "\n" for line in lines).encode()


def _whole_lines(path: Path) -> list[bytes]:
    try:
        return path.read_bytes().split(b"\n")[:-1]
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):  # a run that resumes removes it for an instant
        return []


def _parsed(text: bytes) -> Line | None:
    try:
        line: Line = json.loads(text, parse_constant=str)
        are_numbers = all(value is None or type(value) in (int, float) for value in line.values())
        is_whole = "eval_loss" in line or (line["seconds"] > 0 and line["tokens"] >= 0 and "loss" in line)
        return line if are_numbers and is_whole and type(line["step"]) is int else None
    except (ValueError, LookupError, TypeError, AttributeError):
        return None

"""Checkpoint folders: what describes one, which is the newest sound one, and which to delete."""

from __future__ import annotations

import re
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from finetune.errors import UsageError
from finetune.files import remove
from finetune.guards.watchdog import Watchdog
from finetune.plan.precision import is_zero
from finetune.plan.schema import Plan

FORMAT = 1


class Progress(BaseModel):
    """`state.json`. The order of examples and all randomness follow from the step, so neither is stored."""

    format: int = FORMAT
    step: int = 0
    updates: int = 0
    """Steps that were applied, for Adam's bias correction."""
    loss_scale: float = 2.0**16
    steps_since_overflow: int = 0
    watchdog: Watchdog = Watchdog()
    best_step: int | None = None
    best_loss: float | None = None
    evaluations_since_best: int = 0
    layout: str = ""
    checksums: dict[str, int] = {}


def optimizer_layout(optimizer: str, plan: Plan) -> str:
    """What a run must have in common with a checkpoint to read its optimizer state."""
    if optimizer == "adamw":
        return "any strategy"
    if is_zero(plan.strategy):  # bitsandbytes quantizes in blocks that follow the shards
        return f"strategy={plan.strategy} on {plan.world_size} ranks"
    return "strategy=single or ddp"


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            total = zlib.crc32(block, total)
    return total


def listed(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = {int(path.name[5:]): path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)}
    return dict(sorted(found.items()))


def read_progress(checkpoint: Path) -> Progress:
    return Progress.model_validate_json((checkpoint / "state.json").read_bytes())


def newest_sound(folder: Path, layout: str, note: Callable[[str], None]) -> Path | None:
    damaged: list[Path] = []
    for checkpoint in reversed(listed(folder).values()):
        if not _is_sound(checkpoint):
            damaged.append(checkpoint)
            continue
        progress = read_progress(checkpoint)
        if progress.format > FORMAT:
            raise UsageError(f"{checkpoint} was written by a newer finetune.", "Upgrade finetune.")
        if progress.layout != layout:
            what = f"The optimizer state in {checkpoint} can be resumed only with {progress.layout}."
            raise UsageError(what, "Resume as it ran. With train.optimizer=adamw a run resumes under any strategy.")
        for path in damaged:
            aside = path.rename(path.with_name(f"damaged-{path.name}-{int(time.time())}"))
            note(f"{path.name} is damaged, and is set aside as {aside.name}; resuming from {checkpoint.name}.")
        return checkpoint
    if damaged:
        raise UsageError(f"Every checkpoint in {folder} is damaged.", "To start again, move that folder away.")
    return None


def prune(folder: Path, keep: int, best_step: int | None) -> None:
    for step, checkpoint in list(listed(folder).items())[:-keep]:
        if step != best_step:
            remove(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.partial")))  # never half a checkpoint


def _is_sound(checkpoint: Path) -> bool:
    try:
        sums = read_progress(checkpoint).checksums
        return bool(sums) and all(checksum(checkpoint / name) == expected for name, expected in sums.items())
    except (OSError, ValidationError):
        return False

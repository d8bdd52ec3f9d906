"""Checkpoint folders: what describes one, whether it is whole, and which to delete."""

from __future__ import annotations

import re
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from finetune.common.errors import Damaged
from finetune.common.files import remove
from finetune.common.stored import read_record, set_aside
from finetune.config.traits import OPTIMIZERS, OptimizerName
from finetune.guards.watchdog import Watchdog
from finetune.plan.schema import Plan

FORMAT = 1
METRICS = "metrics.jsonl"
RESTORE = "Restore it, or use another checkpoint."
WITHOUT_BEST = "It holds the best weights. Restore it, or set eval.keep_best=false to keep the last ones."


class Progress(BaseModel, extra="forbid"):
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
    owes_evaluation: bool = False
    """Whether this step's evaluation has begun, and has not ended."""
    keeps_best: bool = False
    """Whether the checkpoint of `best_step` was kept."""
    peak_lr: float | None = None
    """Under `train.lr=search`, this is what was chosen."""
    job: str | None = None
    layout: str = ""
    checksums: dict[str, int] = {}


def optimizer_layout(optimizer: OptimizerName, plan: Plan) -> str:
    """What a run must have in common with a checkpoint to read its optimizer state."""
    if not OPTIMIZERS[optimizer].bitsandbytes:
        return "any strategy"
    if plan.sharding.deepspeed:  # bitsandbytes quantizes in blocks that follow the shards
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
    found = {
        int(path.name[5:]): path
        for path in folder.glob("step-*")
        if re.fullmatch(r"step-\d+", path.name) and path.is_dir()
    }
    return dict(sorted(found.items()))


def read_progress(checkpoint: Path) -> Progress:
    return read_record(checkpoint / "state.json", RESTORE, Progress.model_validate, FORMAT)


def verified(checkpoint: Path) -> Progress:
    progress = read_progress(checkpoint)
    if checkpoint.name != f"step-{progress.step}" or progress.updates > progress.step or not progress.checksums:
        raise Damaged(checkpoint / "state.json", f"it describes step {progress.step}", RESTORE)
    for name, expected in progress.checksums.items():
        if not (checkpoint / name).is_file():
            raise Damaged(checkpoint / name, None, RESTORE)
        if checksum(checkpoint / name) != expected:
            raise Damaged(checkpoint / name, "its checksum has changed", RESTORE)
    return progress


def prune(folder: Path, keep: int, spared: Collection[int | None], job: str) -> None:
    """A checkpoint that holds anything but this job's own files is set aside, and not deleted."""
    for step, checkpoint in list(listed(folder).items())[:-keep]:
        if step in spared:
            continue
        ours = set()
        with suppress(Damaged):
            if (progress := read_progress(checkpoint)).job in (job, None):
                ours = {"state.json", *progress.checksums}
        if {path.name for path in checkpoint.iterdir()} <= ours:
            remove(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.partial")))  # never half a checkpoint
        else:
            set_aside(checkpoint, "kept")

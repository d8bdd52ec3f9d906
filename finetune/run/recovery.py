"""Where a job goes on in its folder, and what must be rebuilt there first."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from finetune.common.errors import Damaged, UsageError
from finetune.common.stored import check_files, set_aside
from finetune.messages.job import Job
from finetune.run import checkpoints, metrics
from finetune.run.folder import RunFolder
from finetune.run.model_card import SavedModel

_OWN_FILES = ("plan.json", "held_out.npz", "trained.npz", "metrics.jsonl")
_START_AGAIN = "No checkpoint is left to rebuild it from. Restore it, or set output to a new folder to train again."


def needs_ranks(folder: RunFolder, job: Job) -> bool:
    """Whether anything is left to train or to save. Every node asks this, so it only reads."""
    has_checkpoints = bool(checkpoints.listed(folder.checkpoints))
    try:
        _check_finished(folder, job)
    except Damaged as damage:
        if not has_checkpoints and (folder.is_finished() or any(folder.model.glob("*.safetensors"))):
            raise UsageError(damage.what, _START_AGAIN, damage.evidence) from None
        return True  # going on from the last checkpoint writes everything again
    return False


def _check_finished(folder: RunFolder, job: Job) -> None:
    """Raises Damaged unless the run has finished and is whole. `config.yaml` is the user's to edit."""
    if SavedModel.read(folder.model).job not in (None, job.id):
        raise Damaged(folder.model, "it is another job's model", "")
    if not folder.is_finished():
        raise Damaged(folder.summary_file, "it does not say that the run has finished", "")
    files = folder.record().files
    check_files(folder.path, {name: files[name] for name in _OWN_FILES if name in files}, "")


def newest_sound(folder: RunFolder, job: Job, note: Callable[[str], None]) -> Path | None:
    """Newer ones that are damaged or another job's are set aside."""
    problems: dict[Path, Damaged] = {}
    for checkpoint in reversed(checkpoints.listed(folder.checkpoints).values()):
        try:
            verify(folder, checkpoint, job)
        except Damaged as damage:
            problems[checkpoint] = damage
            continue
        for path, problem in problems.items():
            aside = set_aside(path, "damaged").name
            note(f"{path.name} is set aside as {aside}; resuming from {checkpoint.name}. {problem.what}")
        return checkpoint
    if problems:
        evidence = "\n".join(f"{problem.what} {problem.evidence}".strip() for problem in problems.values())
        what = f"Every checkpoint in {folder.checkpoints} is damaged."
        raise UsageError(what, "Restore one. To start again, move that folder away.", evidence)
    return None


def verify(folder: RunFolder, checkpoint: Path, job: Job) -> checkpoints.Progress:
    progress = checkpoints.verified(checkpoint)
    is_ours = progress.job == job.id
    if progress.job is None and progress.step in folder.unmarked_steps():  # known only by the loss that it began with
        first = [line["loss"] for line in metrics.read(folder.metrics_file)[0] if line["step"] == 1 and "loss" in line]
        is_ours = (
            not (first and first[0] and progress.watchdog.first_losses) or first[0] == progress.watchdog.first_losses[0]
        )
    if not is_ours:
        raise Damaged(checkpoint, "it is another job's checkpoint", checkpoints.RESTORE)
    return progress


def best_available(folder: RunFolder, resume: Path, job: Job, note: Callable[[str], None]) -> tuple[int, float] | None:
    """Under `eval.keep_best`: the step and the loss of the best weights that there are so far."""
    progress, kept = checkpoints.read_progress(resume), checkpoints.listed(folder.checkpoints)
    if progress.best_step is None or progress.best_loss is None:
        return None
    if progress.keeps_best or progress.best_step in kept:
        try:
            verify(folder, folder.checkpoints / f"step-{progress.best_step}", job)
        except Damaged as damage:
            raise UsageError(damage.what, checkpoints.WITHOUT_BEST, damage.evidence) from None
        return progress.best_step, progress.best_loss
    lines = metrics.as_of(folder.metrics_file, resume)[0]
    for loss, step in sorted((line["eval_loss"], line["step"]) for line in lines if line.get("eval_loss") is not None):
        with suppress(Damaged):
            verify(folder, folder.checkpoints / f"step-{step}", job)
            note(f"Step {progress.best_step} was the best so far, but was not kept; the best kept one is step {step}.")
            return step, loss
    note(f"Step {progress.best_step} was the best so far, but was not kept; the best is chosen from here on.")
    return None

"""Several jobs in turn, each in its own process and folder, ranked by held-out loss."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from finetune.common.display import Displayable, table
from finetune.common.errors import FinetuneError, Stopped
from finetune.common.files import digest, expanded, redact
from finetune.config.keys import flatten
from finetune.config.schema import Config
from finetune.config.values import Frozen
from finetune.launch.progress import Reporter
from finetune.launch.training import train
from finetune.prepare.pipeline import was_begun_by_0_1

_HELD_OUT = 0.1


class SweepJob(Frozen):
    values: dict[str, Any]
    path: Path
    status: str
    eval_loss: float | None = None
    error: str | None = None
    exit_code: int = 0


class Sweep(Displayable, Frozen):
    jobs: tuple[SweepJob, ...]
    """Best first."""

    @property
    def exit_code(self) -> int:
        """That of a failed job; but 2 promises that nothing was trained, so it is 1 if another job finished."""
        codes = {job.exit_code for job in self.jobs}
        return 1 if codes == {0, 2} else max(codes)

    def __rich__(self) -> RenderableType:
        rows = [
            (
                place,
                *job.values.values(),
                "–" if job.eval_loss is None else f"{job.eval_loss:.4f}",
                job.status,
                job.path,
            )
            for place, job in enumerate(self.jobs, 1)
        ]
        return table(("", *self.jobs[0].values, "held-out loss", "status", "folder"), rows)


def run_sweep(jobs: Sequence[tuple[dict[str, Any], Config]], quiet: bool) -> Sweep:
    reporter, results = Reporter(quiet), []
    for number, (values, config) in enumerate(jobs, 1):
        label = " ".join(f"{key}={value}" for key, value in values.items())
        reporter.say(f"\nJob {number} of {len(jobs)}: {label}", "bold")
        changes: dict[str, Any] = {}
        if not config.data.eval_path and config.data.eval_fraction in (0, "auto"):
            changes["data.eval_fraction"] = _HELD_OUT
            reporter.say(f"Jobs are ranked by held-out loss, so data.eval_fraction={_HELD_OUT} is set.")
        path = _folder(config, values)
        try:
            if not config.output:
                path = _folder_of_0_1(config.updated(changes), path.name) or path
            run = train(config.updated(changes | {"output": str(path)}), quiet)
            results.append(
                SweepJob(values=values, path=path, status=run.status, eval_loss=run.summary.get("eval_loss"))
            )
        except Stopped:
            raise
        except FinetuneError as error:
            reporter.say(f"Error: {redact(str(error))}", "red")
            results.append(
                SweepJob(values=values, path=path, status="failed", error=str(error), exit_code=error.exit_code)
            )
    return Sweep(jobs=tuple(sorted(results, key=lambda job: (job.eval_loss is None, job.eval_loss or 0))))


def _folder(config: Config, values: dict[str, Any]) -> Path:
    """Named by the job's values and not its number, so that a wider sweep finds the jobs already done."""
    given = flatten(config.model_dump(exclude_defaults=True), "")
    fixed = {key: value for key, value in given.items() if key not in (*values, "train.kernels")}
    name = "+".join(f"{key}={value}" for key, value in values.items())
    safe = re.sub(r"[^\w.=+-]+", "_", name)[:100]
    root = expanded(config.output or f"runs/sweep-{digest(fixed)[:8]}")
    return root / (name if name and safe == name else f"{safe}-{digest(values)[:8]}")


def _folder_of_0_1(config: Config, name: str) -> Path | None:
    """A sweep's folder is named after the keys that are not at their defaults, and that release had other defaults."""
    candidates = (root / name for root in sorted(Path("runs").glob("sweep-*")))
    return next((path for path in candidates if was_begun_by_0_1(config.updated({"output": str(path)}))), None)

"""`finetune submit`: the cheap guards on the login node, then a batch script sized from the plan."""

from __future__ import annotations

import math
import os
import re
import shutil
import subprocess
from pathlib import Path

from rich.console import RenderableType

from finetune.config.schema import Config, Slurm
from finetune.config.values import Frozen
from finetune.display import Displayable, fields
from finetune.errors import ConfigError, UsageError
from finetune.files import write_text
from finetune.findings import enforce
from finetune.guards.preflight import check_disk, check_versions
from finetune.hub import fetch_weights
from finetune.launch.progress import Reporter
from finetune.launch.sbatch import batch_script, own_directives
from finetune.plan.schema import Plan
from finetune.prepare.pipeline import prepare
from finetune.prepare.topology import Topology
from finetune.run import recovery
from finetune.run.folder import RunFolder
from finetune.scoring.rewards import fetch_models

_LEAST_SIGNAL_SECONDS, _MOST_SIGNAL_SECONDS = 300, 65535  # the second is SLURM's limit
# Assumed: one rank gathers, writes and checksums it, on a shared file system.
_CHECKPOINT_GIB_PER_SECOND = 0.2
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


class Submission(Displayable, Frozen):
    job_id: str | None
    """None in a dry run."""
    script: str
    output: Path

    def __rich__(self) -> RenderableType:
        log = self.output / "logs" / f"slurm-{self.job_id}.log"
        return fields(
            [("Submitted", f"job {self.job_id}"), ("Log", str(log))] if self.job_id else [("Script", self.script)]
        )


def submit(config: Config, dry_run: bool) -> Submission:
    _refuse_bad_settings(config)
    if not dry_run and not shutil.which("sbatch"):
        raise UsageError("sbatch is not on PATH.", "Run this on a SLURM login node; --dry-run prints the script.")
    prepared = prepare(config, Topology(nodes=config.launch.nodes), on_this_machine=False)
    job = prepared.job()
    if config.hardware == "auto" and job.plan.hardware.kind == "cpu" and not config.miniature:
        what = "This machine has no GPU to size the job from."
        raise ConfigError(what, "Name one node's cards, as in hardware=8xa100_80gb, or set hardware=cpu.")
    folder = RunFolder(job.output)
    folder.refuse_if_foreign(job.identity)
    if not recovery.needs_ranks(folder, job.replace(id=folder.id_for(job))):
        raise UsageError(f"This job has already finished in {job.output}.", "To repeat it, set output.")
    versions = [] if config.slurm.container else list(check_versions(job.plan))
    enforce([*versions, *check_disk(job.plan, job.files, job.output)], config.guards.skip, UsageError)
    signal_seconds, needed = _signal_seconds(config, job.plan), _seconds_to_stop(job.plan)
    _refuse_short_limit(config.slurm, signal_seconds)
    if signal_seconds < needed - 60:
        what = f"slurm.signal_seconds={signal_seconds} may end the job before its checkpoint is written"
        size = f"a step and {job.plan.memory.checkpoint_gib:.0f} GiB take about {needed} s"
        Reporter(stderr=True).say(f"Warning: {what}; {size}. Set slurm.signal_seconds=auto.", "yellow")
    script, path = batch_script(job, config, signal_seconds), job.output / "launch" / "job.sbatch"
    if dry_run:
        return Submission(job_id=None, script=script, output=job.output)
    Reporter().introduce(prepared, job.output)
    fetch_weights(job.files)
    fetch_models(job.reward_models)
    with folder.locked():
        folder.logs.mkdir(exist_ok=True)
        write_text(path, script)
    # SBATCH_EXPORT in the environment would overrule the script's own directive.
    done = subprocess.run(["sbatch", "--parsable", "--export=ALL", path], capture_output=True, text=True, check=False)
    if done.returncode:
        raise UsageError(
            "SLURM refused the job.", f"Check the slurm.* keys and hardware; see {path}.", done.stderr.strip()
        )
    return Submission(job_id=done.stdout.strip().partition(";")[0], script=script, output=job.output)


def _refuse_bad_settings(config: Config) -> None:
    """sbatch reads its directives itself, with no quoting that could make any text safe."""
    own_directives(slurm := config.slurm)
    for key in ("partition", "account", "gpu_type"):
        if not re.fullmatch(r"[\w.,@:+-]*", getattr(slurm, key) or ""):
            raise ConfigError(
                f"slurm.{key} has characters that SLURM does not allow.", "Use its name as sinfo prints it."
            )
    if re.search(r'["\\\n\r]', os.path.abspath(config.output or ".")):  # noqa: PTH100
        raise ConfigError("SLURM cannot log to a path with a quote, backslash or line break.", "Choose another output.")
    _refuse_short_limit(slurm, _LEAST_SIGNAL_SECONDS if slurm.signal_seconds == "auto" else slurm.signal_seconds)


def _refuse_short_limit(slurm: Slurm, signal_seconds: int) -> None:
    if not (time := _TIME.fullmatch(slurm.time)):
        raise ConfigError(f"slurm.time={slurm.time} is not a SLURM time.", "Write it as 04:00:00 or 2-00:00:00.")
    days, *parts = time.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
    limit = 86400 * int(days or 0) + sum(unit * int(part or 0) for unit, part in zip(units, parts, strict=True))
    if 0 < limit <= signal_seconds:
        what = f"slurm.time={slurm.time} ends within slurm.signal_seconds of the start."
        evidence = f"the job is told to save {signal_seconds} s before its limit"
        raise ConfigError(what, "Raise slurm.time, or lower slurm.signal_seconds.", evidence)


def _signal_seconds(config: Config, plan: Plan) -> int:
    if config.slurm.signal_seconds != "auto":
        return config.slurm.signal_seconds
    return min(max(_seconds_to_stop(plan), _LEAST_SIGNAL_SECONDS), _MOST_SIGNAL_SECONDS)


def _seconds_to_stop(plan: Plan) -> int:
    """To finish a step, at half the modelled speed, and write a checkpoint; in whole minutes."""
    step = 2 * plan.speed.step_seconds if plan.speed else 0
    return 60 * math.ceil((step + plan.memory.checkpoint_gib / _CHECKPOINT_GIB_PER_SECOND) / 60)

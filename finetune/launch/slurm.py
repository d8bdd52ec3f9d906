"""`finetune submit`: the cheap guards on the login node, then a batch script sized from the plan."""

from __future__ import annotations

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import yaml
from rich.console import RenderableType

from finetune.common.display import Displayable, fields
from finetune.common.errors import ConfigError, UsageError
from finetune.common.files import cache_folder, expanded, write_text
from finetune.common.findings import enforce
from finetune.common.hub import fetch_weights
from finetune.config.schema import Config, Slurm
from finetune.config.values import Frozen, parse_scorer
from finetune.data.sources import SAMPLE
from finetune.data.tokens.vision import image_paths
from finetune.guards.preflight import check_disk, check_versions
from finetune.launch.progress import Reporter
from finetune.messages.job import Job
from finetune.plan.hardware import cores
from finetune.plan.schema import Plan
from finetune.prepare.pipeline import prepare
from finetune.prepare.topology import Topology
from finetune.run import recovery
from finetune.run.folder import RunFolder
from finetune.scoring.functions import file_of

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
    enforce(
        [*versions, *check_disk(job.plan, job.files, job.output, job.teacher.files if job.teacher else None)],
        config.guards.skip,
        UsageError,
    )
    signal_seconds, needed = _signal_seconds(config, job.plan), _seconds_to_stop(job.plan)
    _refuse_short_limit(config.slurm, signal_seconds)
    if signal_seconds < needed - 60:
        what = f"slurm.signal_seconds={signal_seconds} may end the job before its checkpoint is written"
        size = f"a step and {job.plan.memory.checkpoint_gib:.0f} GiB take about {needed} s"
        Reporter(stderr=True).say(f"Warning: {what}; {size}. Set slurm.signal_seconds=auto.", "yellow")
    script, path = batch_script(job, config, signal_seconds), folder.batch_script
    if dry_run:
        return Submission(job_id=None, script=script, output=job.output)
    Reporter().introduce(prepared, job.output)
    for files in (job.files, *job.other_models):
        fetch_weights(files)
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


# The batch script of a job: its directives, its container, and what it does when time runs out.

_CORES_PER_GPU = 4
_RAM_MARGIN = 1.25
_LINGER_SECONDS = 15
_REQUEUE_SECONDS = 30
"""How long before the limit a job that is still saving is requeued all the same."""
# The script depends on these, or a key sets them.
_RESERVED = {
    **dict.fromkeys(("signal", "export", "export-file", "output", "error", "open-mode", "no-requeue", "array"), None),
    **dict.fromkeys(("ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus-per-task", "wrap"), None),
    "nodes": "launch.nodes",
    "time": "slurm.time",
}
# A directive of the user's takes the place of ours for the same thing.
_REPLACES = {"gpus": "gres", "gpus-per-node": "gres", "mem-per-cpu": "mem", "mem-per-gpu": "mem"}
_MEMORY_VARIABLES = {
    "mem": "SLURM_MEM_PER_NODE",
    "mem-per-cpu": "SLURM_MEM_PER_CPU",
    "mem-per-gpu": "SLURM_MEM_PER_GPU",
}

_SCRIPT = """\
#!/bin/bash
{directives}

unset {stale}  # left by a job from within which this one was submitted; srun would refuse them
export HF_HUB_OFFLINE=1  # all was fetched at submission, for compute nodes that have no network
{exports}
cd {directory} || exit 2

folder={folder}
launch=$folder/launch
mkdir -p "$launch" {made}
printf %s {recipe} >"$launch/recipe.yaml"
export FINETUNE_REFUSAL=$launch/refusal-$SLURM_JOB_ID
rm -f "$FINETUNE_REFUSAL"

# One node's failure ends the others. A node that is done, or has stopped on our signal, must not: the first node may
# still be saving. And a node that fails gives the first one time to record why.
node='trap : USR1 TERM
"$@"
code=$?
case $code in 2 | 3) echo "$code" >"$FINETUNE_REFUSAL" ;; esac
[ "$SLURM_NODEID" = 0 ] && exit "$code"
case $code in 0 | 138 | 143) exit 0 ;; esac
sleep {linger}
exit "$code"'

newest() {{
    ls "$folder/checkpoints" 2>/dev/null | grep '^step-' | sort -V | tail -n 1
    stat -c %s "$folder/reference.npz" 2>/dev/null
    ls "$folder/teacher/answers" "$folder/teacher/targets" 2>/dev/null | wc -l
}}
before=$(newest)

# The warning comes to this shell, since a step that has not started yet would miss it.
warned=0 late=0
trap '[ "$warned" = 1 ] || {{ sleep {grace} && kill -USR2 $$; }} & warned=1; kill -USR1 "$step"' USR1
trap 'late=1' USR2
srun --export=ALL --kill-on-bad-exit=1 --wait=0{cpus} \\
    bash -c "$node" node {program} "recipe=$launch/recipe.yaml" &
step=$!
while [ "$late" = 0 ] && kill -0 "$step" 2>/dev/null; do wait "$step"; done
code=138
[ "$late" = 1 ] || {{ wait "$step"; code=$?; }}
[ ! -s "$FINETUNE_REFUSAL" ] || code=$(head -c 1 "$FINETUNE_REFUSAL")

# 0 is done; 2 and 3 are refusals and guards, which would only happen again.
if [ "$warned" = 1 ] && [ "$code" -gt 128 ]; then
    idle=$launch/idle-$SLURM_JOB_ID
    if [ "$(newest)" != "$before" ]; then
        rm -f "$idle"
    elif [ -e "$idle" ]; then
        echo "Error: two attempts in a row ended with no new checkpoint, so the job is not requeued." >&2
        echo "  fix: Raise slurm.time or slurm.signal_seconds, and submit it again." >&2
        exit 3
    else
        touch "$idle"
    fi
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
"""


def batch_script(job: Job, config: Config, signal_seconds: int) -> str:
    from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

    variables = {"HF_HOME": Path(HF_HOME), "HF_HUB_CACHE": Path(HF_HUB_CACHE), "FINETUNE_CACHE": cache_folder("")}
    variables = {name: path.absolute() for name, path in variables.items()}
    program, made = [sys.executable, "-P", "-m", "finetune"], []
    if config.slurm.container:
        made = [*variables.values(), cache_folder("container")]  # Apptainer refuses to bind what does not exist
        program = _in_container(job, config, variables)
    directives = _directives(job, config, signal_seconds)
    unused = {"slurm", "lora"} if config.method == "full" else {"slurm"}
    recipe = config.replace(output=str(job.output)).model_dump(mode="json", exclude_defaults=True, exclude=unused)
    return _SCRIPT.format(
        directives="\n".join(
            f"#SBATCH --{name}{'' if value is None else f'={value}'}" for name, value in directives.items()
        ),
        stale=" ".join(variable for name, variable in _MEMORY_VARIABLES.items() if name not in directives),
        exports="\n".join(f"export {name}={shlex.quote(str(path))}" for name, path in variables.items()),
        directory=shlex.quote(str(Path.cwd())),
        folder=shlex.quote(str(job.output)),
        made=shlex.join(map(str, made)),
        recipe=shlex.quote(yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)),
        linger=_LINGER_SECONDS,
        grace=max(signal_seconds - _REQUEUE_SECONDS, signal_seconds // 2),
        cpus=' --cpus-per-task="$SLURM_CPUS_PER_TASK"' * ("cpus-per-task" in directives),
        program=shlex.join(program),
    )


def own_directives(slurm: Slurm) -> dict[str, str | None]:
    """sbatch reads its directives itself, with no quoting that could make any text safe."""
    directives: dict[str, str | None] = {}
    for option in slurm.options:
        if not (found := re.fullmatch(r"(?:--)?([a-z][a-z-]{2,})(?:=([\w.,@:+*/%&|()\[\]=-]+))?", option)):
            fix = 'Write long options with no spaces or quotes inside, as in slurm.options="--qos=high --exclusive".'
            raise ConfigError(f"slurm.options holds {option}, which is no directive.", fix)
        if found[1] in _RESERVED:
            fix = f"Set {_RESERVED[found[1]]}." if _RESERVED[found[1]] else "Remove it; the script needs its own."
            raise ConfigError(f"slurm.options cannot set --{found[1]}.", fix)
        directives[found[1]] = found[2]
    return directives


def _directives(job: Job, config: Config, signal_seconds: int) -> dict[str, object]:
    plan, slurm, own = job.plan, config.slurm, own_directives(config.slurm)
    ranks, on_gpu = plan.world_size // plan.nodes, plan.hardware.kind == "cuda"
    ours = {
        "job-name": re.sub(r"[^\w.-]+", "-", job.output.name),
        "nodes": plan.nodes,
        "ntasks-per-node": 1,
        # Unlike --gpus-per-node, this does not need the cons_tres plugin.
        "gres": on_gpu and ":".join(filter(None, ("gpu", slurm.gpu_type, str(ranks)))),
        "cpus-per-task": "cpus-per-gpu" not in own
        and (_CORES_PER_GPU * ranks if on_gpu else max(min(cores(), 8), ranks)),
        "mem": f"{math.ceil(plan.memory.host_gib * _RAM_MARGIN + 2)}G",
        "time": slurm.time,
        "partition": slurm.partition,
        "account": slurm.account,
        "signal": f"B:USR1@{signal_seconds}",
        "output": '"' + str(job.output / "logs").replace("%", "%%") + '/slurm-%j.log"',
        "open-mode": "append",
        "export": "ALL",
    }
    if ours["gres"] and own.get("gres") and "gpu" not in str(own["gres"]):  # such as scratch space
        own["gres"] = f"{ours['gres']},{own['gres']}"
    replaced = {_REPLACES.get(name) for name in own}
    return {name: value for name, value in ours.items() if value and name not in replaced} | own | {"requeue": None}


def _in_container(job: Job, config: Config, variables: dict[str, Path]) -> list[str]:
    """Everything that the job reads is bound at its own path, and so is whatever a link there points to."""
    parts = filter(None, (*job.corpus.train, job.corpus.held_out))
    files = [Path(file) for part in parts for file in part.files if Path(file) != SAMPLE]
    files += [path for name in [config.model.chat_template] if name and (path := expanded(name)).is_file()]
    models = [folder for folder in (job.files.folder, job.files.adapter and job.files.adapter.parent) if folder]
    files += [file for file in job.files.folder.iterdir() if file.is_symlink()]
    scorers = map(parse_scorer, (*config.reward.functions, *config.rollout.tools))
    files += [file_of(scorer) for scorer in scorers if scorer.kind == "file"]
    files += [file for model in job.other_models for file in model.folder.iterdir()]
    models += [model.adapter.parent for model in job.other_models if model.adapter]
    folders = [Path.cwd(), job.output, *variables.values(), *models]
    folders += [form(file).parent for file in files for form in (Path.absolute, Path.resolve)]
    if job.prompting.vision:
        examples = (example for side in job.corpus.split() for example in side)
        places = {Path(path).resolve().parent for each in examples for path in image_paths(each.media)}
        folders += sorted(place for place in places if not any(map(place.is_relative_to, folders)))
    outermost = [
        folder
        for folder in dict.fromkeys(folders)
        if not any(parent in folders for parent in folder.parents) or folder.resolve() != folder
    ]
    for folder in outermost:
        if re.search("[,:]", str(folder)):
            raise ConfigError(f"Apptainer cannot bind {folder}, which has a comma or a colon.", "Rename it.")
    binds = [f"--bind={cache_folder('container')}:/cache", *(f"--bind={folder}" for folder in outermost)]
    overriding = [f"--env={name}={path}" for name, path in variables.items()]  # the image has its own
    on_gpu = job.plan.hardware.kind == "cuda"
    return ["apptainer", "run", *["--nv"] * on_gpu, *binds, *overriding, config.slurm.container or ""]

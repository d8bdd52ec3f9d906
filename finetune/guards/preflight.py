"""What can be known to fail before any weight is downloaded or loaded."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from finetune.common.errors import missing_extra
from finetune.common.findings import Finding
from finetune.common.hub import ModelFiles, missing_weights
from finetune.config.schema import Config
from finetune.plan.defaults import HIGHEST_RATE, usual_rate
from finetune.plan.hardware import GIB
from finetune.plan.schema import Plan

LIBRARIES = ("torch", "transformers", "peft", "accelerate", "bitsandbytes", "deepspeed")
_SHARED_MEMORY_PER_GPU = GIB // 4


def check_settings(config: Config, plan: Plan) -> Iterator[Finding]:
    """These need nothing of the machine that will train, so a login node can run them."""
    rate = plan.learning_rate
    usual, _ = usual_rate(config, plan.facts.parameters, plan.steps)
    fix = f"Set train.lr={usual:.0e}, the usual rate for this model, method and objective."
    fix = fix.replace("e-0", "e-")
    if rate > HIGHEST_RATE:
        yield Finding("learning_rate", f"train.lr={rate:g} would destroy the model.", "it is above 1e-2", fix)
    elif rate > 1e-3 and config.method == "full":
        yield Finding("learning_rate", f"train.lr={rate:g} may erase pretraining.", "it is above 1e-3", fix, False)
    if (decay := rate * config.train.weight_decay) > 0.01:
        what = f"train.weight_decay={config.train.weight_decay:g} would wipe out what is trained."
        evidence = f"at the peak rate it takes {min(decay, 1):.0%} off each weight in every step"
        yield Finding("learning_rate", what, evidence, "Set train.weight_decay=0.1 or less.", fatal=False)
    context, length = plan.facts.context, plan.workload.max_length
    if context and length > context:
        what = f"data.max_length={length} is beyond the model's context."
        yield Finding("context_length", what, f"it has {context} positions", f"Set data.max_length={context} or less.")
    elif context and plan.workload.longest > context and config.reads == "prompts":
        prompt = plan.workload.longest - config.rollout.max_tokens
        what = f"A prompt of {prompt} tokens leaves no room for rollout.max_tokens={config.rollout.max_tokens}."
        yield Finding(
            "context_length", what, f"it has {context} positions", "Lower rollout.max_tokens or data.max_length."
        )
    if not plan.fits:
        needs = f"it needs {plan.memory.required_gib:.1f} GiB per device"
        if plan.teacher and plan.workload.teacher_bytes:
            needs += f", of which the teacher takes {plan.teacher.memory_gib:.1f}"
        elif plan.teacher and plan.teacher.required_gib > plan.memory.usable_gib:
            needs = f"the teacher needs {plan.teacher.required_gib:.1f} GiB per device"
        yield Finding(
            "fits",
            f"This job does not fit {plan.hardware}.",
            f"{needs}, and {plan.memory.usable_gib:.1f} GiB is usable",
            "\n".join(["Any one of these fits:", *plan.alternatives]) if plan.alternatives else "Use a smaller model.",
        )


def check_machine(plan: Plan, shared_memory: Path = Path("/dev/shm")) -> Iterator[Finding]:
    yield from check_versions(plan)
    limit = plan.hardware.host_gib
    if limit and plan.memory.host_gib > limit:
        yield Finding(
            "host_memory",
            "This job needs more RAM than it may use, so the kernel would kill it.",
            f"it needs {plan.memory.host_gib:.1f} GiB, and the machine or its container allows {limit:.1f} GiB",
            "Raise the limit, or use fewer ranks, no offload or method=qlora.",
        )
    ranks = plan.world_size // plan.nodes
    if plan.hardware.kind == "cuda" and ranks > 1 and shared_memory.exists():
        free = shutil.disk_usage(shared_memory).free
        if free < ranks * _SHARED_MEMORY_PER_GPU:
            what = f"/dev/shm is too small for {ranks} GPUs to talk through."
            fix = "Start Docker with --shm-size=8g; on Kubernetes, mount an emptyDir with medium: Memory there."
            yield Finding("shared_memory", what, f"it has {free / 2**20:.0f} MiB free", fix)


def check_disk(
    plan: Plan, files: ModelFiles, output: Path | None, teacher: ModelFiles | None = None
) -> Iterator[Finding]:
    needs = [(files.folder, plan.memory.download_gib)] if missing_weights(files.folder) else []
    if teacher and plan.teacher and missing_weights(teacher.folder):
        needs.append((teacher.folder, plan.teacher.download_gib))
    if output:
        kept = [*output.glob("checkpoints/*/*"), *output.glob("teacher/*/*")]
        written = sum(file.stat().st_size for file in kept) / GIB
        needs.append(
            (next(path for path in (output, *output.parents) if path.exists()), plan.memory.disk_gib - written)
        )
    for path, _ in needs:
        needed = sum(size for other, size in needs if other.stat().st_dev == path.stat().st_dev)
        if needed > (free := shutil.disk_usage(path).free / GIB):
            yield Finding(
                "disk",
                f"The disk that holds {path} is too small for this run.",
                f"{needed:.1f} GiB is needed, and {free:.1f} GiB is free",
                "Free some space, move output or HF_HOME to another disk, or set train.keep_checkpoints=1.",
            )


def check_versions(plan: Plan | None = None) -> Iterator[Finding]:
    installed = versions()
    if plan and plan.sharding.deepspeed and "deepspeed" not in installed:
        raise missing_extra(f"strategy={plan.strategy} (DeepSpeed)", "deepspeed")
    for requirement in map(Requirement, metadata.requires("finetune-launcher") or []):
        used = requirement.name != "deepspeed" or plan is None or plan.sharding.deepspeed
        found = installed.get(requirement.name)
        if used and found and not requirement.specifier.contains(found, prereleases=True):
            what, wanted = f"{requirement.name} {found} is not supported.", f"{requirement.name}{requirement.specifier}"
            yield Finding("versions", what, f"finetune needs {wanted}", f"Run: pip install '{wanted}'")


@cache
def versions() -> dict[str, str]:
    found = {}
    for name in ("finetune-launcher", *LIBRARIES):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found

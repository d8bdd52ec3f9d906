"""Time a job's own steps beside its variants and a baseline, in turns, each in a fresh process."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field
from rich.console import Group, RenderableType
from rich.text import Text

from finetune.common.display import Displayable, count, table
from finetune.common.errors import ConfigError, FinetuneError, missing_extra
from finetune.common.hub import fetch_weights
from finetune.config.schema import Config
from finetune.config.values import Frozen
from finetune.launch.progress import Reporter
from finetune.launch.session import Session
from finetune.launch.settings import environment
from finetune.launch.training import launch_aside
from finetune.messages.events import Decoded, Timed
from finetune.messages.job import WARM_UP, Job
from finetune.plan.schema import PLAIN_KERNELS, Plan
from finetune.prepare.model_source import random_weights_of, shape_of
from finetune.prepare.pipeline import Prepared, prepare, topology_of
from finetune.prepare.topology import Topology
from finetune.scoring.tools import Toolbox

# The result of `finetune bench`.


class Trial(NamedTuple):
    """The timed steps of one run."""

    seconds: list[float]
    tokens: int
    peak_memory_gib: float
    decoding: Mapping[int, float] = {}

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / sum(self.seconds)


class Measurement(Frozen):
    tokens_per_second: float
    """The examples' own tokens; the median over runs."""
    mfu: float
    peak_memory_gib: float
    predicted_memory_gib: float | None = None
    predicted_tokens_per_second: float | None = None
    """The plan's modelled figure."""
    step_seconds: float
    step_seconds_spread: float
    """The standard deviation over steps, whose examples differ in length."""
    runs: tuple[float, ...]
    """Tokens a second in each run."""
    world_size: int = 1
    scaling_efficiency: float | None = None
    """Speed per device, relative to the same settings on the fewest ranks compared."""
    decoding_tokens_per_second: dict[int, float] = Field(default_factory=dict)
    """By the number of streams, and over all of them; the median over runs."""
    settings: dict[str, Any]

    @classmethod
    def of(cls, trials: list[Trial], token_flops: float, peak_flops: float, **more: Any) -> Measurement:
        middle = sorted(trials, key=lambda trial: trial.tokens_per_second)[(len(trials) - 1) // 2]
        return cls(
            tokens_per_second=middle.tokens_per_second,
            mfu=token_flops * middle.tokens_per_second / peak_flops,
            peak_memory_gib=max(trial.peak_memory_gib for trial in trials),
            step_seconds=statistics.mean(middle.seconds),
            step_seconds_spread=statistics.pstdev(middle.seconds),
            runs=tuple(trial.tokens_per_second for trial in trials),
            decoding_tokens_per_second={
                streams: statistics.median(trial.decoding[streams] for trial in trials if trial.decoding)
                for streams in middle.decoding
            },
            **more,
        )


class Benchmark(Displayable, Measurement):
    """The figures at the top are those of the first, or only, variant."""

    hardware: str
    steps: int
    peak_tflops: float
    peak_source: str
    variants: dict[str, Measurement]
    baselines: dict[str, Measurement]
    notes: tuple[str, ...] = ()

    def __rich__(self) -> RenderableType:
        rows = [
            (
                name,
                f"{each.tokens_per_second:,.0f}",
                f"{each.step_seconds:.3f} ± {each.step_seconds_spread:.3f}",
                f"{each.mfu:.1%}",
                f"{each.peak_memory_gib:.2f}",
                f"{self.tokens_per_second / each.tokens_per_second:.2f}×",
                "" if each.scaling_efficiency is None else f"{each.scaling_efficiency:.0%}",
            )
            for name, each in (self.variants | self.baselines).items()
        ]
        scaling = "scaling" if any(row[-1] for row in rows) else ""
        header = ("", "tokens/s", "step, s", "MFU", "peak GiB", "first ÷ this", scaling)
        peak = f"{self.peak_tflops:.3g} TFLOP/s, {self.peak_source}"
        method = f"{self.hardware}; {self.steps} timed steps; MFU is against {peak}."
        chosen = [f"{name}: {each.settings}" for name, each in self.baselines.items() if each.settings]
        decoding = [
            f"{name} decodes {speed:,.0f} tokens/s with {count(streams, 'stream')}."
            for name, each in self.variants.items()
            for streams, speed in each.decoding_tokens_per_second.items()
        ]
        return Group(table(header, rows), *map(Text, [method, *decoding, *chosen, *self.notes]))


# trl's trainer as a baseline: at its defaults, and at the best setting that a short search finds.


def settings_to_time(job: Job, reporter: Reporter) -> dict[str, dict[str, Any]]:
    for files in (job.files, *job.other_models):
        fetch_weights(files)
    reporter.say("Searching for trl's best setting…", "dim")
    tried = _worker(job, {"search": True})
    for settings, speed in tried:
        reporter.say(f"  {speed:,.0f} tokens/s: {settings}" if speed else f"  out of memory: {settings}", "dim")
    return {"trl_default": {}, "trl": max(tried, key=lambda pair: pair[1])[0]}


def time_trl(job: Job, settings: dict[str, Any], warm_up: int) -> Trial | None:
    """None if it runs out of memory."""
    found = _worker(job, {"settings": settings, "warm_up": warm_up})
    return found and Trial(*found)


def _worker(job: Job, request: dict[str, Any]) -> Any:
    """In the very environment that our own ranks get."""
    with tempfile.TemporaryDirectory(prefix="finetune-trl-") as name:
        folder = Path(name)
        (folder / "job.json").write_text(job.replace(output=folder).model_dump_json(), encoding="utf-8")
        command = [sys.executable, "-P", "-m", "finetune.bench.trl_trainer", name, json.dumps(request)]
        done = subprocess.run(command, env=environment(job, Topology()), capture_output=True, text=True, check=False)
        if done.returncode:
            raise FinetuneError("The trl baseline failed.", "Run without --baseline.", done.stderr.strip()[-1500:])
        return json.loads((folder / "result.json").read_text())


# The benchmark itself.

_TRL_OBJECTIVES = ("sft", "dpo", "simpo", "orpo", "kto", "grpo", "distill")


def benchmark(
    variants: Sequence[tuple[dict[str, Any], Config]],
    baseline: str | None,
    steps: int,
    repeats: int,
    random_weights: bool,
    quiet: bool,
) -> Benchmark:
    if baseline not in (None, "trl") or min(steps, repeats) < 1:
        raise ConfigError("The benchmark's options are not valid.", 'Use baseline="trl", and positive counts.')
    if baseline and not find_spec("trl"):
        raise missing_extra("--baseline trl", "bench")
    reporter = Reporter(quiet, stderr=True)
    jobs = {_name(values): _prepared(config, steps, random_weights) for values, config in variants}
    first = next(iter(jobs.values()))
    if baseline and first.plan.objective not in _TRL_OBJECTIVES:
        raise ConfigError(f"There is no trl baseline for objective={first.plan.objective}.", "Remove --baseline.")
    if baseline and first.plan.workload.images and first.plan.objective != "sft":
        raise ConfigError("On images, the trl baseline covers only objective=sft.", "Remove --baseline.")
    teacher = first.problem.config.teacher
    if baseline and first.teacher and (teacher.answers != "student" or teacher.system):
        what = "trl's DistillationTrainer learns only on the student's samples, and has no prompt for the teacher."
        raise ConfigError(what, "Set teacher.answers=student and teacher.system=null, or remove --baseline.")
    if baseline and first.problem.config.rollout.tools and Toolbox(first.problem.config).environment:
        raise ConfigError("The trl baseline takes only functions as tools, and no class.", "Remove --baseline.")
    if baseline and first.plan.world_size > 1:
        raise ConfigError("The trl baseline runs on one device.", "Add launch.processes=1 strategy=single.")
    settings = settings_to_time(first.job(), reporter) if baseline else {}
    trials: dict[str, list[Trial]] = {name: [] for name in (*jobs, *settings)}
    token_flops: dict[str, float] = {}
    notes: list[str] = []
    for turn in range(1, repeats + 1):
        for name in list(trials):
            reporter.say(f"Timing {name} ({turn} of {repeats})…", "dim")
            if name in jobs:
                trial, token_flops[name] = _time_ours(jobs[name], notes)
                trials[name].append(trial)
            elif found := time_trl(first.job(), settings[name], WARM_UP):
                trials[name].append(found)
            else:
                notes.append(f"{name} ran out of memory.")
                del trials[name]
    peak, source = _peak_flops(first.plan)
    ours = {
        name: Measurement.of(
            trials[name],
            token_flops[name],
            peak * _devices(job.plan),
            world_size=job.plan.world_size,
            settings=values,
            predicted_memory_gib=job.plan.predicted_memory_gib,
            predicted_tokens_per_second=job.plan.speed.tokens_per_second if job.plan.speed else None,
        )
        for (name, job), (values, _) in zip(jobs.items(), variants, strict=True)
    }
    ours = {name: _with_scaling(each, list(ours.values())) for name, each in ours.items()}
    # A token needs the same arithmetic whoever trains on it, though packing changes how many are in the timed steps.
    needed = next(iter(token_flops.values()))
    baselines = {
        name: Measurement.of(trials[name], needed, peak, settings=settings[name]) for name in settings if name in trials
    }
    return Benchmark(
        **next(iter(ours.values())).model_dump(),
        hardware=str(first.plan.hardware),
        steps=steps,
        peak_tflops=peak / 1e12,
        peak_source=source,
        variants=ours,
        baselines=baselines,
        notes=tuple(dict.fromkeys(notes)),
    )


def _name(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items()) or "finetune"


def _prepared(config: Config, steps: int, random_weights: bool) -> Prepared:
    changes: dict[str, Any] = {}
    if random_weights and not config.miniature:
        folder = random_weights_of(shape_of(config.model), config.model)
        changes |= {"model.name": str(folder), "model.shape": None, "model.revision": None}
    topology = topology_of(config)
    if config.train.kernels == "auto":  # as for the whole job: these few steps would never repay a compilation
        kernels = prepare(config.updated(changes), topology).plan.execution.kernels
        changes["train.kernels"] = "plain" if kernels == PLAIN_KERNELS else "fused"
    return prepare(config.updated(changes | {"train.max_steps": WARM_UP + steps}), topology)


def _time_ours(prepared: Prepared, notes: list[str]) -> tuple[Trial, float]:
    session = Session(prepared, topology_of(prepared.requested), Reporter(quiet=True))
    launch_aside(session, prepared.job().replace(mode="bench"))
    notes += [
        *prepared.plan.notes,
        *session.notes,
        *(found.what for found in session.findings if found.guard == "fast_paths"),
    ]
    timed = session.reported(Timed)[WARM_UP:]
    if not timed:
        raise ConfigError("Only the first node of a job reports its benchmark.", "Read the figures there.")
    decoding = {event.streams: event.tokens_per_second for event in session.reported(Decoded)}
    seconds = [step.seconds for step in timed]
    trial = Trial(seconds, sum(step.tokens for step in timed), session.peak_memory_gib() or 0, decoding)
    return trial, sum(step.flops for step in timed) / trial.tokens


def _devices(plan: Plan) -> int:
    """CPU ranks share their machine's cores."""
    return plan.world_size if plan.hardware.kind == "cuda" else plan.nodes


def _with_scaling(measurement: Measurement, everyone: list[Measurement]) -> Measurement:
    def rest(each: Measurement) -> dict[str, Any]:
        return {key: value for key, value in each.settings.items() if key != "launch.processes"}

    alike = [other for other in everyone if rest(other) == rest(measurement)]
    if len(alike) == 1:
        return measurement
    fewest = min(alike, key=lambda other: other.world_size)
    speedup = measurement.tokens_per_second / fewest.tokens_per_second
    return measurement.replace(scaling_efficiency=speedup * fewest.world_size / measurement.world_size)


def _peak_flops(plan: Plan) -> tuple[float, str]:
    if plan.hardware.tflops and plan.precision.compute != "fp32":
        return plan.hardware.tflops * 1e12, "the card's published rate"
    import torch

    from finetune.model.weights.quantized import TORCH

    size = 2048 if plan.hardware.kind == "cpu" else 8192
    matrix, fastest = (
        torch.randn(size, size, dtype=TORCH[plan.precision.compute], device=plan.hardware.kind),
        float("inf"),
    )
    for _ in range(8):
        started = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * size**3 / fastest, f"a measured {plan.precision.compute} matrix product"

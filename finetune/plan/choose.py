"""The fastest set-up that fits. An explicit value always wins."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from finetune.common.display import duration
from finetune.common.errors import ConfigError
from finetune.config.traits import SHARDING, Strategy
from finetune.plan.defaults import usual_rate
from finetune.plan.hardware import GIB
from finetune.plan.images import ImageModel
from finetune.plan.kernels import (
    attention_kernel,
    can_keep_attention,
    plain_head_rows,
    scan_kernels,
    scan_packages,
    wants_our_grouped_product,
)
from finetune.plan.memory import MemoryModel
from finetune.plan.precision import BYTES, Precision, plan_precision
from finetune.plan.problem import Problem
from finetune.plan.sampling import cached_length, rows_that_fit
from finetune.plan.schema import FUSED_KERNELS, PLAIN_KERNELS, SPEED_ERROR, Execution, Memory, Plan, Speed, in_order
from finetune.plan.speed import SpeedModel, best_known_rates, listed_rates
from finetune.plan.targets import lora_targets, trainable_parameters
from finetune.plan.teacher import with_teacher

_PACKS = {"cpu": (2048, 1024, 512), "cuda": (16384, 8192, 4096, 2048, 1024, 512)}
_MLP_SLICES = (2048, 512)
# With nothing cached. Measured on two CPU cores, and assumed for a GPU.
_COMPILING_SECONDS = 60
# For cards named with `hardware=`, whose host is unknown: RAM per GiB of GPU memory, and the most that a host has.
_ASSUMED_HOST_RATIO, _LARGEST_HOST_GIB = 4, 2048

_Level = tuple[int, int | None]
"""How many layers are recomputed, and how many tokens an MLP takes at a time."""


@dataclass(frozen=True)
class _Candidate:
    precision: Precision
    execution: Execution
    memory: Memory

    @property
    def fits(self) -> bool:
        return self.memory.required_gib <= self.memory.usable_gib


def make_plan(problem: Problem) -> Plan:
    refuse_impossible(problem)
    if problem.teacher:
        return with_teacher(problem, make_plan)
    chosen, why = _choose_kernels(problem)
    return _as_plan(problem, chosen, why)


def _choose_kernels(problem: Problem) -> tuple[_Candidate, str]:
    wanted, lacking = problem.config.train.kernels, problem.hardware.lacks_to_compile
    if problem.kernels is not None:
        return _fastest(problem, problem.kernels), "as in the first attempt"
    if wanted == "plain" or lacking:
        why = "as requested" if wanted == "plain" else f"the fused ones are compiled, and this machine lacks {lacking}"
        return _fastest(problem, PLAIN_KERNELS), why
    fused = _fastest(problem, (*PLAIN_KERNELS, *FUSED_KERNELS))
    if wanted == "fused":
        return fused, "as requested"
    plain = _fastest(problem, PLAIN_KERNELS)
    if not plain.fits:
        return fused, "they need less memory"
    slow, fast = _speed(problem, plain), _speed(problem, fused)
    if not (slow and fast and slow.hours and fast.hours):
        return fused, "a long run is assumed"
    saved = max(3600 * (slow.hours - fast.hours), 0)
    why = f"fusing saves about {duration(saved)}, and compiling takes about {duration(_COMPILING_SECONDS)}"
    return fused if saved > _COMPILING_SECONDS else plain, why


def _fastest(problem: Problem, kernels: tuple[str, ...]) -> _Candidate:
    """Or, if none fits, the one that needs least: at its peak, and among those in a step."""
    tried: list[_Candidate] = []
    best: _Candidate | None = None
    for strategy, offload, lean_gradients in _tiers(problem):
        if best and not best.precision.sharding.deepspeed:  # DeepSpeed is for what does not fit without it
            break
        if best and lean_gradients:  # they change the result, which no speed is worth
            continue
        candidates = [
            candidate
            for candidate in _candidates(problem, strategy, offload, lean_gradients, kernels)
            if _host_has_room(problem, candidate)
        ]
        tried += candidates
        fitting = [candidate for candidate in candidates if candidate.fits]
        if not fitting:
            continue
        fastest = min(fitting, key=partial(_seconds_per_token, problem))
        # A later tier has more moving parts, so it must win by more than the model can be wrong.
        if not best or _seconds_per_token(problem, fastest) * (1 + SPEED_ERROR) < _seconds_per_token(problem, best):
            best = fastest
    if best:
        return _finished(problem, best)
    return min(tried, key=lambda candidate: (candidate.memory.required_gib, candidate.memory.step_gib))


def _host_has_room(problem: Problem, candidate: _Candidate) -> bool:
    """For an offload of the planner's own choosing. One that the user asks for is shown with the RAM that it takes."""
    config = problem.config
    chose_state = config.strategy == "auto" and candidate.precision.sharding.offloads
    chose_activations = config.train.offload_activations == "auto" and candidate.execution.offload_activations
    assumed = min(_ASSUMED_HOST_RATIO * problem.hardware.usable_gib * problem.local_ranks, _LARGEST_HOST_GIB)
    return not (chose_state or chose_activations) or candidate.memory.host_gib <= (problem.hardware.host_gib or assumed)


def _seconds_per_token(problem: Problem, candidate: _Candidate) -> float:
    rates = listed_rates(problem, candidate.precision)
    return 1 / SpeedModel(problem, candidate.precision, candidate.execution, rates).estimate().tokens_per_second


def _finished(problem: Problem, chosen: _Candidate) -> _Candidate:
    """Passes shorter than the heaviest recompute fewer layers, unless the number was given."""
    is_forced = problem.always_recomputed_because(chosen.precision.strategy, chosen.execution.kernels)
    if problem.config.train.recompute != "auto" or is_forced:
        return chosen
    table = _memory_model(problem, chosen.precision).fits_recomputing(chosen.execution)
    return replace(chosen, execution=chosen.execution.replace(fits_recomputing=table))


def _memory_model(problem: Problem, precision: Precision) -> MemoryModel:
    config, ranks = problem.config, (problem.world_size, problem.local_ranks)
    return MemoryModel(config, problem.facts, problem.workload, problem.hardware, precision, *ranks)


def _speed(problem: Problem, chosen: _Candidate) -> Speed | None:
    rates = best_known_rates(problem, chosen.precision)
    return SpeedModel(problem, chosen.precision, chosen.execution, rates).estimate() if rates else None


def tightened(problem: Problem, plan: Plan) -> Plan | None:
    """After running out of memory: the next plan that needs clearly less, if any choice is still automatic."""
    ranks = problem.local_ranks if problem.hardware.kind == "cpu" else 1
    if problem.kernels is None:
        problem = replace(problem, kernels=plan.execution.kernels)
    problem = replace(problem, teacher=None, workload=plan.workload)  # the teacher stays as it is
    for share in (0.8, 0.9, 0.98):
        budget = plan.memory.overhead_gib + plan.memory.peak_gib * share
        smaller = make_plan(replace(problem, hardware=problem.hardware.replace(usable_gib=budget * ranks)))
        if smaller.fits and (smaller.execution, smaller.precision) != (plan.execution, plan.precision):
            memory = smaller.memory.replace(usable_gib=plan.memory.usable_gib)
            return smaller.replace(hardware=plan.hardware, memory=memory, notes=plan.notes, teacher=plan.teacher)
    return None


def _tiers(problem: Problem) -> Iterator[tuple[Strategy, bool, bool]]:
    """Replication before sharding, sharding before any offload, and 16-bit gradients only when nothing else helps."""
    config, on_gpu = problem.config, problem.hardware.kind == "cuda"
    resident: list[Strategy] = ["single"] if problem.world_size == 1 else ["ddp", "zero2", "zero3"]
    last: list[Strategy] = ["zero3_offload"] if on_gpu and not config.train.optimizer_traits.bitsandbytes else []
    if config.strategy != "auto":
        resident, last = [config.strategy], []
    elif config.method == "lora8bit" or config.traits.rows == "prompts":
        resident, last = [strategy for strategy in resident if not SHARDING[strategy].weights], []
    wanted = config.train.offload_activations
    offloads = [wanted] if wanted != "auto" else [False, True] if on_gpu else [False]
    yield from ((strategy, offload, False) for offload in offloads for strategy in resident)
    yield from (
        (strategy, offload, True) for offload in offloads for strategy in resident if SHARDING[strategy].deepspeed
    )
    yield from ((strategy, offload, False) for offload in offloads for strategy in last)


def _candidates(
    problem: Problem, strategy: Strategy, offload: bool, lean_gradients: bool, kernels: tuple[str, ...]
) -> Iterator[_Candidate]:
    """For each pack size, the least recomputation that fits, or the most there is."""
    config, facts, hardware = problem.config, problem.facts, problem.hardware
    precision = plan_precision(config.method, strategy, hardware, facts, config.precision, lean_gradients)
    model, kernels = _memory_model(problem, precision), _applicable(problem, precision, kernels)
    packs = _PACKS[hardware.kind] if config.train.pack_tokens == "auto" else (config.train.pack_tokens,)
    recomputed = _recompute_levels(problem, strategy, offload, kernels)
    levels: list[_Level] = [(layers, None) for layers in recomputed]
    attention = attention_kernel(facts, hardware, precision)
    if levels[-1][0] == facts.layers and facts.has_mlp_module:
        levels += [(facts.layers, tokens) for tokens in _MLP_SLICES]

    # The fused softmax makes no fp32 copy, so twice the rows fit in no more memory, and make a better product.
    head_rows = plain_head_rows(facts, hardware) * (2 if "softmax" in kernels else 1)

    def candidate(pack: int, keep_attention: bool, level: _Level) -> _Candidate:
        layers, mlp_slice = level
        room = model.room(pack)
        execution = Execution(
            pack_tokens=pack,
            recompute=layers,
            keep_attention=keep_attention and layers > 0,
            mlp_slice=mlp_slice,
            offload_activations=offload and layers > 0,
            head_rows=min(head_rows, 2048),
            attention=attention,
            share_prefix=problem.unshared_because() is None,
            kernels=kernels,
            cache_bytes=room.cache_bytes if room else 0,
            dense_bytes=room.dense_bytes if room else 0,
        )
        return _Candidate(precision, execution, model.estimate(execution))

    for pack in packs:
        for keep_attention in (False, True) if can_keep_attention(facts, attention, kernels) else (False,):
            yield _least_that_fits(levels, partial(candidate, pack, keep_attention))


def _least_that_fits(levels: list[_Level], candidate_at: Callable[[_Level], _Candidate]) -> _Candidate:
    """Or the leanest, if none does. Each level needs no more memory than the one before it."""
    fastest = candidate_at(levels[0])
    if fastest.fits:
        return fastest
    leanest = candidate_at(levels[-1])
    if not leanest.fits:
        return leanest
    first = bisect_left(levels, True, key=lambda level: candidate_at(level).fits)
    return candidate_at(levels[first])


def _recompute_levels(problem: Problem, strategy: Strategy, offload: bool, kernels: tuple[str, ...]) -> list[int]:
    wanted, layers = problem.config.train.recompute, problem.facts.layers
    if wanted == "all" or problem.always_recomputed_because(strategy, kernels) or (wanted == "auto" and offload):
        return [layers]
    return list(range(layers + 1)) if wanted == "auto" else [0 if wanted == "none" else min(wanted, layers)]


def _applicable(problem: Problem, precision: Precision, kernels: tuple[str, ...]) -> tuple[str, ...]:
    config, fusable = problem.config, problem.facts.fusable
    unusual = config.method != "full" and (config.lora.dora or config.lora.dropout > 0)
    applies = {
        "shared_lora": config.method != "full" and not unusual,
        "gated_mlp": "gated_mlp" in fusable and not unusual,
        "residual_norm": "residual_norm" in fusable,
        "rotary": "rotary" in fusable,
        "fused_norm": "fused_norm" in fusable,
        "fused_experts": "fused_experts" in fusable,
        "grouped_product": "fused_experts" in fusable and wants_our_grouped_product(problem.hardware, precision),
        "logits": problem.hardware.kind == "cpu" and precision.compute == "fp32",
        "softmax": not config.traits.has_teacher,  # it knows only one target for each token
        # fp32 gradients are made in the buffer, and ZeRO keeps its own.
        "accumulate": precision.compute != "fp32" and not precision.sharding.deepspeed,
    }
    chosen = [name for name in kernels if applies.get(name, True)]
    if problem.kernels is None:  # these need no compiler of ours, so `train.kernels` does not decide them
        chosen += ["experts"] * bool(lora_targets(config, problem.facts).experts)
        chosen += scan_kernels(problem.facts, problem.hardware, precision)
    return in_order(chosen)


def _as_plan(problem: Problem, chosen: _Candidate, why_kernels: str) -> Plan:
    config, facts, workload = problem.config, problem.facts, problem.workload
    steps_per_epoch, steps = workload.steps(config)
    trainable = trainable_parameters(config, facts, workload.trained_tokens)
    assumed = (
        [] if workload.examples else [f"No data was measured: examples of {workload.longest:,} tokens are assumed."]
    )
    speed = _speed(problem, chosen)
    rate = config.train.lr
    if isinstance(rate, str):  # a search starts from the usual one
        rate, _ = usual_rate(config, facts.parameters, steps)
    lacking = problem.hardware.lacks_to_compile if config.train.kernels == "fused" else ""
    uncompiled = [f"The plain kernels are used, since fused ones are compiled and this machine lacks {lacking}."]
    return Plan(
        model=config.model.name,
        method=config.method,
        objective=config.objective,
        fits=chosen.fits,
        strategy=chosen.precision.strategy,
        world_size=problem.world_size,
        nodes=problem.nodes,
        precision=chosen.precision,
        parameters=facts.parameters + facts.tower_parameters,
        trainable_parameters=trainable,
        steps=steps,
        steps_per_epoch=steps_per_epoch,
        batch_size=config.batch_size,
        learning_rate=rate,
        searches_rate=config.train.lr == "search",
        execution=chosen.execution,
        memory=chosen.memory,
        reasons={**problem.reasons, **_reasons(problem, chosen, why_kernels)},
        estimated_seconds=speed.seconds_band(steps or 1) if speed else None,
        speed=speed,
        notes=(*problem.hardware.notes, *uncompiled * bool(lacking), *assumed),
        hardware=problem.hardware,
        workload=workload,
        facts=facts,
    )


def _reasons(problem: Problem, chosen: _Candidate, why_kernels: str) -> dict[str, str]:
    config, facts, execution, precision = problem.config, problem.facts, chosen.execution, chosen.precision

    def why(setting: object, automatic: str) -> str:
        return "as requested" if setting != "auto" else automatic if chosen.fits else "the least memory"

    strategy = precision.sharding.reason
    fewest = "as few as fit, and fewer in a shorter pass" if any(execution.fits_recomputing) else "as few as fit"
    forced = problem.always_recomputed_because(precision.strategy, execution.kernels)
    recompute = forced or why(config.train.recompute, fewest)
    if execution.keep_attention:
        recompute += "; attention's output is kept"
    fused = [name for name in execution.kernels if name in FUSED_KERNELS]
    attention = {
        "flash_attn": "variable-length, from flash-attn",
        "varlen": "variable-length, from PyTorch",
        "sdpa": "PyTorch's, one example of a pack at a time",
        "tiled": "in tiles, one example of a pack at a time",
        "model": f"the model's own, one example a pass: packing does not implement {facts.unpackable}",
    }[execution.attention]
    unshared = problem.unshared_because()
    reasons = {
        "precision": f"{precision.compute}: {precision.reason}",
        "strategy": f"{precision.strategy}: {why(config.strategy, strategy)}",
        "pack_tokens": f"{execution.pack_tokens:,}: {why(config.train.pack_tokens, 'the fastest that fits')}",
        "recompute": f"{execution.recompute} of {facts.layers} layers: {recompute}",
        "attention": attention,
        "kernels": f"fused ({', '.join(fused)}): {why_kernels}" if fused else f"plain: {why_kernels}",
        "share_prefix": f"off: {unshared}" if unshared else "on, wherever a pack's examples start alike",
    }
    if facts.mixers and not facts.unpackable:
        libraries = ", ".join(name for name in execution.kernels if name in scan_packages(facts))
        reasons["recurrence"] = f"starts afresh at each example, through {libraries or 'plain PyTorch'}"
        if not libraries and problem.hardware.kind == "cuda":
            reasons["recurrence"] += f"; the run takes {' and '.join(scan_packages(facts).values())} if installed"
    if facts.expert_tensors and config.method != "full":
        adapted = ", ".join(tensor.name for tensor in lora_targets(config, facts).experts)
        reasons["experts"] = f"adapted: {adapted}" if adapted else "frozen; lora.targets=all-linear,experts adapts them"
    if execution.cache_bytes:
        new_tokens = config.rollout.max_tokens
        length = cached_length(facts, problem.workload.longest - new_tokens, new_tokens, config.sequences)
        rows = rows_that_fit(facts, BYTES[precision.compute], length, execution.cache_bytes)
        reasons["sampling"] = f"{rows:,} samples at a time"
        if execution.dense_bytes:
            reasons["sampling"] += f"; {execution.dense_bytes / GIB:.1f} GiB for copies of weights that decode faster"
    if images := ImageModel.of(config, facts, problem.workload, BYTES[precision.compute]):
        reasons["images"] = images.describe()
    elif facts.tower_parameters:
        reasons["towers"] = "the vision and audio encoders are not loaded, and are saved as they were"
    if facts.stored_as:
        reasons["checkpoint"] = f"{facts.stored_as.upper()}, dequantized a tensor at a time as it is read"
    if execution.offload_activations:
        reasons["offload"] = (
            f"layer inputs wait in host memory: {why(config.train.offload_activations, 'it is the fastest way to fit')}"
        )
    if execution.mlp_slice:
        reasons["mlp_slice"] = f"MLPs take {execution.mlp_slice:,} tokens at a time: a whole pass does not fit"
    if precision.gradients != "fp32":
        reasons["gradients"] = f"accumulated in {precision.gradients}: fp32 does not fit"
    return reasons


# Jobs that no plan could run, refused with the reason.

# bitsandbytes' CUDA kernels count a tensor's elements in an int32.
BITSANDBYTES_ELEMENTS = 2**31 - 1


def refuse_impossible(problem: Problem) -> None:
    config = problem.config
    if config.strategy == "single" and problem.world_size > 1:
        raise ConfigError(f"strategy=single contradicts a job of {problem.world_size} ranks.", "Set strategy=auto.")
    if config.train.router_loss and not (problem.facts.experts and problem.facts.has_router_loss):
        lacking = "load-balancing loss" if problem.facts.experts else "experts"
        raise ConfigError(f"train.router_loss is set, but this model has no {lacking}.", "Set train.router_loss=0.")
    if problem.hardware.kind == "cuda":
        _refuse_ranks(problem)
        _refuse_bitsandbytes(problem)


def _refuse_ranks(problem: Problem) -> None:
    hardware = problem.hardware
    if hardware.mig and problem.world_size > 1:
        what = f"This job has {problem.world_size} ranks on MIG slices, which NCCL cannot join."
        raise ConfigError(what, "Train on one slice with launch.processes=1 launch.nodes=1, or ask for whole GPUs.")
    if problem.local_ranks > hardware.count and not problem.ranks:
        what = f"launch.processes={problem.local_ranks} is more than the {hardware.count} GPUs"
        raise ConfigError(f"{what}; each rank needs its own.", "Set launch.processes=auto.")


def _refuse_bitsandbytes(problem: Problem) -> None:
    config, facts, optimizer = problem.config, problem.facts, problem.config.train.optimizer
    if config.strategy == "zero3_offload" and optimizer != "adamw":
        what = f"train.optimizer={optimizer} runs on the GPU, and strategy=zero3_offload updates on the CPU."
        raise ConfigError(what, "Set train.optimizer=adamw, or strategy=zero3.")
    evidence = f"its kernels take {BITSANDBYTES_ELEMENTS:,} values at most"
    shards = problem.world_size if config.strategy in ("zero2", "zero3") else 1
    if config.method == "full" and optimizer != "adamw" and facts.largest_tensor / shards > BITSANDBYTES_ELEMENTS:
        what = f"train.optimizer={optimizer} cannot update this model's tensor of {facts.largest_tensor:,} values."
        raise ConfigError(what, "Set train.optimizer=adamw, or strategy=zero3 on more GPUs.", evidence)
    if config.method in ("qlora", "lora8bit") and facts.largest_in_block > BITSANDBYTES_ELEMENTS:
        what = f"bitsandbytes cannot quantize this model's tensor of {facts.largest_in_block:,} values."
        raise ConfigError(what, "Set method=lora.", evidence)

"""The fastest set-up that fits. An explicit value always wins."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from finetune.config.schema import Strategy
from finetune.display import duration
from finetune.plan.attention import attention_kernel, scan_kernels, scan_packages
from finetune.plan.hardware import GIB
from finetune.plan.limits import refuse_impossible
from finetune.plan.memory import MemoryModel
from finetune.plan.precision import Precision, is_zero, plan_precision, shards_weights
from finetune.plan.problem import Problem
from finetune.plan.schema import FUSED_KERNELS, PLAIN_KERNELS, Execution, Memory, Plan, Speed, in_order
from finetune.plan.speed import SpeedModel, rates_for
from finetune.plan.targets import lora_targets, trainable_parameters

_PACKS = {"cpu": (2048, 1024, 512), "cuda": (16384, 8192, 4096, 2048, 1024, 512)}
_LOGITS = {"cpu": 2**23, "cuda": 2**26}
_MLP_SLICES = (2048, 512)
# With nothing cached. Measured on two CPU cores, and assumed for a GPU.
_COMPILING_SECONDS = 60
# The fixed cost of a pass, in tokens: kernel launches and dequantization, or gathering every weight.
_PASS_COST, _SHARDED_PASS_COST = 400, 4000
# For cards named with `hardware=`, whose host is unknown: RAM per GiB of GPU memory.
_ASSUMED_HOST_RATIO = 4


@dataclass(frozen=True)
class _Candidate:
    precision: Precision
    execution: Execution
    memory: Memory
    cost: float

    @property
    def fits(self) -> bool:
        return self.memory.required_gib <= self.memory.usable_gib


def make_plan(problem: Problem) -> Plan:
    refuse_impossible(problem)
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
    for strategy, offload, lean_gradients in _tiers(problem):
        candidates = list(_candidates(problem, strategy, offload, lean_gradients, kernels))
        if problem.config.strategy == "auto" and strategy == "zero3_offload":
            host = problem.hardware.host_gib or _ASSUMED_HOST_RATIO * problem.hardware.usable_gib * problem.local_ranks
            candidates = [candidate for candidate in candidates if candidate.memory.host_gib <= host]
        if fitting := [candidate for candidate in candidates if candidate.fits]:
            return _finished(problem, min(fitting, key=lambda candidate: candidate.cost))
        tried += candidates
    return min(tried, key=lambda candidate: (candidate.memory.required_gib, candidate.memory.step_gib))


def _finished(problem: Problem, chosen: _Candidate) -> _Candidate:
    """Passes shorter than the heaviest recompute fewer layers, unless the number was given."""
    if problem.config.train.recompute != "auto" or problem.always_recomputed_because(chosen.precision.strategy):
        return chosen
    table = _memory_model(problem, chosen.precision).fits_recomputing(chosen.execution)
    return replace(chosen, execution=chosen.execution.replace(fits_recomputing=table))


def _memory_model(problem: Problem, precision: Precision) -> MemoryModel:
    config, ranks = problem.config, (problem.world_size, problem.local_ranks)
    return MemoryModel(config, problem.facts, problem.workload, problem.hardware, precision, *ranks)


def _speed(problem: Problem, chosen: _Candidate) -> Speed | None:
    rates = rates_for(problem, chosen.precision)
    return SpeedModel(problem, chosen.precision, chosen.execution, rates).estimate() if rates else None


def tightened(problem: Problem, plan: Plan) -> Plan | None:
    """After running out of memory: the next plan that needs clearly less, if any choice is still automatic."""
    ranks = problem.local_ranks if problem.hardware.kind == "cpu" else 1
    if problem.kernels is None:
        problem = replace(problem, kernels=plan.execution.kernels)
    for share in (0.8, 0.9, 0.98):
        budget = plan.memory.overhead_gib + plan.memory.peak_gib * share
        smaller = make_plan(replace(problem, hardware=problem.hardware.replace(usable_gib=budget * ranks)))
        if smaller.fits and (smaller.execution, smaller.precision) != (plan.execution, plan.precision):
            memory = smaller.memory.replace(usable_gib=plan.memory.usable_gib)
            return smaller.replace(hardware=plan.hardware, memory=memory, notes=plan.notes)
    return None


def _tiers(problem: Problem) -> Iterator[tuple[Strategy, bool, bool]]:
    """Replication before sharding, sharding before any offload, and 16-bit gradients only when nothing else helps."""
    config, on_gpu = problem.config, problem.hardware.kind == "cuda"
    resident: list[Strategy] = ["single"] if problem.world_size == 1 else ["ddp", "zero2", "zero3"]
    last: list[Strategy] = ["zero3_offload"] if on_gpu and config.train.optimizer == "adamw" else []
    if config.strategy != "auto":
        resident, last = [config.strategy], []
    elif config.method == "lora8bit" or config.traits.rows == "prompts":
        resident, last = [strategy for strategy in resident if not shards_weights(strategy)], []
    wanted = config.train.offload_activations
    offloads = [wanted] if wanted != "auto" else [False, True] if on_gpu else [False]
    yield from ((strategy, offload, False) for offload in offloads for strategy in resident)
    yield from ((strategy, offload, True) for offload in offloads for strategy in resident if is_zero(strategy))
    yield from ((strategy, offload, False) for offload in offloads for strategy in last)


def _candidates(
    problem: Problem, strategy: Strategy, offload: bool, lean_gradients: bool, kernels: tuple[str, ...]
) -> Iterator[_Candidate]:
    """For each pack size, the least recomputation that fits, or the most there is."""
    config, facts, hardware = problem.config, problem.facts, problem.hardware
    precision = plan_precision(config.method, strategy, hardware, facts, config.precision, lean_gradients)
    model, kernels = _memory_model(problem, precision), _applicable(problem, precision, kernels)
    packs = _PACKS[hardware.kind] if config.train.pack_tokens == "auto" else (config.train.pack_tokens,)
    levels: list[tuple[int, int | None]] = [(layers, None) for layers in _recompute_levels(problem, strategy, offload)]
    if levels[-1][0] == facts.layers and facts.has_mlp_module:
        levels += [(facts.layers, tokens) for tokens in _MLP_SLICES]

    # The fused softmax makes no fp32 copy, so twice the rows fit in no more memory, and make a better product.
    head_rows = max(_LOGITS[hardware.kind] // facts.vocabulary // 64 * 64, 128) * (2 if "softmax" in kernels else 1)

    def candidate(pack: int, layers: int, mlp_slice: int | None) -> _Candidate:
        room = model.room(pack)
        execution = Execution(
            pack_tokens=pack,
            recompute=layers,
            mlp_slice=mlp_slice,
            offload_activations=offload and layers > 0,
            head_rows=min(head_rows, 2048),
            attention=attention_kernel(facts, hardware, precision),
            share_prefix=problem.unshared_because() is None,
            kernels=kernels,
            fused="head" in kernels,
            cache_tokens=room.cache_tokens if room else 0,
            dense_bytes=room.dense_bytes if room else 0,
        )
        fixed = _SHARDED_PASS_COST if shards_weights(strategy) else _PASS_COST
        extra = 0.45 * layers / facts.layers + 0.3 * bool(mlp_slice)
        filled = min(model.pass_tokens(execution), max(pack, problem.workload.mean))
        return _Candidate(precision, execution, model.estimate(execution), (1 + extra) * (1 + fixed / filled))

    for pack in packs:
        leanest = candidate(pack, *levels[-1])
        worth_trying = (candidate(pack, *level) for level in (levels if leanest.fits else levels[:1]))
        yield next((each for each in worth_trying if each.fits), leanest)


def _recompute_levels(problem: Problem, strategy: Strategy, offload: bool) -> list[int]:
    wanted, layers = problem.config.train.recompute, problem.facts.layers
    if wanted == "all" or problem.always_recomputed_because(strategy) or (wanted == "auto" and offload):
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
        "logits": problem.hardware.kind == "cpu" and precision.compute == "fp32",
        # fp32 gradients are made in the buffer, and ZeRO keeps its own.
        "accumulate": precision.compute != "fp32" and not is_zero(precision.strategy),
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
    seconds = (3600 * speed.hours if speed.hours else speed.step_seconds * (steps or 1)) if speed else 0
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
        batch_size=config.train.batch_size,
        learning_rate=config.learning_rate,
        execution=chosen.execution,
        memory=chosen.memory,
        reasons=_reasons(problem, chosen, why_kernels),
        estimated_seconds=(0.75 * seconds, 1.25 * seconds) if speed else None,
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

    strategy = {
        "single": "there is one device",
        "ddp": "the model fits each device, and replicas communicate least",
        "zero2": "gradients and optimizer state fit only when sharded",
        "zero3": "the weights fit only when sharded",
        "zero3_offload": "nothing fits without moving weights and optimizer state to host memory",
    }[precision.strategy]
    fewest = "as few as fit, and fewer in a shorter pass" if any(execution.fits_recomputing) else "as few as fit"
    recompute = problem.always_recomputed_because(precision.strategy) or why(config.train.recompute, fewest)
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
    if execution.cache_tokens:
        dense = f"; {execution.dense_bytes / GIB:.1f} GiB of weights stay dequantized" * bool(execution.dense_bytes)
        reasons["sampling"] = f"{execution.cache_tokens // problem.workload.longest:,} samples at a time{dense}"
    if facts.tower_parameters:
        reasons["towers"] = "the vision and audio encoders are not loaded, and are saved as they were"
    if facts.stored_as:
        reasons["checkpoint"] = f"{facts.stored_as.upper()}, dequantized a tensor at a time as it is read"
    if execution.offload_activations:
        reasons["offload"] = (
            f"layer inputs wait in host memory: {why(config.train.offload_activations, 'they do not fit')}"
        )
    if execution.mlp_slice:
        reasons["mlp_slice"] = f"MLPs take {execution.mlp_slice:,} tokens at a time: a whole pass does not fit"
    if precision.gradients != "fp32":
        reasons["gradients"] = f"accumulated in {precision.gradients}: fp32 does not fit"
    return reasons

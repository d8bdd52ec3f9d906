"""The fastest set-up that fits. An explicit value always wins."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from finetune.config.schema import Config, Strategy
from finetune.errors import ConfigError
from finetune.plan.facts import Facts, Workload, trainable_parameters
from finetune.plan.flops import attended_pairs, step_flops
from finetune.plan.hardware import Hardware, cores
from finetune.plan.memory import MemoryModel
from finetune.plan.precision import Precision, is_zero, plan_precision, shards_weights
from finetune.plan.schema import Attention, Execution, Memory, Plan

_PACKS = {"cpu": (2048, 1024, 512), "cuda": (16384, 8192, 4096, 2048, 1024, 512)}
_LOGITS = {"cpu": 2**23, "cuda": 2**26}
_MLP_SLICE = 2048
# The fixed cost of a pass, in tokens: kernel launches and dequantization, or gathering every weight.
_PASS_COST, _SHARDED_PASS_COST = 400, 4000
# For cards named with `hardware=`, whose host is unknown: RAM per GiB of GPU memory.
_ASSUMED_HOST_RATIO = 4


@dataclass(frozen=True)
class Problem:
    config: Config
    facts: Facts
    workload: Workload
    hardware: Hardware
    nodes: int = 1
    ranks: int | None = None
    """Over all nodes, when another launcher has fixed it."""

    @property
    def local_ranks(self) -> int:
        if self.ranks:
            return math.ceil(self.ranks / self.nodes)
        if self.config.launch.processes != "auto":
            return self.config.launch.processes
        return 1 if self.config.strategy == "single" else self.hardware.count

    @property
    def world_size(self) -> int:
        return self.ranks or self.local_ranks * self.nodes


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
    _refuse_impossible(problem)
    tried: list[_Candidate] = []
    for strategy, offload, lean_gradients in _tiers(problem):
        candidates = list(_candidates(problem, strategy, offload, lean_gradients))
        if problem.config.strategy == "auto" and strategy == "zero3_offload":
            host = problem.hardware.host_gib or _ASSUMED_HOST_RATIO * problem.hardware.usable_gib * problem.local_ranks
            candidates = [candidate for candidate in candidates if candidate.memory.host_gib <= host]
        if fitting := [candidate for candidate in candidates if candidate.fits]:
            return _as_plan(problem, min(fitting, key=lambda candidate: candidate.cost))
        tried += candidates
    return _as_plan(problem, min(tried, key=lambda candidate: candidate.memory.required_gib))


def tightened(problem: Problem, plan: Plan) -> Plan | None:
    """After running out of memory: the next plan that needs clearly less, if any choice is still automatic."""
    ranks = problem.local_ranks if problem.hardware.kind == "cpu" else 1
    for share in (0.8, 0.9, 0.98):
        budget = plan.memory.overhead_gib + plan.memory.peak_gib * share
        smaller = make_plan(replace(problem, hardware=problem.hardware.replace(usable_gib=budget * ranks)))
        if smaller.fits and (smaller.execution, smaller.precision) != (plan.execution, plan.precision):
            memory = smaller.memory.replace(usable_gib=plan.memory.usable_gib)
            return smaller.replace(hardware=plan.hardware, memory=memory, notes=plan.notes)
    return None


def _refuse_impossible(problem: Problem) -> None:
    config, hardware = problem.config, problem.hardware
    if config.strategy == "single" and problem.world_size > 1:
        raise ConfigError(f"strategy=single contradicts a job of {problem.world_size} ranks.", "Set strategy=auto.")
    if hardware.kind == "cuda" and problem.local_ranks > hardware.count and not problem.ranks:
        what = (
            f"launch.processes={problem.local_ranks} is more than the {hardware.count} GPUs; each rank needs its own."
        )
        raise ConfigError(what, "Set launch.processes=auto.")
    if config.train.router_loss and not problem.facts.experts:
        raise ConfigError("train.router_loss is set, but this model has no experts.", "Set train.router_loss=0.")
    if config.strategy == "zero3_offload" and config.train.optimizer != "adamw" and hardware.kind == "cuda":
        what = (
            f"train.optimizer={config.train.optimizer} runs on the GPU, and strategy=zero3_offload updates on the CPU."
        )
        raise ConfigError(what, "Set train.optimizer=adamw, or strategy=zero3.")


def _tiers(problem: Problem) -> Iterator[tuple[Strategy, bool, bool]]:
    """Replication before sharding, sharding before any offload, and 16-bit gradients only when nothing else helps."""
    config, on_gpu = problem.config, problem.hardware.kind == "cuda"
    resident: list[Strategy] = ["single"] if problem.world_size == 1 else ["ddp", "zero2", "zero3"]
    last: list[Strategy] = ["zero3_offload"] if on_gpu and config.train.optimizer == "adamw" else []
    if config.strategy != "auto":
        resident, last = [config.strategy], []
    elif config.method == "lora8bit":
        resident, last = [strategy for strategy in resident if not shards_weights(strategy)], []
    wanted = config.train.offload_activations
    offloads = [wanted] if wanted != "auto" else [False, True] if on_gpu else [False]
    yield from ((strategy, offload, False) for offload in offloads for strategy in resident)
    yield from ((strategy, offload, True) for offload in offloads for strategy in resident if is_zero(strategy))
    yield from ((strategy, offload, False) for offload in offloads for strategy in last)


def _candidates(problem: Problem, strategy: Strategy, offload: bool, lean_gradients: bool) -> Iterator[_Candidate]:
    """For each pack size, the least recomputation that fits, or the most there is."""
    config, facts, hardware = problem.config, problem.facts, problem.hardware
    precision = plan_precision(config.method, strategy, hardware, facts, config.precision, lean_gradients)
    model = MemoryModel(config, facts, problem.workload, hardware, precision, problem.world_size, problem.local_ranks)
    packs = _PACKS[hardware.kind] if config.train.pack_tokens == "auto" else (config.train.pack_tokens,)
    levels: list[tuple[int, int | None]] = [(layers, None) for layers in _recompute_levels(problem, strategy, offload)]
    if levels[-1][0] == facts.layers and facts.has_mlp_module:
        levels.append((facts.layers, _MLP_SLICE))

    def candidate(pack: int, layers: int, mlp_slice: int | None) -> _Candidate:
        execution = Execution(
            pack_tokens=pack,
            recompute=layers,
            mlp_slice=mlp_slice,
            offload_activations=offload and layers > 0,
            head_rows=min(max(_LOGITS[hardware.kind] // facts.vocabulary // 64 * 64, 128), 2048),
            attention=attention_kernel(facts, hardware, precision),
            share_prefix=_unshared_because(problem) is None,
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
    if wanted == "all" or _always_recomputed(problem, strategy) or (wanted == "auto" and offload):
        return [layers]
    return list(range(layers + 1)) if wanted == "auto" else [0 if wanted == "none" else min(wanted, layers)]


def _always_recomputed(problem: Problem, strategy: Strategy) -> str | None:
    if problem.facts.fused_experts and problem.config.method in ("qlora", "lora8bit"):
        return "quantized experts would otherwise stay dequantized until the backward pass"
    if shards_weights(strategy) and (problem.facts.fused_experts or problem.config.lora.dropout):
        return "autograd would otherwise hold every gathered weight until the backward pass"
    return None


def attention_kernel(facts: Facts, hardware: Hardware, precision: Precision) -> Attention:
    if facts.unpackable:
        return "model"
    if hardware.kind == "cpu":
        return "tiled"
    if hardware.capability >= 8 and precision.compute != "fp32" and facts.head_dim % 8 == 0 and facts.head_dim <= 256:
        return "flash_attn" if hardware.flash_attn else "varlen"
    return "sdpa"


def _unshared_because(problem: Problem) -> str | None:
    config = problem.config
    reasons = {
        "as requested": not config.train.share_prefix,
        "examples are not packed": problem.facts.unpackable,
        "each example needs its own dropout": config.lora.dropout and config.method != "full",
        "the router loss counts every token": config.train.router_loss,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _as_plan(problem: Problem, chosen: _Candidate) -> Plan:
    config, facts, workload = problem.config, problem.facts, problem.workload
    steps_per_epoch, steps = workload.steps(config)
    trainable = trainable_parameters(config, facts, workload.trained_tokens)
    assumed = (
        [] if workload.examples else [f"No data was measured: examples of {workload.longest:,} tokens are assumed."]
    )
    return Plan(
        model=config.model.name,
        method=config.method,
        fits=chosen.fits,
        strategy=chosen.precision.strategy,
        world_size=problem.world_size,
        nodes=problem.nodes,
        precision=chosen.precision,
        parameters=facts.parameters,
        trainable_parameters=trainable,
        steps=steps,
        steps_per_epoch=steps_per_epoch,
        batch_size=config.train.batch_size,
        learning_rate=config.learning_rate,
        execution=chosen.execution,
        memory=chosen.memory,
        reasons=_reasons(problem, chosen),
        estimated_seconds=_seconds(problem, chosen, trainable, steps or 1),
        notes=(*problem.hardware.notes, *assumed),
        hardware=problem.hardware,
        workload=workload,
        facts=facts,
    )


def _reasons(problem: Problem, chosen: _Candidate) -> dict[str, str]:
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
    recompute = _always_recomputed(problem, precision.strategy) or why(config.train.recompute, "as few as fit")
    attention = {
        "flash_attn": "variable-length, from flash-attn",
        "varlen": "variable-length, from PyTorch",
        "sdpa": "PyTorch's, one example of a pack at a time",
        "tiled": "in tiles, one example of a pack at a time",
        "model": f"the model's own, one example a pass: packing does not implement {facts.unpackable}",
    }[execution.attention]
    unshared = _unshared_because(problem)
    reasons = {
        "precision": f"{precision.compute}: {precision.reason}",
        "strategy": f"{precision.strategy}: {why(config.strategy, strategy)}",
        "pack_tokens": f"{execution.pack_tokens:,}: {why(config.train.pack_tokens, 'the fastest that fits')}",
        "recompute": f"{execution.recompute} of {facts.layers} layers: {recompute}",
        "attention": attention,
        "share_prefix": f"off: {unshared}" if unshared else "on, wherever a pack's examples start alike",
    }
    if execution.offload_activations:
        reasons["offload"] = (
            f"layer inputs wait in host memory: {why(config.train.offload_activations, 'they do not fit')}"
        )
    if execution.mlp_slice:
        reasons["mlp_slice"] = f"MLPs take {execution.mlp_slice:,} tokens at a time: a whole pass does not fit"
    if precision.gradients != "fp32":
        reasons["gradients"] = f"accumulated in {precision.gradients}: fp32 does not fit"
    return reasons


def _seconds(problem: Problem, chosen: _Candidate, trainable: int, steps: int) -> tuple[float, float] | None:
    """Between 20% and 50% of the device's peak rate, slowed by recomputation and offload."""
    config, workload, hardware = problem.config, problem.workload, problem.hardware
    if hardware.kind == "cpu":
        peak = cores() * problem.nodes * (0.25e12 if chosen.precision.compute == "bf16" else 0.08e12)
    elif hardware.tflops:
        peak = hardware.tflops * 1e12 * problem.world_size / (8 if chosen.precision.compute == "fp32" else 1)
    else:
        return None
    pairs = attended_pairs(workload.mean, problem.facts.window)
    adapters = None if config.method == "full" else trainable
    example = step_flops(problem.facts, adapters, workload.mean, pairs, workload.mean * workload.supervised_share)
    seconds = steps * config.train.batch_size * example * chosen.cost / peak
    return seconds / 0.5, seconds / (0.05 if chosen.precision.strategy == "zero3_offload" else 0.2)

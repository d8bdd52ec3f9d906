"""A step's time: the work of its passes over the device's rates, its update and its communication.

The planner chooses by this model, and the plan shows its result. `scripts/fit_speed.py` fits `SUSTAINED` to published
measurements, and docs/performance.md has the errors.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from finetune.config.traits import SHARDING
from finetune.data.packs import Packing, shard
from finetune.plan.hardware import Rates
from finetune.plan.images import ImageModel
from finetune.plan.precision import BYTES, Precision
from finetune.plan.problem import Problem
from finetune.plan.sampling import cached_length, has_pages, rows_that_fit
from finetune.plan.schema import Execution, Speed
from finetune.plan.sizes import whole_weights_bytes
from finetune.plan.targets import trainable_parameters
from finetune.plan.work import Pass, Work, WorkModel, attended_values


class Sustained(NamedTuple):
    """The shares of a card's rates that its kernels reach in the middle of training."""

    products: float
    hopper_products: float
    """On an H100 and what followed it, whose rate is bound by their power."""
    elementwise: float
    dequantizing: float


SUSTAINED = Sustained(products=1.0, hopper_products=0.86, elementwise=0.67, dequantizing=0.38)
# Assumed: attention's share of the rate of products. FlashAttention 2 was not written for Hopper or what followed it.
_ATTENTION_SHARE, _ATTENTION_SHARE_FROM_HOPPER = 0.7, 0.5

# Assumed: bytes a second between machines, between a card and its host, and between CPU ranks.
_NETWORK, HOST_LINK, _CPU_LINK = 12e9, 12e9, 1e9
# Assumed: how much faster a card multiplies in 16 bits than in fp32, and how near our grouped kernel comes to cuBLAS.
FP32_PENALTY = 8
OUR_GROUPED_SHARE = 0.8
# For each expert in PyTorch's loop, as transformers' source gives it.
LOOP_MICROSECONDS = 7
# The norm, AdamW's three states and the cleared gradient, for each trainable value.
_UPDATE_BYTES = 42
# For a CPU that has not been measured, and for choosing a set-up on a card whose rates are unknown.
_CORE = Rates(tflops=0.05, memory_gbps=10, attention_share=0.5, launch_microseconds=12)
_SOME_CARD = Rates(tflops=150, memory_gbps=900)


def listed_rates(problem: Problem, precision: Precision) -> Rates:
    """Those that the planner chooses by. They are never timed, since every node must make the same choice."""
    if problem.hardware.kind == "cpu":
        return _CORE
    rates = problem.hardware.rates or _SOME_CARD
    return rates.replace(tflops=rates.tflops / FP32_PENALTY) if precision.compute == "fp32" else rates


def best_known_rates(problem: Problem, precision: Precision) -> Rates | None:
    """Of one rank: timed on the machine at hand, or else listed. None for an unknown card."""
    listed = listed_rates(problem, precision)
    timed = problem.measure(precision.compute) if problem.measure else None
    if problem.hardware.kind == "cpu":
        return timed.scaled(1 / problem.local_ranks) if timed else listed
    if timed:
        return timed.replace(link_gbps=listed.link_gbps)
    return listed if problem.hardware.rates else None


def sustained_rates(rates: Rates, capability: float, shares: Sustained = SUSTAINED) -> Rates:
    """A card's, from those of a large product and of a long copy."""
    is_hopper = int(capability) in (9, 10)
    return rates.replace(
        tflops=rates.tflops * (shares.hopper_products if is_hopper else shares.products),
        memory_gbps=rates.memory_gbps * shares.elementwise,
        attention_share=_ATTENTION_SHARE_FROM_HOPPER if is_hopper else _ATTENTION_SHARE,
        nf4_gweights=rates.memory_gbps * shares.dequantizing / 2.75,  # bytes of traffic for each weight
    )


class Step(NamedTuple):
    tokens: float
    """The examples' own, over all ranks."""
    passes: list[list[Pass]]
    """Of each rank."""


@lru_cache(maxsize=16)  # the planner tries many set-ups with each packing
def typical_steps(problem: Problem, packing: Packing) -> list[Step]:
    """The run's first steps; or, without data, one step of examples of the mean length."""
    facts = problem.facts
    steps = []
    for examples in problem.first_steps:
        shares = shard(examples, problem.world_size, packing)
        passes = [[Pass.of(pack, facts) for pack in own] for own in shares]
        steps.append(Step(sum(each.tokens for each in examples), passes))
    if not steps:
        length = max(problem.workload.mean, 1)
        batch = problem.config.batch_size * problem.config.sequences
        per_rank = math.ceil(batch / problem.world_size)
        per_pass = max(int(packing.tokens // length), 1) if packing.together else 1
        counts = [min(per_pass, per_rank - start) for start in range(0, per_rank, per_pass)]
        supervised = length * problem.workload.supervised_share
        attended = attended_values(facts, length)
        steps.append(Step(batch * length, [[Pass(n * length, n * supervised, n * attended, n) for n in counts]]))
    return steps


@dataclass(frozen=True)
class SpeedModel:
    problem: Problem
    precision: Precision
    execution: Execution
    rates: Rates
    shares: Sustained = SUSTAINED

    def estimate(self) -> Speed:
        workload, config = self.problem.workload, self.problem.config
        steps = typical_steps(self.problem, self.execution.packing)
        tokens = sum(step.tokens for step in steps)
        seconds = sum(map(self._step_seconds, steps))
        # The first steps stand for the rest by the token, since their examples may be longer or shorter.
        per_epoch, total = workload.steps(config)
        examples: float = config.batch_size * config.sequences
        if workload.examples and per_epoch:
            examples = workload.examples / per_epoch
        step_seconds = examples * workload.mean * seconds / tokens
        # The reference is taken once for each row, or for each step if the objective scores more rows in it.
        traits = config.traits
        first_epoch = min((per_epoch or 1) / (total or 1), 1)
        reference_passes = (traits.reference_passes - traits.extra_passes) * first_epoch + traits.extra_passes
        with_reference = 1.0
        if reference_passes:
            with_reference += reference_passes * sum(map(self._forward_seconds, steps)) / seconds
        return Speed(
            tokens_per_second=tokens / seconds / with_reference,
            step_seconds=step_seconds,
            hours=total * step_seconds * with_reference / 3600 if total and workload.examples else None,
            rates="measured" if self.rates.measured else "assumed",
        )

    def pass_seconds(self, one: Pass) -> float:
        return self._seconds(self._work.training(one))

    def _step_seconds(self, step: Step) -> float:
        config = self.problem.config
        seconds = max(sum(own.count(one) * self.pass_seconds(one) for one in dict.fromkeys(own)) for own in step.passes)
        problem = self.problem
        if images := ImageModel.of(config, problem.facts, problem.workload, BYTES[self.precision.compute]):
            examples = math.ceil(config.batch_size / problem.world_size)
            seconds += self._seconds([Work("products", flops=examples * images.flops_per_example)])
        if config.traits.extra_passes:
            seconds += config.traits.extra_passes * self._forward_seconds(step)
        if config.traits.rows == "prompts":
            seconds += self._sampling_seconds
            if config.rollout.kl:
                seconds += self._forward_seconds(step)
        passes = max(map(len, step.passes))
        return seconds + self.update_seconds(passes) + self._communication_seconds(passes)

    def _forward_seconds(self, step: Step) -> float:
        return max(sum(map(self.inference_seconds, own)) for own in step.passes)

    def inference_seconds(self, one: Pass) -> float:
        return self._seconds(self._work.inference(one))

    @cached_property
    def _sampling_seconds(self) -> float:
        """Of one rank in one step, if no sample ends early. The rewards' own time is unknown."""
        config = self.problem.config
        prompts = math.ceil(config.batch_size / self.problem.world_size)
        new_tokens = config.rollout.max_tokens
        return self.answering_seconds(prompts, config.sequences, self.problem.workload.longest - new_tokens, new_tokens)

    def answering_seconds(self, prompts: int, samples: int, prompt: int, new_tokens: int) -> float:
        """For so many `prompts` of `prompt` tokens each."""
        facts, execution = self.problem.facts, self.execution
        work = WorkModel(self.problem, self.precision, execution.uncompiled())
        prefill = work.inference(Pass(prompts * prompt, prompts, prompts * attended_values(facts, prompt), prompts))

        value_bytes = BYTES[self.precision.compute]
        length = cached_length(facts, prompt, new_tokens, samples)
        at_once = rows_that_fit(facts, value_bytes, length, execution.cache_bytes)
        batches = math.ceil(prompts * samples / at_once)
        rows = prompts * samples / batches
        cached = rows * (prompt + new_tokens / 2) * sum(2 * each.count * each.keys for each in facts.attention)
        still_quantized = max(1 - execution.dense_bytes / max(facts.quantizable * value_bytes, 1), 0)
        token = [Work("elementwise", bytes=cached * value_bytes)]
        # A CUDA graph is launched as one.
        is_graph = self._on_gpu and has_pages(facts) and not (facts.experts or facts.rope_threshold)
        for each in work.inference(Pass(rows, rows, 0, 1)):
            share = still_quantized if each.kind == "dequantizing" else 1
            launches = 0 if is_graph else share * each.launches
            token.append(Work(each.kind, share * each.flops, share * each.bytes, launches))
        return self._seconds(prefill) + batches * new_tokens * self._seconds(token)

    def _seconds(self, work: Iterable[Work]) -> float:
        rates = self._rates
        device = host = 0.0
        for each in work:
            device += self._device_seconds(each)
            if each.kind != "loops":
                host += each.launches * rates.launch_microseconds / 1e6
        # A GPU works while its host launches; a CPU does one and then the other.
        return max(device, host) if self._on_gpu else device + host

    def _device_seconds(self, work: Work) -> float:
        rates = self._rates
        if work.kind == "offloading":  # the copies are on the stream that computes
            return work.bytes / HOST_LINK
        if work.kind == "dequantizing":
            return (
                work.flops / (rates.nf4_gweights * 1e9) if rates.nf4_gweights else work.bytes / rates.memory_gbps / 1e9
            )
        if work.kind == "thin products" and self._on_gpu:  # a card waits for their traffic, which is counted apart
            return 0
        share = {"attention": rates.attention_share, "our grouped products": OUR_GROUPED_SHARE}.get(work.kind, 1)
        seconds = max(work.flops / (share * rates.tflops * 1e12), work.bytes / (rates.memory_gbps * 1e9))
        if work.kind == "loops":  # the host has just waited, so it is not ahead, and the card waits for each launch
            return max(seconds, work.launches * LOOP_MICROSECONDS / 1e6)
        return seconds

    def update_seconds(self, passes: int) -> float:
        """Of adding up the passes' gradients, and of the optimizer."""
        owned = self._trainable / (self.problem.world_size if self.precision.sharding.deepspeed else 1)
        on_host = self.precision.sharding.offloads and self._on_gpu
        bytes_per_second = self._rates.memory_gbps * 1e9
        adding = passes * owned * (BYTES[self.precision.compute] + 2 * BYTES[self.precision.gradients])
        return adding / bytes_per_second + _UPDATE_BYTES * owned / (HOST_LINK if on_host else bytes_per_second)

    def _communication_seconds(self, passes: int) -> float:
        """None of it is assumed to overlap with arithmetic."""
        problem, strategy = self.problem, self.precision.strategy
        gradients = self._trainable * BYTES[self.precision.gradients]
        sent: float = passes * gradients if SHARDING[strategy].deepspeed else 2 * gradients
        if SHARDING[strategy].weights:  # they are gathered for the forward pass, and again for the backward pass
            sent += passes * 2 * whole_weights_bytes(problem.facts, self.precision)
        link = self.rates.link_gbps * 1e9 if self._on_gpu else _CPU_LINK
        if problem.nodes > 1:
            link = min(link, _NETWORK)
        seconds = sent * (1 - 1 / problem.world_size) / link
        if SHARDING[strategy].offloads:
            seconds += sent / problem.world_size / HOST_LINK
        return seconds

    @cached_property
    def _rates(self) -> Rates:
        """A CPU's are timed on our own kernels, and need no correction."""
        return (
            sustained_rates(self.rates, self.problem.hardware.capability, self.shares) if self._on_gpu else self.rates
        )

    @cached_property
    def _work(self) -> WorkModel:
        return WorkModel(self.problem, self.precision, self.execution)

    @cached_property
    def _trainable(self) -> int:
        return trainable_parameters(self.problem.config, self.problem.facts, self.problem.workload.trained_tokens)

    @property
    def _on_gpu(self) -> bool:
        return self.problem.hardware.kind == "cuda"

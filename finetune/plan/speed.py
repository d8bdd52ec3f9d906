"""A step's time: the work of its passes over the device's rates, its update and its communication."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from finetune.data.packs import deal
from finetune.plan.flops import attended_values
from finetune.plan.hardware import Rates
from finetune.plan.precision import BYTES, Precision, shards_weights
from finetune.plan.problem import Problem
from finetune.plan.schema import Execution, Speed
from finetune.plan.sizes import whole_weights_bytes
from finetune.plan.work import Pass, Work, WorkModel

# Assumed: bytes a second between machines, between a card and its host, and between CPU ranks.
_NETWORK, _HOST_LINK, _CPU_LINK = 12e9, 12e9, 1e9
# Assumed: how much faster a card multiplies in 16 bits than in fp32.
FP32_PENALTY = 8
# For a CPU that has not been measured.
_CORE = Rates(tflops=0.05, memory_gbps=10, attention_share=0.5, launch_microseconds=12)


def rates_for(problem: Problem, precision: Precision) -> Rates | None:
    """Of one rank."""
    hardware = problem.hardware
    rates = problem.measure(precision.compute) if problem.measure else None
    if hardware.kind == "cpu":
        return (rates.scaled(1 / problem.local_ranks) if rates else None) or _CORE
    if rates is None and hardware.rates and precision.compute == "fp32":
        return hardware.rates.replace(tflops=hardware.rates.tflops / FP32_PENALTY)
    link = hardware.rates.link_gbps if hardware.rates else Rates.model_fields["link_gbps"].default
    return rates.replace(link_gbps=link) if rates else hardware.rates


@dataclass(frozen=True)
class SpeedModel:
    problem: Problem
    precision: Precision
    execution: Execution
    rates: Rates

    def estimate(self) -> Speed:
        steps = list(self._steps())
        tokens = sum(count for count, _ in steps)
        seconds = sum(self._step_seconds(shares) for _, shares in steps)
        # The first steps stand for the rest by the token, since their examples may be longer or shorter.
        workload, config = self.problem.workload, self.problem.config
        per_epoch, total = workload.steps(config)
        unmeasured = config.train.batch_size * config.sequences
        examples = workload.examples / per_epoch if workload.examples and per_epoch else unmeasured
        step_seconds = examples * workload.mean * seconds / tokens
        # The reference is taken once for each row, or for each step if the objective scores more rows in it.
        traits, first_epoch = config.traits, min((per_epoch or 1) / (total or 1), 1)
        forward = sum(self._forward_seconds(shares) for _, shares in steps)
        referred = (traits.reference_passes - traits.extra_passes) * first_epoch + traits.extra_passes
        whole = 1 + referred * forward / seconds
        return Speed(
            tokens_per_second=tokens / seconds / whole,
            step_seconds=step_seconds,
            hours=total * step_seconds * whole / 3600 if total and workload.examples else None,
            rates="measured" if self.rates.measured else "assumed",
        )

    def pass_seconds(self, one: Pass) -> float:
        layers, recomputed = self.problem.facts.layers, self.execution.recomputed_layers(int(one.tokens))
        parts = [
            (layers, self._counts.forward(one)),
            (recomputed * (2 if self._counts.is_sliced(one) else 1), self._counts.recomputation(one)),
            (layers, self._counts.backward(one)),
            (1, self._counts.head(one)),
            *self._counts.mixers(one, recomputed / layers),
        ]
        device = sum(count * self._seconds(work) for count, work in parts)
        launches = sum(count * work.launches for count, work in parts)
        return self.rates.with_launches(device, launches, self._counts.on_gpu)

    def _steps(self) -> Iterator[tuple[float, list[list[Pass]]]]:
        """The examples' own tokens, and each rank's passes."""
        problem, facts = self.problem, self.problem.facts
        for examples in problem.first_steps:
            shares = deal(examples, problem.world_size, self.execution.packing)
            yield sum(each.tokens for each in examples), [[Pass.of(pack, facts) for pack in own] for own in shares]
        if not problem.first_steps:
            length = max(problem.workload.mean, 1)
            batch = problem.config.train.batch_size * problem.config.sequences
            packing, share = self.execution.packing, math.ceil(batch / problem.world_size)
            each = max(int(packing.tokens // length), 1) if packing.together else 1
            counts = [min(each, share - start) for start in range(0, share, each)]
            supervised, attended = length * problem.workload.supervised_share, attended_values(facts, length)
            yield batch * length, [[Pass(n * length, n * supervised, n * attended, n) for n in counts]]

    def _step_seconds(self, shares: list[list[Pass]]) -> float:
        slowest = max(sum(map(self.pass_seconds, own)) for own in shares)
        if extra := self.problem.config.traits.extra_passes:
            slowest += extra * self._forward_seconds(shares)
        if self.problem.config.traits.rows == "prompts":
            slowest += self._sampling_seconds + bool(self.problem.config.rollout.kl) * self._forward_seconds(shares)
        return slowest + self._update_seconds + self._communication_seconds(max(map(len, shares)))

    @cached_property
    def _sampling_seconds(self) -> float:
        """Of one rank in one step, if no sample ends early. The rewards' own time is unknown."""
        config, facts, length = self.problem.config, self.problem.facts, self.problem.workload.longest
        prompts, new = math.ceil(config.train.batch_size / self.problem.world_size), config.rollout.max_tokens
        waves = math.ceil(prompts * config.sequences * length / self.execution.cache_tokens)
        rows, seen = prompts * config.sequences / waves, length - new / 2
        token = Pass(rows, rows, 0, 1)
        work, kept_dense = (
            self._counts.forward(token),
            self.execution.dense_bytes / (facts.quantizable * self._counts.element_bytes),
        )
        cache = rows * seen * sum(2 * each.count * each.keys for each in facts.attention) / facts.layers
        work = work._replace(traffic=work.traffic - kept_dense * self._counts.dequantizing + cache)
        device = facts.layers * self._seconds(work) + self._seconds(self._counts.head(token)) / 2
        decoding = waves * new * self.rates.with_launches(device, facts.layers * work.launches, self._counts.on_gpu)
        prompt = length - new
        return decoding + self._forward_seconds(
            [[Pass(prompts * prompt, prompts, prompts * attended_values(facts, prompt), prompts)]]
        )

    def _forward_seconds(self, shares: list[list[Pass]]) -> float:
        """Of the slowest rank's passes, with no gradient. The head then does about half of its work."""

        def seconds(one: Pass) -> float:
            parts = [
                (self.problem.facts.layers, self._counts.forward(one)),
                (0.5, self._counts.head(one)),
                *[*self._counts.mixers(one, 0)][:1],
            ]
            device = sum(count * self._seconds(work) for count, work in parts)
            return self.rates.with_launches(
                device, sum(count * work.launches for count, work in parts), self._counts.on_gpu
            )

        return max(sum(map(seconds, own)) for own in shares)

    def _seconds(self, work: Work) -> float:
        rates, bytes_per_second = self.rates, self.rates.memory_gbps * 1e9
        flops_per_second = rates.tflops * 1e12
        # Each expert sees few tokens, so its products may wait for memory while the others do not.
        of_flops, of_weights = self._counts.expert_shares if work.in_block else (0, 0)
        products = sum(
            max(
                flops * work.flops / flops_per_second,
                weights * work.weights * self._counts.element_bytes / bytes_per_second,
            )
            for flops, weights in ((of_flops, of_weights), (1 - of_flops, 1 - of_weights))
        )
        attention = work.attention / (rates.attention_share * flops_per_second)
        thin = 0 if self._counts.on_gpu else work.thin_flops / flops_per_second
        return products + attention + thin + work.traffic * self._counts.element_bytes / bytes_per_second

    @cached_property
    def _counts(self) -> WorkModel:
        return WorkModel(self.problem, self.precision, self.execution, self.rates)

    @cached_property
    def _update_seconds(self) -> float:
        """The norm, AdamW's three states and the cleared gradient are 42 bytes of traffic for each value."""
        owned = self._counts.trainable / (
            1 if self.precision.strategy in ("single", "ddp") else self.problem.world_size
        )
        on_host = self.precision.strategy == "zero3_offload" and self._counts.on_gpu
        return 42 * owned / (_HOST_LINK if on_host else self.rates.memory_gbps * 1e9)

    def _communication_seconds(self, passes: int) -> float:
        """None of it is assumed to overlap with arithmetic."""
        problem, strategy = self.problem, self.precision.strategy
        gradients = self._counts.trainable * BYTES[self.precision.gradients]
        weights = 2 * whole_weights_bytes(problem.facts, self.precision) * shards_weights(strategy)
        sent = 2 * gradients if strategy == "ddp" else passes * (gradients + weights)
        link = self.rates.link_gbps * 1e9 if self._counts.on_gpu else _CPU_LINK
        link = min(link, _NETWORK) if problem.nodes > 1 else link
        offloaded = sent / problem.world_size / _HOST_LINK * (strategy == "zero3_offload")
        return sent * (1 - 1 / problem.world_size) / link + offloaded

"""A step's time from shapes: its arithmetic, its memory traffic and its launches, over the device's rates.

The counts follow the kernels in `model/kernels/`, and tests/bench/test_virtual_card.py holds them against a trace.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from finetune.data.packs import Pack, deal
from finetune.plan.facts import SIBLINGS, Facts, Linear
from finetune.plan.flops import attended_in, attended_values
from finetune.plan.hardware import Rates
from finetune.plan.precision import BYTES, Precision, shards_weights
from finetune.plan.problem import Problem
from finetune.plan.recurrence import ScanCost, scan_cost
from finetune.plan.schema import Execution, Speed
from finetune.plan.sizes import NF4_BYTES, whole_weights_bytes
from finetune.plan.targets import active_adapter_values, lora_targets, trainable_parameters

# Assumed: bytes a second between machines, between a card and its host, and between CPU ranks.
_NETWORK, _HOST_LINK, _CPU_LINK = 12e9, 12e9, 1e9
# Assumed: how much faster a card multiplies in 16 bits than in fp32.
FP32_PENALTY = 8
# For a CPU that has not been measured.
_CORE = Rates(tflops=0.05, memory_gbps=10, attention_share=0.5, launch_microseconds=12)


class Pass(NamedTuple):
    tokens: float
    supervised: float
    attended: float
    """As `attended_values` counts them."""
    examples: int

    @classmethod
    def of(cls, pack: Pack, facts: Facts) -> Pass:
        return cls(len(pack.ids), len(pack.targets), attended_in(pack, facts), len(pack.segments))


class Work(NamedTuple):
    """One direction of one layer, or the head."""

    flops: float = 0
    """Of the products with the model's weights."""
    weights: float = 0
    """Elements that those products read."""
    attention: float = 0
    thin_flops: float = 0
    """Of LoRA's products. A GPU waits for their traffic, and a CPU for their arithmetic."""
    traffic: float = 0
    """Elements that all other kernels read and write."""
    launches: float = 0
    in_block: bool = True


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
            (layers, self._forward(one)),
            (recomputed * (2 if self._is_sliced(one) else 1), self._recomputation(one)),
            (layers, self._backward(one)),
            (1, self._head(one)),
            *self._mixers(one, recomputed / layers),
        ]
        device = sum(count * self._seconds(work) for count, work in parts)
        launches = sum(count * work.launches for count, work in parts)
        return self.rates.with_launches(device, launches, self._on_gpu)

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
        work, kept_dense = self._forward(token), self.execution.dense_bytes / (facts.quantizable * self._bytes)
        cache = rows * seen * sum(2 * each.count * each.keys for each in facts.attention) / facts.layers
        work = work._replace(traffic=work.traffic - kept_dense * self._dequantizing + cache)
        device = facts.layers * self._seconds(work) + self._seconds(self._head(token)) / 2
        decoding = waves * new * self.rates.with_launches(device, facts.layers * work.launches, self._on_gpu)
        prompt = length - new
        return decoding + self._forward_seconds(
            [[Pass(prompts * prompt, prompts, prompts * attended_values(facts, prompt), prompts)]]
        )

    def _forward_seconds(self, shares: list[list[Pass]]) -> float:
        """Of the slowest rank's passes, with no gradient. The head then does about half of its work."""

        def seconds(one: Pass) -> float:
            parts = [
                (self.problem.facts.layers, self._forward(one)),
                (0.5, self._head(one)),
                *[*self._mixers(one, 0)][:1],
            ]
            device = sum(count * self._seconds(work) for count, work in parts)
            return self.rates.with_launches(device, sum(count * work.launches for count, work in parts), self._on_gpu)

        return max(sum(map(seconds, own)) for own in shares)

    def _seconds(self, work: Work) -> float:
        rates, bytes_per_second = self.rates, self.rates.memory_gbps * 1e9
        flops_per_second = rates.tflops * 1e12
        # Each expert sees few tokens, so its products may wait for memory while the others do not.
        of_flops, of_weights = self._expert_shares if work.in_block else (0, 0)
        products = sum(
            max(flops * work.flops / flops_per_second, weights * work.weights * self._bytes / bytes_per_second)
            for flops, weights in ((of_flops, of_weights), (1 - of_flops, 1 - of_weights))
        )
        attention = work.attention / (rates.attention_share * flops_per_second)
        thin = 0 if self._on_gpu else work.thin_flops / flops_per_second
        return products + attention + thin + work.traffic * self._bytes / bytes_per_second

    # The work of a layer. Each term of a traffic is the tensors that its kernels read and write, by their width.

    def _forward(self, one: Pass) -> Work:
        norms = self._by("residual_norm", 9, 10 if self._on_gpu else 20) * self._hidden + self._other_norms(2, 18)
        rotary = self._by("rotary", 2, 10) * self._rotated
        mlp = self._by("gated_mlp", 3, 2 + 3 * self.problem.facts.gated) * self._mlp_width + 7 * self._routed
        mlp += 4 * self._further_activations + self._expert_lora(1, 3)
        lora = self._lora_inputs + self._by("shared_lora", 1, 2) * self._lora_outputs
        launches = (
            self._by("residual_norm", 3, 4) + self._by("rotary", 2, 10) + self._by("gated_mlp", 1, 2)
            + self._linear_launches + self._by("shared_lora", 1.9, 2) * self._lora_count + self._attention_launches(one)
        )  # fmt: skip
        return Work(
            flops=2 * one.tokens * self._active,
            weights=self._weights,
            attention=4 * one.attended / self.problem.facts.layers,
            thin_flops=2 * one.tokens * self._adapters,
            traffic=one.tokens * (norms + rotary + mlp + lora) + self._dequantizing,
            launches=launches,
        )

    def _recomputation(self, one: Pass) -> Work:
        """The fused MLP does not repeat its down projection, unless a norm follows it."""
        ends_block = self.problem.facts.norm_widths.count(self._hidden) <= 2
        whole, skipped = self._forward(one), self._by("gated_mlp", self._hidden * self._mlp_width, 0) * ends_block
        return whole._replace(
            flops=whole.flops - 2 * one.tokens * skipped,
            weights=whole.weights - skipped,
            traffic=whole.traffic - self._dequantizing * skipped / self._weights,
        )

    def _backward(self, one: Pass) -> Work:
        products = 2 if self._full else 1
        norms = self._by("residual_norm", 8, 12 if self._on_gpu else 20) * self._hidden + self._other_norms(3, 40)
        rotary = self._by("rotary", 2, 15) * self._rotated
        mlp = self._by("gated_mlp", 6, 3 + 6 * self.problem.facts.gated) * self._mlp_width + 13 * self._routed
        mlp += 10 * self._further_activations + self._expert_lora(4, 1)
        lora = 2 * self._lora_outputs + self._by("shared_lora", 2, 3) * self._lora_inputs
        joined = self._by("shared_lora", 0, 9) * self._hidden  # the gradients of layers with one input
        accumulated = self._trainable / self.problem.facts.layers * (self._bytes + 8) / self._bytes
        launches = (
            self._by("residual_norm", 2, 4) + self._by("rotary", 2, 18) + self._by("gated_mlp", 1, 3)
            + self._linear_launches + self._by("shared_lora", 3.6, 8.4) * self._lora_count
            + self._by("accumulate", 0, 1) * self._lora_count + 2 * self._full * self._linear_launches
            + 2 * self._attention_launches(one)
        )  # fmt: skip
        return Work(
            flops=2 * products * one.tokens * self._active,
            weights=products * self._weights,
            attention=10 * one.attended / self.problem.facts.layers,
            thin_flops=4 * one.tokens * self._adapters,
            traffic=one.tokens * (norms + rotary + mlp + lora + joined) + self._dequantizing + accumulated,
            launches=launches,
        )

    def _mixers(self, one: Pass, recomputed: float) -> Iterator[tuple[float, Work]]:
        """The convolution, the scan and its gated norm, as plain PyTorch runs them. `recomputed` is a share."""
        if mixers := self.problem.facts.mixers:
            scan: ScanCost = scan_cost(mixers, one.tokens, one.tokens / one.examples)
            forward = one.tokens * (10 * mixers.channels + 34 * mixers.values) + scan.forward_bytes / self._bytes
            backward = one.tokens * (22 * mixers.channels + 60 * mixers.values) + scan.backward_bytes / self._bytes
            yield mixers.count * (1 + recomputed), Work(traffic=forward, launches=25 + scan.launches)
            yield mixers.count, Work(traffic=backward, launches=40 + 3 * scan.launches)

    def _head(self, one: Pass) -> Work:
        facts, chunks = self.problem.facts, math.ceil(one.supervised / self.execution.head_rows)
        trains = self._full or self.problem.workload.trained_tokens > 0
        # The plain softmax passes over an fp32 copy of the logits.
        softmax = self._by("softmax", 2, (2 * self._bytes + 24) / self._bytes if self._bytes == 2 else 4)
        softmax += self._by("softmax", 0, 64 / self._bytes) * facts.caps_logits
        accumulated = trains * (chunks + 4) * facts.embedding * (self._bytes + 8) / self._bytes
        return Work(
            flops=2 * (2 + trains) * one.supervised * facts.embedding,
            weights=(2 + trains) * chunks * facts.embedding,
            traffic=softmax * one.supervised * facts.vocabulary + accumulated + 20 * one.tokens * self._hidden,
            launches=40 + chunks * self._by("softmax", 5, 12),
            in_block=False,
        )

    def _attention_launches(self, one: Pass) -> float:
        if self.execution.attention == "tiled":
            return 6 * (one.tokens / 128 + one.examples / 2)
        return 3 * one.examples if self.execution.attention == "sdpa" else 1

    # The work of a step.

    @cached_property
    def _update_seconds(self) -> float:
        """The norm, AdamW's three states and the cleared gradient are 42 bytes of traffic for each value."""
        owned = self._trainable / (1 if self.precision.strategy in ("single", "ddp") else self.problem.world_size)
        on_host = self.precision.strategy == "zero3_offload" and self._on_gpu
        return 42 * owned / (_HOST_LINK if on_host else self.rates.memory_gbps * 1e9)

    def _communication_seconds(self, passes: int) -> float:
        """None of it is assumed to overlap with arithmetic."""
        problem, strategy = self.problem, self.precision.strategy
        gradients = self._trainable * BYTES[self.precision.gradients]
        weights = 2 * whole_weights_bytes(problem.facts, self.precision) * shards_weights(strategy)
        sent = 2 * gradients if strategy == "ddp" else passes * (gradients + weights)
        link = self.rates.link_gbps * 1e9 if self._on_gpu else _CPU_LINK
        link = min(link, _NETWORK) if problem.nodes > 1 else link
        offloaded = sent / problem.world_size / _HOST_LINK * (strategy == "zero3_offload")
        return sent * (1 - 1 / problem.world_size) / link + offloaded

    # Sizes, for one layer.

    def _by(self, kernel: str, fused: float, plain: float) -> float:
        return fused if kernel in self.execution.kernels else plain

    def _other_norms(self, lean: float, written_out: float) -> float:
        """The traffic of norms beyond a block's usual two, and of any that runs as its own Python code."""
        facts, widths = self.problem.facts, sum(self.problem.facts.norm_widths)
        return lean * max(widths - 2 * self._hidden, 0) + (0 if facts.lean_norms else written_out * widths)

    def _expert_lora(self, reads: float, writes: float) -> float:
        """The traffic of adapted experts' thin products, by their inputs and their outputs."""
        facts, experts = self.problem.facts, lora_targets(self.problem.config, self.problem.facts).experts
        widths = sum(each.count * (reads * each.inputs + writes * each.outputs) for each in experts)
        return facts.experts_per_token * widths / facts.layers

    def _is_sliced(self, one: Pass) -> bool:
        return one.tokens > (self.execution.mlp_slice or math.inf)

    @cached_property
    def _expert_shares(self) -> tuple[float, float]:
        """Of a block's arithmetic, and of its weights."""
        facts = self.problem.facts
        active = facts.fused_experts * facts.experts_per_token / max(facts.experts, 1)
        return active / max(facts.active_in_blocks, 1), facts.fused_experts / max(facts.quantizable, 1)

    @cached_property
    def _dequantizing(self) -> float:
        method = self.precision.method
        if method == "qlora" and self.rates.nf4_gweights:  # a CPU is bound by the arithmetic of it
            return self._weights / self.rates.nf4_gweights * self.rates.memory_gbps / self._bytes
        return self._weights * {"qlora": 1 + (NF4_BYTES + 0.25) / self._bytes, "lora8bit": 3 + 1 / self._bytes}.get(
            method, 0
        )

    @cached_property
    def _linear_launches(self) -> float:
        facts = self.problem.facts
        products = sum(linear.count for linear in facts.linears) / facts.layers + 2 * bool(facts.fused_experts)
        return products * (4 if self.precision.method in ("qlora", "lora8bit") else 1) + 25 * bool(facts.experts)

    @cached_property
    def _lora_inputs(self) -> float:
        """Layers that share their A product read their input once."""
        shared = "shared_lora" in self.execution.kernels
        counts = Counter[str]()
        for target in self._targets:
            counts[target.name.rpartition(".")[2]] += target.count
        groups = ([counts[name] for name in group] for group in SIBLINGS)
        repeats = sum(sum(group) - max(group) for group in groups) if shared else 0
        inputs = sum(each.count * each.inputs for each in self._targets)
        return (inputs - repeats * self._hidden) / self.problem.facts.layers

    @cached_property
    def _lora_outputs(self) -> float:
        return sum(each.count * each.outputs for each in self._targets) / self.problem.facts.layers

    @cached_property
    def _lora_count(self) -> float:
        return sum(each.count for each in self._targets) / self.problem.facts.layers

    @cached_property
    def _targets(self) -> tuple[Linear, ...]:
        return lora_targets(self.problem.config, self.problem.facts).linears

    @cached_property
    def _trainable(self) -> int:
        return trainable_parameters(self.problem.config, self.problem.facts, self.problem.workload.trained_tokens)

    @cached_property
    def _adapters(self) -> float:
        return (active_adapter_values(self.problem.config, self.problem.facts) or 0) / self.problem.facts.layers

    @cached_property
    def _active(self) -> float:
        return self.problem.facts.active_in_blocks / self.problem.facts.layers

    @cached_property
    def _weights(self) -> float:
        return max(self.problem.facts.quantizable / self.problem.facts.layers, 1)

    @property
    def _hidden(self) -> int:
        return self.problem.facts.hidden

    @cached_property
    def _rotated(self) -> float:
        facts = self.problem.facts
        widths = (each.count * (each.queries + (0 if each.shares_kv else each.keys)) for each in facts.attention)
        return 0 if facts.learned_positions else sum(widths) / facts.layers

    @property
    def _mlp_width(self) -> int:
        return self.problem.facts.active_mlp_width

    @property
    def _further_activations(self) -> int:
        """Values of the steps that an expert's activation takes beyond one."""
        facts = self.problem.facts
        return (facts.activation_tensors - 1) * self._mlp_width if facts.experts else 0

    @property
    def _routed(self) -> int:
        return self.problem.facts.experts_per_token * self._hidden

    @property
    def _bytes(self) -> int:
        return BYTES[self.precision.compute]

    @property
    def _full(self) -> bool:
        return self.precision.method == "full"

    @property
    def _on_gpu(self) -> bool:
        return self.problem.hardware.kind == "cuda"

"""What a pass does, from shapes: its arithmetic, its memory traffic and its launches.

The counts follow the kernels in `model/kernels/`, and tests/bench/test_virtual_card.py holds them against a trace.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from finetune.data.packs import Pack
from finetune.plan.facts import SIBLINGS, Facts, Linear
from finetune.plan.flops import attended_in
from finetune.plan.hardware import Rates
from finetune.plan.precision import BYTES, Precision
from finetune.plan.problem import Problem
from finetune.plan.recurrence import ScanCost, scan_cost
from finetune.plan.schema import Execution
from finetune.plan.sizes import NF4_BYTES
from finetune.plan.targets import active_adapter_values, lora_targets, trainable_parameters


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


@dataclass(frozen=True)
class WorkModel:
    problem: Problem
    precision: Precision
    execution: Execution
    rates: Rates

    # The work of a layer. Each term of a traffic is the tensors that its kernels read and write, by their width.

    def forward(self, one: Pass) -> Work:
        norms = self._by("residual_norm", 9, 10 if self.on_gpu else 20) * self._hidden + self._other_norms(2, 18)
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
            traffic=one.tokens * (norms + rotary + mlp + lora) + self.dequantizing,
            launches=launches,
        )

    def recomputation(self, one: Pass) -> Work:
        """The fused MLP does not repeat its down projection, unless a norm follows it."""
        ends_block = self.problem.facts.norm_widths.count(self._hidden) <= 2
        whole, skipped = self.forward(one), self._by("gated_mlp", self._hidden * self._mlp_width, 0) * ends_block
        return whole._replace(
            flops=whole.flops - 2 * one.tokens * skipped,
            weights=whole.weights - skipped,
            traffic=whole.traffic - self.dequantizing * skipped / self._weights,
        )

    def backward(self, one: Pass) -> Work:
        products = 2 if self._full else 1
        norms = self._by("residual_norm", 8, 12 if self.on_gpu else 20) * self._hidden + self._other_norms(3, 40)
        rotary = self._by("rotary", 2, 15) * self._rotated
        mlp = self._by("gated_mlp", 6, 3 + 6 * self.problem.facts.gated) * self._mlp_width + 13 * self._routed
        mlp += 10 * self._further_activations + self._expert_lora(4, 1)
        lora = 2 * self._lora_outputs + self._by("shared_lora", 2, 3) * self._lora_inputs
        joined = self._by("shared_lora", 0, 9) * self._hidden  # the gradients of layers with one input
        accumulated = self.trainable / self.problem.facts.layers * (self.element_bytes + 8) / self.element_bytes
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
            traffic=one.tokens * (norms + rotary + mlp + lora + joined) + self.dequantizing + accumulated,
            launches=launches,
        )

    def mixers(self, one: Pass, recomputed: float) -> Iterator[tuple[float, Work]]:
        """The convolution, the scan and its gated norm, as plain PyTorch runs them. `recomputed` is a share."""
        if mixers := self.problem.facts.mixers:
            scan: ScanCost = scan_cost(mixers, one.tokens, one.tokens / one.examples)
            forward = one.tokens * (10 * mixers.channels + 34 * mixers.values) + scan.forward_bytes / self.element_bytes
            backward = (
                one.tokens * (22 * mixers.channels + 60 * mixers.values) + scan.backward_bytes / self.element_bytes
            )
            yield mixers.count * (1 + recomputed), Work(traffic=forward, launches=25 + scan.launches)
            yield mixers.count, Work(traffic=backward, launches=40 + 3 * scan.launches)

    def head(self, one: Pass) -> Work:
        facts, chunks = self.problem.facts, math.ceil(one.supervised / self.execution.head_rows)
        trains = self._full or self.problem.workload.trained_tokens > 0
        # The plain softmax passes over an fp32 copy of the logits.
        softmax = self._by(
            "softmax", 2, (2 * self.element_bytes + 24) / self.element_bytes if self.element_bytes == 2 else 4
        )
        softmax += self._by("softmax", 0, 64 / self.element_bytes) * facts.caps_logits
        accumulated = trains * (chunks + 4) * facts.embedding * (self.element_bytes + 8) / self.element_bytes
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

    def is_sliced(self, one: Pass) -> bool:
        return one.tokens > (self.execution.mlp_slice or math.inf)

    @cached_property
    def expert_shares(self) -> tuple[float, float]:
        """Of a block's arithmetic, and of its weights."""
        facts = self.problem.facts
        active = facts.fused_experts * facts.experts_per_token / max(facts.experts, 1)
        return active / max(facts.active_in_blocks, 1), facts.fused_experts / max(facts.quantizable, 1)

    @cached_property
    def dequantizing(self) -> float:
        method = self.precision.method
        if method == "qlora" and self.rates.nf4_gweights:  # a CPU is bound by the arithmetic of it
            return self._weights / self.rates.nf4_gweights * self.rates.memory_gbps / self.element_bytes
        return self._weights * {
            "qlora": 1 + (NF4_BYTES + 0.25) / self.element_bytes,
            "lora8bit": 3 + 1 / self.element_bytes,
        }.get(method, 0)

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
    def trainable(self) -> int:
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
    def element_bytes(self) -> int:
        return BYTES[self.precision.compute]

    @property
    def _full(self) -> bool:
        return self.precision.method == "full"

    @property
    def on_gpu(self) -> bool:
        return self.problem.hardware.kind == "cuda"

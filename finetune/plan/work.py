"""What a pass does, from shapes: its arithmetic, its memory traffic and its launches.

The counts follow the kernels in `model/kernels/`, and tests/gpu/test_virtual_card.py holds them against a trace.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from finetune.data.packs import Pack
from finetune.plan.facts import Facts
from finetune.plan.kernels import FLASH_KERNELS, has_grouped_kernel, scan_cost
from finetune.plan.precision import BYTES, Precision
from finetune.plan.problem import Problem
from finetune.plan.schema import Execution
from finetune.plan.targets import active_adapter_values, lora_targets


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
    """Kernels of one kind. They take as long as their arithmetic or their traffic, whichever is slower."""

    kind: str
    flops: float = 0
    bytes: float = 0
    launches: float = 0


class _Cost(NamedTuple):
    """How often a layer's kernels read or write a tensor of some width, and how many kernels those are."""

    forward: float
    backward: float
    launches: float = 0
    """Forward. The backward pass has about twice as many."""


# For each kernel: its cost when it is fused, and when it is not.
_NORM = {True: _Cost(4.5, 4, 1.5), False: _Cost(5, 6, 2)}
_WRITTEN_OUT_NORM = _Cost(20, 40, 8)
_ROTARY = {True: _Cost(2, 2, 2), False: _Cost(10, 15, 10)}
_MLP = {True: _Cost(3, 6, 1), False: _Cost(5, 9, 2)}
_FURTHER_ACTIVATION = _Cost(4, 10, 2)
_ROUTED_ROWS = {True: _Cost(4, 4, 20), False: _Cost(7, 13, 25)}
_EXPERT_LORA = {True: _Cost(2, 3, 8), False: _Cost(2.5, 3, 8)}
_LORA = {True: _Cost(0.85, 1.7, 2), False: _Cost(1.5, 3, 3)}
_CONVOLUTION = _Cost(10, 22, 15)
_GATED_NORM = {True: _Cost(3, 5, 1), False: _Cost(34, 60, 10)}
# Assumed: fla's and mamba-ssm's kernels keep a chunk's scores out of memory.
_CUDA_SCAN = _Cost(16, 40, 6)


@dataclass(frozen=True)
class WorkModel:
    problem: Problem
    precision: Precision
    execution: Execution

    def training(self, one: Pass) -> list[Work]:
        """Forward, recomputed and backward."""
        recomputed = self.execution.recomputed_layers(int(one.tokens)) / self._facts.layers
        return list(self._work(one, recomputed, backward=1))

    def inference(self, one: Pass) -> list[Work]:
        return list(self._work(one, recomputed=0, backward=0))

    def _work(self, one: Pass, recomputed: float, backward: int) -> Iterator[Work]:
        """`recomputed` and `backward` are how often the whole stack of layers runs in those ways."""
        yield from self._mixing(one, recomputed, backward)
        slices = math.ceil(one.tokens / (self.execution.mlp_slice or one.tokens)) if recomputed else 1
        if slices > 1:  # each is recomputed once more, and adds its own gradient to the others'
            recomputed *= 2
            if self._is_full:
                yield Work("elementwise", bytes=3 * slices * self._facts.quantizable * self._bytes)
        yield from self._dense_layers(one, slices, recomputed, backward)
        if self._facts.fused_experts:
            yield from self._experts(one, slices, recomputed, backward)
        for cost, width, count in self._elementwise:
            passes = cost.forward * (1 + recomputed) + cost.backward * backward
            launches = cost.launches * count * (1 + recomputed + 2 * backward)
            yield Work("elementwise", bytes=passes * one.tokens * width * self._bytes, launches=launches)
        adapters = active_adapter_values(self.problem.config, self._facts) or 0
        yield Work("thin products", flops=2 * one.tokens * adapters * (1 + recomputed + 2 * backward))
        yield from self._head(one, backward)
        if self.execution.offload_activations and backward:
            inputs = min(recomputed, 1) * self._facts.layers * one.tokens * self._facts.hidden
            yield Work("offloading", bytes=2 * inputs * self._bytes)

    def _dense_layers(self, one: Pass, slices: int, recomputed: float, backward: int) -> Iterator[Work]:
        facts = self._facts
        weights = facts.quantizable - facts.fused_experts
        active = facts.active_in_blocks - self._active_experts
        runs = 1 + recomputed + backward * (1 + self._is_full)
        if self._uses("gated_mlp") and self._ends_with_mlp:  # its down projection is not repeated
            runs -= recomputed * facts.layers * facts.hidden * facts.mlp_width / weights
        launches = runs * sum(linear.count for linear in facts.linears)
        if not facts.experts:  # each slice reads the MLP's weights anew
            weights += (slices - 1) * (2 + facts.gated) * facts.layers * facts.hidden * facts.mlp_width
            launches += (slices - 1) * (2 + facts.gated) * facts.layers * runs
        yield Work("products", 2 * one.tokens * active * runs, weights * runs * self._bytes, launches)
        if self._is_quantized:
            yield self._dequantizing(weights * runs, launches)

    def _experts(self, one: Pass, slices: int, recomputed: float, backward: int) -> Iterator[Work]:
        facts = self._facts
        tensors = sum(tensor.count for tensor in facts.expert_tensors)
        runs = 1 + recomputed + backward * (1 + self._is_full)
        if self._uses("fused_experts") and self._ends_with_mlp and not facts.shared_mlp_width:
            runs -= recomputed / 3  # the down projection
        rows = (
            one.tokens * facts.experts_per_token * sum(t.count * (t.inputs + t.outputs) for t in facts.expert_tensors)
        )
        flops = 2 * one.tokens * self._active_experts * runs
        traffic = (facts.fused_experts * slices + rows) * runs * self._bytes
        launches = tensors * slices * runs
        if self._uses("grouped_product"):
            yield Work("our grouped products", flops, traffic, launches)
        elif has_grouped_kernel(self.problem.hardware, self.precision) or self.problem.hardware.kind == "cpu":
            yield Work("products", flops, traffic, launches)
        else:
            adapted = sum(tensor.count for tensor in lora_targets(self.problem.config, facts).experts)
            yield Work("loops", flops, traffic, launches * facts.experts)
            yield Work("loops", launches=adapted * slices * (2 + 2 * recomputed + 4 * backward) * facts.experts)
        if self._is_quantized:  # a recomputed layer hands its dense weights to its backward pass
            times = slices * (1 + max(backward, recomputed))
            yield self._dequantizing(facts.fused_experts * times, tensors * times)

    def _dequantizing(self, weights: float, tensors: float) -> Work:
        if self.precision.method == "qlora":
            return Work("dequantizing", weights, weights * (self._bytes + 0.75), 3 * tensors)
        return Work("elementwise", bytes=weights * (3 * self._bytes + 1), launches=3 * tensors)

    def _mixing(self, one: Pass, recomputed: float, backward: int) -> Iterator[Work]:
        """Attention, whose backward pass has 2.5 times the arithmetic, and the scans."""
        facts, execution = self._facts, self.execution
        again = 0 if execution.keep_attention else recomputed
        runs = 1 + 2.5 * backward + (again if execution.attention in FLASH_KERNELS else recomputed)
        calls = {"tiled": 6 * (one.tokens / 128 + one.examples / 2), "sdpa": 3 * one.examples}
        layers = sum(each.count for each in facts.attention)
        yield Work("attention", 4 * one.attended * runs, launches=runs * layers * calls.get(execution.attention, 1))
        if facts.mixers and not self._has_cuda_scan:
            scan = scan_cost(facts.mixers, one.tokens, one.tokens / one.examples)
            traffic = scan.forward_bytes * (1 + again) + scan.backward_bytes * backward
            launches = scan.launches * (1 + again + 3 * backward)
            yield Work("elementwise", bytes=facts.mixers.count * traffic, launches=facts.mixers.count * launches)

    def _head(self, one: Pass, backward: int) -> Iterator[Work]:
        facts = self._facts
        chunks = math.ceil(one.supervised / self.execution.head_rows)
        trains = backward and (self._is_full or self.problem.workload.trained_tokens > 0)
        products = 1 + backward + trains
        weights = products * chunks * facts.embedding * self._bytes
        yield Work("products", 2 * products * one.supervised * facts.embedding, weights, products * chunks)
        logit_bytes = 2 * self._bytes
        if not self._uses("softmax"):  # it passes over an fp32 copy of the logits
            logit_bytes += 24 + 64 * facts.caps_logits
        traffic = logit_bytes * one.supervised * facts.vocabulary + 20 * one.tokens * facts.hidden * self._bytes
        if trains:  # each chunk's gradient is added to an fp32 sum
            traffic += (chunks + 4) * facts.embedding * (self._bytes + 8)
        yield Work("elementwise", bytes=traffic, launches=40 + 8 * chunks)

    @cached_property
    def _elementwise(self) -> list[tuple[_Cost, float, float]]:
        """Each cost, with the values for each token that it applies to and its number of uses, over all layers."""
        facts, layers, uses = self._facts, self._facts.layers, self._uses
        norm = _NORM[uses("residual_norm") or uses("fused_norm")]
        if not (facts.lean_norms or uses("fused_norm")):
            norm = _WRITTEN_OUT_NORM
        is_mlp_fused = uses("gated_mlp") or uses("fused_experts")
        linears, experts = lora_targets(self.problem.config, facts)
        lora_width = sum(each.count * (each.inputs + each.outputs) for each in linears)
        costs: list[tuple[_Cost, float, float]] = [
            (norm, layers * sum(facts.norm_widths), layers * len(facts.norm_widths)),
            (_MLP[is_mlp_fused], layers * facts.active_mlp_width, layers),
            (_LORA[uses("shared_lora")], lora_width, sum(each.count for each in linears)),
        ]
        if not facts.learned_positions:
            costs += [(_ROTARY[uses("rotary")], a.count * (a.queries + a.keys), a.count) for a in facts.attention]
        if facts.experts:
            routed = facts.experts_per_token * layers * facts.hidden
            adapted = facts.experts_per_token * sum(each.count * (each.inputs + each.outputs) for each in experts)
            costs.append((_ROUTED_ROWS[is_mlp_fused], routed, layers))
            costs.append((_EXPERT_LORA[is_mlp_fused], adapted, sum(each.count for each in experts)))
        if facts.experts and not is_mlp_fused:
            steps = layers * (facts.activation_tensors - 1)
            costs.append((_FURTHER_ACTIVATION, steps * facts.active_mlp_width, steps))
        if mixers := facts.mixers:
            costs.append((_CONVOLUTION, mixers.count * mixers.channels, mixers.count))
            costs.append((_GATED_NORM[uses("fused_norm")], mixers.count * mixers.values, mixers.count))
            if self._has_cuda_scan:
                costs.append((_CUDA_SCAN, mixers.count * mixers.values, mixers.count))
        return costs

    def _uses(self, kernel: str) -> bool:
        return kernel in self.execution.kernels

    @property
    def _has_cuda_scan(self) -> bool:
        return self._uses("fla") or self._uses("mamba_ssm")

    @property
    def _ends_with_mlp(self) -> bool:
        """If a norm follows it, recomputation needs its output."""
        return self._facts.norm_widths.count(self._facts.hidden) <= 2

    @property
    def _active_experts(self) -> float:
        return self._facts.fused_experts * self._facts.experts_per_token / max(self._facts.experts, 1)

    @property
    def _facts(self) -> Facts:
        return self.problem.facts

    @property
    def _bytes(self) -> int:
        return BYTES[self.precision.compute]

    @property
    def _is_full(self) -> bool:
        return self.precision.method == "full"

    @property
    def _is_quantized(self) -> bool:
        return self.precision.method in ("qlora", "lora8bit")


# The arithmetic that a pass needs: no padding, no recomputation, no gradient for a frozen weight.


def step_flops(facts: Facts, adapters: int | None, tokens: float, attended: float, supervised: float) -> float:
    """`adapters` is how many of their values multiply a token, or None when all weights train. Scans are left out."""
    products = 3 if adapters is None else 2  # forward, input gradient, and weight gradient if it trains
    blocks = 2 * tokens * (products * facts.active_in_blocks + 3 * (adapters or 0))
    return blocks + 12 * attended + 2 * products * supervised * facts.embedding


def attended_pairs(length: float, window: int | None) -> float:
    """In one causal sequence."""
    seen = min(length, window or length)
    return seen * (seen + 1) / 2 + (length - seen) * seen


def attended_values(facts: Facts, length: float) -> float:
    """The pairs of a query and a key that it sees in one sequence, times the queries' width, over all layers."""
    return sum(each.count * each.queries * attended_pairs(length, each.window) for each in facts.attention)


def attended_in(pack: Pack, facts: Facts) -> float:
    ends = ((segment.context, segment.context + segment.length) for segment in pack.segments)
    return sum(attended_values(facts, end) - attended_values(facts, start) for start, end in ends)


def pack_flops(pack: Pack, facts: Facts, adapters: int | None) -> float:
    return step_flops(facts, adapters, len(pack.ids), attended_in(pack, facts), len(pack.targets))

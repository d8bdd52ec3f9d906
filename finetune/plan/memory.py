"""Memory from shapes: which tensors are alive at each high point of our step. docs/memory.md has its accuracy."""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from finetune.config.schema import Config
from finetune.plan.facts import Facts, Linear, Workload, lora_targets, trainable_parameters
from finetune.plan.hardware import CONTEXT_GIB, GIB, Hardware
from finetune.plan.precision import BYTES, Precision, is_zero, shards_weights
from finetune.plan.schema import Execution, Memory

# Four bits, an 8-bit scale per 64 weights, and an fp32 scale per 256 of those.
NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)
# Elements that DeepSpeed reduces, prefetches and updates at a time.
BUCKET = 50_000_000
SUB_GROUP = 100_000_000
_LENGTH_STEP = 32
# Attention copies a shared prefix's keys and values for each example. The copies are kept up to this share of a pack,
# and otherwise made again, for about this many keys at a time.
KEPT_PREFIX_SHARE = 1 / 16
KEYS_PER_CALL = 8192
# Assumed, not measured: allocator slack, NCCL's buffers, and a Python process with torch loaded.
_SLACK = 0.08
_NCCL_GIB = 0.4
_PROCESS_GIB = {"cpu": 0.7, "cuda": 2.0}


def whole_weights_bytes(facts: Facts, precision: Precision) -> float:
    rest = facts.parameters - facts.quantizable
    return facts.quantizable * _bytes_per_weight(facts, precision) + rest * BYTES[precision.compute]


def _bytes_per_weight(facts: Facts, precision: Precision) -> float:
    return {"qlora": NF4_BYTES, "lora8bit": 1 + 4 / facts.hidden}.get(precision.method, BYTES[precision.compute])


@dataclass(frozen=True)
class MemoryModel:
    """All sizes are bytes on one device."""

    config: Config
    facts: Facts
    workload: Workload
    hardware: Hardware
    precision: Precision
    world_size: int
    local_ranks: int

    def pass_tokens(self, execution: Execution) -> int:
        """The heaviest pass: a full pack, if a rank's share of a step can fill one."""
        longest = self.workload.longest
        share = self._share * longest
        return longest if execution.attention == "model" else max(longest, min(execution.pack_tokens, share))

    def estimate(self, execution: Execution) -> Memory:
        tokens = self.pass_tokens(execution)
        activations, loss = max(self._high_points(execution, tokens), key=sum)
        resident = self._weights + self._adapters + self._gradients + self._optimizer
        engine = self._engine_buffers
        if self._update > activations + loss:
            activations, loss, engine = 0, 0, engine + self._update
        step = resident + activations + loss + engine
        saving = resident + (8 * self._largest_trainable if is_zero(self.precision.strategy) else 0)
        peak = max(step, self._loading, saving) / GIB
        on_cpu = self.hardware.kind == "cpu"
        fixed = _PROCESS_GIB["cpu"] if on_cpu else CONTEXT_GIB + _NCCL_GIB * (self.world_size > 1)
        overhead = fixed + _SLACK * peak
        offloaded = execution.offload_activations * execution.recompute * self._offloaded_input(tokens)
        host = self.local_ranks * (self._host_state + offloaded) / GIB
        host += self.local_ranks * (peak + overhead if on_cpu else _PROCESS_GIB["cuda"]) + self._gathered_save / GIB
        checkpoint = self._trainable * (4 + self._moment_bytes)
        saved = self._trainable * (self._bytes if self._full else 4)
        sizes = {
            "weights": self._weights, "adapters": self._adapters, "gradients": self._gradients,
            "optimizer": self._optimizer, "activations": activations, "loss": loss, "engine": engine, "step": step,
            "loading": self._loading, "saving": saving,
            "download": self.whole_weights if self.facts.quantized_bits else 2 * self.facts.parameters,
            "disk": (self.config.train.keep_checkpoints + 1) * checkpoint + saved, "checkpoint": checkpoint,
        }  # fmt: skip
        return Memory(
            **{f"{name}_gib": size / GIB for name, size in sizes.items()},
            peak_gib=peak,
            overhead_gib=overhead,
            required_gib=peak + overhead,
            usable_gib=self.hardware.usable_gib / (self.local_ranks if on_cpu else 1),
            host_gib=host,
        )

    def fits_recomputing(self, execution: Execution) -> tuple[int, ...]:
        """For each smaller number of recomputed layers, the most tokens that need no more than the heaviest pass."""

        def needs(layers: int, tokens: int) -> float:
            return max(map(sum, self._high_points(execution.replace(recompute=layers), tokens)))

        heaviest = self.pass_tokens(execution)
        budget, lengths = needs(execution.recompute, heaviest), range(0, heaviest + 1, _LENGTH_STEP)
        fitting = (bisect(lengths, budget, key=partial(needs, layers)) for layers in range(execution.recompute))
        return tuple(lengths[max(count - 1, 0)] for count in fitting)

    # What stays allocated.

    @cached_property
    def whole_weights(self) -> float:
        return whole_weights_bytes(self.facts, self.precision)

    @cached_property
    def _weights(self) -> float:
        if not shards_weights(self.precision.strategy):
            return self.whole_weights
        scales = self.facts.quantizable * (NF4_BYTES - 0.5) if self._quantized else 0  # they are not parameters
        return scales + (0 if self._offloaded else (self.whole_weights - scales) / self.world_size)

    @cached_property
    def _adapters(self) -> float:
        shards = self.world_size if shards_weights(self.precision.strategy) else 1
        return 0 if self._full or self._offloaded else self._trainable * self._bytes / shards

    @cached_property
    def _gradients(self) -> float:
        return 0 if self._offloaded else self._owned * BYTES[self.precision.gradients]

    @cached_property
    def _optimizer(self) -> float:
        is_own_master = self.precision.compute == "fp32" and not is_zero(self.precision.strategy)
        return 0 if self._offloaded else self._owned * (4 * (not is_own_master) + self._moment_bytes)

    @cached_property
    def _host_state(self) -> float:
        if not self._offloaded:
            return 0
        # DeepSpeed pins each weight's shard, flat buffers of trainable weights and of gradients, and, by sub-group,
        # the masters and their fp32 gradients.
        facts, group = self.facts, min(self._owned, SUB_GROUP + self._largest_trainable / self.world_size)
        tensors = [(linear.count, linear.inputs * linear.outputs * self._weight_bytes) for linear in facts.linears]
        experts = facts.fused_experts * self._weight_bytes / facts.layers
        tensors += [(facts.layers, experts / 3), (facts.layers, 2 * experts / 3)]
        tensors += [(2 - facts.tied, facts.embedding * self._bytes)]
        weights = sum(count * self._pinned(size / self.world_size) for count, size in tensors)
        flat = self._pinned(self._owned * self._bytes) + self._pinned(self._owned * BYTES[self.precision.gradients])
        return weights + flat + 2 * self._owned / group * self._pinned(4 * group) + 8 * self._owned

    def _offloaded_input(self, tokens: int) -> float:
        """Freed pinned blocks are kept for their own size, so shorter passes add a half, a quarter and so on."""
        return self._pinned(tokens * self._row) * (2 if self.hardware.kind == "cuda" else 1)

    def _pinned(self, size: float) -> float:
        """PyTorch rounds a pinned block up to a power of two."""
        return 2 ** math.ceil(math.log2(size)) if size >= 1 and self.hardware.kind == "cuda" else size

    @cached_property
    def _gathered_save(self) -> float:
        return self.whole_weights if self._full and self.hardware.kind == "cuda" else 0

    # What comes and goes.

    @cached_property
    def _loading(self) -> float:
        if self._quantized:  # whole on every rank, whatever the strategy; one tensor at a time is unquantized
            return self.whole_weights + self.facts.largest_in_block * (self._bytes + 1)
        return self._weights + self.facts.largest_tensor * self._bytes * shards_weights(self.precision.strategy)

    @cached_property
    def _engine_buffers(self) -> float:
        if not is_zero(self.precision.strategy):
            return 0
        reducing = min(BUCKET, self._trainable) * (self._bytes + BYTES[self.precision.gradients])
        if not shards_weights(self.precision.strategy):
            return reducing
        block = self.facts.block_parameters * self._weight_bytes
        gathered = max(2 * block, block + self.facts.embedding * self._bytes)  # one in use, one arriving
        return reducing + gathered + self._full * self.facts.block_parameters * self._bytes

    @cached_property
    def _update(self) -> float:
        """ZeRO copies gradients into one fp32 tensor to step: a sub-group under stage 3, the whole shard under 2."""
        if self.precision.strategy == "zero2":
            return 4 * self._owned
        return (
            4
            * min(self._owned, SUB_GROUP + self._largest_trainable / self.world_size)
            * (self.precision.strategy == "zero3")
        )

    def _high_points(self, execution: Execution, tokens: int) -> list[tuple[float, float]]:
        """Activations and loss: at the head, in the backward pass of a block, and at the embedding."""
        facts, row = self.facts, tokens * self._row
        stored = facts.layers - execution.recompute
        mlp_saved, mlp_working = self._mlp_saved, self._mlp_working
        if "gated_mlp" in execution.kernels:  # gate and up; and one more tensor, in either direction
            mlp_saved, mlp_working = 2 * facts.mlp_width * self._bytes, facts.mlp_width * self._bytes
        layer = tokens * (self._attention_saved(execution) + mlp_saved)
        if execution.attention == "model" and facts.own_attention == "eager":
            layer += facts.heads * tokens**2 * (4 + 2 * self._bytes)
        inputs = 0 if execution.offload_activations else execution.recompute * row
        kept = inputs + stored * (layer + self._dequantized_experts)

        rows = min(execution.head_rows, tokens) if "head" in execution.kernels else tokens
        logits = rows * facts.vocabulary * (self._bytes if "softmax" in execution.kernels else self._bytes + 4)
        head_gradient = facts.embedding * (4 + self._bytes) if self._head_trains else 0
        at_head = (kept + 2 * row, 2 * row + logits + head_gradient)

        sliced = min(execution.mlp_slice or tokens, tokens)
        rebuilt = (
            0 if stored else layer + self._dequantized_experts - (tokens - sliced) * mlp_saved - row * bool(inputs)
        )
        in_mlp = sliced * mlp_working + (2 + 2 * (sliced < tokens)) * row
        dense = facts.largest_linear * (self._quantized + self.config.lora.dora)
        weight = (dense + self.facts.largest_in_block * self._full) * self._bytes  # dequantized, or a weight's gradient
        waiting = facts.embedding * self._bytes * (self._head_trains and facts.tied)  # for the embedding's half
        in_block = (kept + rebuilt + in_mlp + weight, waiting)
        at_embedding = (row + self._head_trains * facts.embedding * self._bytes * (1 + facts.tied), waiting)
        # A flash kernel's backward holds the output's gradient, an fp32 one for queries, and three per head.
        queries, keys = facts.heads * facts.head_dim, facts.kv_heads * facts.head_dim
        working = tokens * (self._attention_saved(execution) + self._bytes * (6 * queries + 2 * keys)) - row
        if self._copies_prefix(execution):  # one call's keys and values, and their gradients
            per_call = self.workload.longest if execution.attention == "sdpa" else KEYS_PER_CALL
            copied = min(max(per_call, self.workload.longest), self._share * self.workload.longest)
            working += copied * self._bytes * (4 * keys + (4 if execution.attention == "sdpa" else 2) * queries)
        in_attention = (kept - bool(stored) * layer + working, waiting)
        return [at_head, in_block, in_attention, at_embedding]

    def _attention_saved(self, execution: Execution) -> float:
        """Per token and layer: all that a block keeps outside its MLP."""
        facts = self.facts
        queries, keys = facts.heads * facts.head_dim, facts.kv_heads * facts.head_dim
        norms = sum(facts.norm_widths) * (self._bytes if facts.lean_norms else 4 + self._bytes * self._full)
        repeated = execution.attention == "sdpa"  # K and V for every head, and the output before it is joined
        attention: float = 2 * queries + (3 * queries if repeated else 2 * keys)
        attention += self._copies_prefix(execution) * KEPT_PREFIX_SHARE * 2 * (queries if repeated else keys)
        projected = facts.hidden * self._trains(lambda linear: linear.inputs == facts.hidden) * 2
        ranks = sum(target.count for target in self._targets) / facts.layers * self.config.lora.r
        unfused = self.config.lora.dora + (self.config.lora.dropout > 0) * 1.5
        extra = unfused * sum(target.count * (target.inputs + target.outputs) / 2 for target in self._targets)
        return norms + self._bytes * (attention + projected + ranks + extra / facts.layers)

    @cached_property
    def _mlp_saved(self) -> float:
        facts = self.facts
        product = self._full or self._trains(lambda linear: linear.inputs == facts.mlp_width and not facts.experts)
        tensors = facts.activation_tensors + 2 * facts.gated + product
        routed = facts.experts_per_token * facts.hidden * (1 + self._full)
        return self._bytes * (tensors * facts.mlp_width * max(facts.experts_per_token, 1) + routed)

    @cached_property
    def _mlp_working(self) -> float:
        """Gradients in flight, less the saved product, which is freed first."""
        width = self.facts.mlp_width * max(self.facts.experts_per_token, 1)
        return self._bytes * width * (2 if self.facts.gated else 1)

    @cached_property
    def _dequantized_experts(self) -> float:
        return self.facts.fused_experts / self.facts.layers * self._bytes * self._quantized

    # Shorthand.

    def _copies_prefix(self, execution: Execution) -> bool:
        return execution.share_prefix and self._share > 1 and execution.attention not in ("tiled", "model")

    @property
    def _share(self) -> int:
        """A rank's examples in a step."""
        return math.ceil(self.config.train.batch_size / self.world_size)

    def _trains(self, where: Callable[[Linear], bool]) -> bool:
        return self._full or any(map(where, self._targets))

    @cached_property
    def _targets(self) -> tuple[Linear, ...]:
        return lora_targets(self.config, self.facts)

    @cached_property
    def _trainable(self) -> int:
        return trainable_parameters(self.config, self.facts, self.workload.trained_tokens)

    @property
    def _owned(self) -> float:
        return self._trainable / (self.world_size if is_zero(self.precision.strategy) else 1)

    @property
    def _largest_trainable(self) -> int:
        return self.facts.largest_tensor if self._full else self.config.lora.r * self.facts.mlp_width

    @property
    def _moment_bytes(self) -> float:
        return 2 + 8 / 256 if self.config.train.optimizer.endswith("8bit") else 8

    @property
    def _weight_bytes(self) -> float:
        return _bytes_per_weight(self.facts, self.precision)

    @property
    def _bytes(self) -> int:
        return BYTES[self.precision.compute]

    @property
    def _row(self) -> int:
        return self.facts.hidden * self._bytes

    @property
    def _full(self) -> bool:
        return self.config.method == "full"

    @property
    def _quantized(self) -> bool:
        return self.config.method in ("qlora", "lora8bit")

    @property
    def _head_trains(self) -> bool:
        return self._full or self.workload.trained_tokens > 0

    @property
    def _offloaded(self) -> bool:
        return self.precision.strategy == "zero3_offload"

"""A job's memory from its shapes: on each device, on the host and on disk. docs/memory.md has the accuracy.

A device's peak is the highest of its stages: loading, sampling, a step and saving. A step holds what is resident, the
engine's buffers, and either a pass (`activations.py`) or the optimizer's update. Sizes are in bytes unless named GiB.
"""

from __future__ import annotations

import math
from bisect import bisect
from functools import cached_property, partial

from finetune.data.packs import MIN_PREFIX
from finetune.plan.activations import ActivationModel, Moment
from finetune.plan.facts import Facts
from finetune.plan.hardware import CONTEXT_GIB, GIB, Hardware
from finetune.plan.images import ImageModel
from finetune.plan.precision import BYTES, Precision
from finetune.plan.sampling import Room, cached_length, sampling_room
from finetune.plan.schema import Execution, Memory
from finetune.plan.sizes import FP32_BYTES, NF4_BYTES, bytes_per_weight, whole_weights_bytes
from finetune.plan.targets import lora_targets

# Values that DeepSpeed reduces or prefetches at a time, and that it updates at a time.
BUCKET = 50_000_000
SUB_GROUP = 100_000_000
# An adapter's gradients are few, so they go in buckets of the size that PyTorch's DDP has.
ADAPTER_BUCKET = 12_500_000
# The lengths in `fits_recomputing` are multiples of this.
_LENGTH_STEP = 32
# Of what is spare. The rest allows for the gaps that freed activations leave.
_SAMPLING_SHARE = 0.85
_MXFP4_BYTES = 0.5 + 1 / 32
# Assumed, not measured: allocator slack, NCCL's buffers, and a Python process with torch loaded.
SLACK = 0.08
_NCCL_GIB = 0.4
_PROCESS_GIB = {"cpu": 0.7, "cuda": 2.0}


def fixed_overhead_gib(hardware: Hardware, world_size: int) -> float:
    if hardware.kind != "cuda":
        return _PROCESS_GIB["cpu"]
    return CONTEXT_GIB + (_NCCL_GIB if world_size > 1 else 0)


def download_bytes(facts: Facts, precision: Precision) -> float:
    smaller = {"fp8": facts.quantizable, "mxfp4": (2 - _MXFP4_BYTES) * facts.fused_experts, None: 0}
    language = 2 * facts.parameters - smaller[facts.stored_as]
    if facts.quantized_bits:
        language = whole_weights_bytes(facts, precision)
    return language + 2 * facts.tower_parameters


class MemoryModel(ActivationModel):
    def pass_tokens(self, execution: Execution) -> int:
        """The length of the heaviest pass: a full pack, if a rank's share of a step can fill one."""
        longest = self.workload.longest * self.config.sequences
        if execution.attention == "model":
            return longest
        if execution.share_prefix and self.config.sequences > 1:  # a very short prompt is not shared
            longest = min(longest, (self.workload.longest_row or longest) + MIN_PREFIX * (self.config.sequences - 1))
        return max(longest, min(execution.pack_tokens, self.examples_per_rank * longest))

    def estimate(self, execution: Execution) -> Memory:
        tokens = self.pass_tokens(execution)
        resident = self._resident
        in_pass, engine = self.peak(execution, tokens), self._engine_buffers
        if images := self._images:
            features = 2 * tokens * images.token_bytes  # as they arrive, and among the embeddings
            in_pass = in_pass._replace(activations=in_pass.activations + features)
            in_pass = max(in_pass, Moment(images.encoding_bytes, 0), key=sum)
        if self._update > sum(in_pass):  # the two never overlap
            in_pass, engine = Moment(0, 0), engine + self._update
        step = resident + sum(in_pass) + engine
        # ZeRO gathers one whole fp32 tensor at a time, through a buffer of the same size.
        saving = resident + 2 * FP32_BYTES * self._largest_trainable * self.precision.sharding.deepspeed

        sampling = resident + self._engine_buffers + room.size if (room := self.room(execution.pack_tokens)) else 0

        peak_gib = max(step, self._loading, saving, sampling) / GIB
        overhead_gib = self._fixed_overhead_gib + SLACK * peak_gib
        required_gib = peak_gib + overhead_gib
        return Memory(
            weights_gib=(self._weights + self._tower) / GIB,
            adapters_gib=self._adapters / GIB,
            gradients_gib=self._gradients / GIB,
            optimizer_gib=self._optimizer / GIB,
            activations_gib=in_pass.activations / GIB,
            loss_gib=in_pass.loss / GIB,
            engine_gib=engine / GIB,
            step_gib=step / GIB,
            loading_gib=self._loading / GIB,
            saving_gib=saving / GIB,
            peak_gib=peak_gib,
            overhead_gib=overhead_gib,
            required_gib=required_gib,
            usable_gib=self._usable_gib,
            host_gib=self._host_gib(execution, tokens, required_gib),
            download_gib=download_bytes(self.facts, self.precision) / GIB,
            disk_gib=self._run_folder / GIB,
            checkpoint_gib=self._checkpoint / GIB,
            reward_gib=self._reward / GIB,
            sampling_gib=sampling / GIB,
            features_gib=self._images.kept_bytes / GIB if self._images else 0,
        )

    def room(self, pack_tokens: int) -> Room | None:
        """What sampling may take, if the objective samples. No pass is alive then."""
        if self.config.traits.rows != "prompts":
            return None
        most = (self._usable_gib - self._fixed_overhead_gib) * GIB / (1 + SLACK)
        encoding = self._images.encoding_bytes if self._images else 0
        spare = _SAMPLING_SHARE * (most - self._resident - self._engine_buffers - encoding)
        prompt = self.workload.longest - self.config.rollout.max_tokens
        prefill = max(prompt, min(pack_tokens, self.examples_per_rank * prompt))
        rows = self.examples_per_rank * self.config.sequences
        length = cached_length(self.facts, prompt, self.config.rollout.max_tokens, self.config.sequences)
        return sampling_room(self.facts, self.precision, spare, rows, length, prefill)

    def fits_recomputing(self, execution: Execution) -> tuple[int, ...]:
        """For each smaller number of recomputed layers, the most tokens that need no more than the heaviest pass."""

        def needs(recomputed: int, tokens: int) -> float:
            return sum(self.peak(execution.replace(recompute=recomputed), tokens))

        heaviest = self.pass_tokens(execution)
        budget = needs(execution.recompute, heaviest)
        lengths = range(0, heaviest + 1, _LENGTH_STEP)
        fitting = (bisect(lengths, budget, key=partial(needs, layers)) for layers in range(execution.recompute))
        return tuple(lengths[max(count - 1, 0)] for count in fitting)

    # What stays on the device.

    @property
    def _resident(self) -> float:
        trained = self._weights + self._tower + self._adapters + self._gradients + self._optimizer
        return trained + self._reward + self.workload.teacher_bytes

    @cached_property
    def _images(self) -> ImageModel | None:
        return ImageModel.of(self.config, self.facts, self.workload, self.compute_bytes)

    @property
    def _tower(self) -> float:
        return self._images.weight_bytes if self._images else 0

    @property
    def _reward(self) -> float:
        reference = self.trainable_values if self.config.rollout.kl else 0
        return (self.workload.reward_parameters + reference) * self.compute_bytes

    @property
    def _usable_gib(self) -> float:
        return self.hardware.usable_gib / (1 if self._on_gpu else self.local_ranks)

    @cached_property
    def whole_weights(self) -> float:
        return whole_weights_bytes(self.facts, self.precision)

    @cached_property
    def _weights(self) -> float:
        if not self.precision.sharding.weights:
            return self.whole_weights
        # ZeRO-3 shards parameters only, and the scales of 4-bit weights are not parameters.
        scales = self.facts.quantizable * (NF4_BYTES - 0.5) if self.is_quantized else 0
        shard = 0 if self._offloads_state else (self.whole_weights - scales) / self.world_size
        return scales + shard

    @cached_property
    def _adapters(self) -> float:
        if self.is_full or self._offloads_state:
            return 0
        shards = self.world_size if self.precision.sharding.weights else 1
        return self.trainable_values * self.compute_bytes / shards

    @cached_property
    def _gradients(self) -> float:
        return 0 if self._offloads_state else self.owned_values * BYTES[self.precision.gradients]

    @cached_property
    def _optimizer(self) -> float:
        """Master weights and Adam's moments."""
        if self._offloads_state:
            return 0
        weights_are_masters = self.precision.compute == "fp32" and not self.precision.sharding.deepspeed
        master_bytes = 0 if weights_are_masters else FP32_BYTES
        return self.owned_values * (master_bytes + self._moment_bytes)

    @property
    def _fixed_overhead_gib(self) -> float:
        return fixed_overhead_gib(self.hardware, self.world_size)

    # What comes and goes on the device.

    @cached_property
    def _loading(self) -> float:
        """One tensor at a time is whole and unquantized, beside its packed form."""
        facts, is_sharded = self.facts, self.precision.sharding.weights
        copies = 2 if facts.fused_experts else 1  # transformers stacks the experts, and then joins gate and up
        in_block = self.is_quantized * facts.largest_in_block * (copies * self.compute_bytes + 1)
        if not is_sharded:
            return self._weights + self._tower + in_block
        whole_tables = (2 - facts.tied + 1) * facts.embedding * (self.is_quantized and self.workload.trained_tokens > 0)
        return self._weights + self._tower + max(in_block, max(facts.largest_tensor, whole_tables) * self.compute_bytes)

    @cached_property
    def _engine_buffers(self) -> float:
        if not self.precision.sharding.deepspeed:
            return 0
        bucket = min(BUCKET if self.is_full else ADAPTER_BUCKET, self.trainable_values)
        reduce_bucket = bucket * (self.compute_bytes + BYTES[self.precision.gradients])
        if not self.precision.sharding.weights:
            return reduce_bucket
        block = self.facts.block_parameters * bytes_per_weight(self.facts, self.precision)
        embedding = self.facts.embedding * self.compute_bytes
        gathered = block + max(block, embedding)  # one in use, and one arriving
        block_gradients = self.facts.block_parameters * self.compute_bytes if self.is_full else 0
        return reduce_bucket + gathered + block_gradients

    @cached_property
    def _update(self) -> float:
        """ZeRO copies gradients into one fp32 tensor to step: a sub-group under stage 3, the whole shard under 2."""
        values = {"zero2": self.owned_values, "zero3": self._sub_group}.get(self.precision.strategy, 0)
        return FP32_BYTES * values

    # The host.

    def _host_gib(self, execution: Execution, tokens: int, required_gib: float) -> float:
        """For all ranks of one machine."""
        offloaded = self._offloaded_state
        if execution.offload_activations:
            # Freed pinned blocks are kept for their own size, so shorter passes add a half, a quarter and so on.
            shorter_passes = 2 if self._on_gpu else 1
            offloaded += execution.recompute * self._pinned(tokens * self.hidden_bytes) * shorter_passes
        process_gib = _PROCESS_GIB["cuda"] if self._on_gpu else required_gib
        gathered_to_save = self.whole_weights if self.is_full and self._on_gpu else 0
        return self.local_ranks * (offloaded / GIB + process_gib) + gathered_to_save / GIB

    @cached_property
    def _offloaded_state(self) -> float:
        """Of one rank. DeepSpeed pins all of it but Adam's moments."""
        if not self._offloads_state:
            return 0
        owned, facts = self.owned_values, self.facts
        weight_bytes = bytes_per_weight(facts, self.precision)
        experts = facts.fused_experts * weight_bytes / facts.layers
        counts_and_sizes = [
            *((linear.count, linear.inputs * linear.outputs * weight_bytes) for linear in facts.linears),
            (facts.layers, experts / 3),  # down
            (facts.layers, 2 * experts / 3),  # gate and up
            (1 if facts.tied else 2, facts.embedding * self.compute_bytes),
        ]
        weight_shards = sum(count * self._pinned(size / self.world_size) for count, size in counts_and_sizes)
        flat_weights = self._pinned(owned * self.compute_bytes)
        flat_gradients = self._pinned(owned * BYTES[self.precision.gradients])
        masters = owned / self._sub_group * self._pinned(FP32_BYTES * self._sub_group)
        master_gradients = masters
        moments = 2 * FP32_BYTES * owned
        return weight_shards + flat_weights + flat_gradients + masters + master_gradients + moments

    def _pinned(self, size: float) -> float:
        """PyTorch rounds a pinned block up to a power of two."""
        return 2 ** math.ceil(math.log2(size)) if size >= 1 and self._on_gpu else size

    # The disk.

    @property
    def _checkpoint(self) -> float:
        return self.trainable_values * (FP32_BYTES + self._moment_bytes)

    @property
    def _run_folder(self) -> float:
        """A new checkpoint is complete before an old one is deleted."""
        whole = (self.facts.parameters + self.facts.tower_parameters) * self.compute_bytes
        saved_model = whole if self.is_full else self.trainable_values * FP32_BYTES
        kept = self.config.train.keep_checkpoints
        if self.config.traits.may_degrade:  # and the last good one
            kept += 1
        if self.config.eval.may_go_back:  # and the best one
            kept += 1
        return (kept + 1) * self._checkpoint + saved_model

    # Counts.

    @property
    def _largest_trainable(self) -> int:
        facts, experts = self.facts, lora_targets(self.config, self.facts).experts
        widest = max([facts.mlp_width, *(facts.experts * max(each.inputs, each.outputs) for each in experts)])
        return facts.largest_tensor if self.is_full else self.config.lora.r * widest

    @property
    def _sub_group(self) -> float:
        """It ends with the tensor that takes it past its limit."""
        return min(self.owned_values, SUB_GROUP + self._largest_trainable / self.world_size)

    @property
    def _moment_bytes(self) -> float:
        """Both of Adam's, for one value. In 8 bits, each block of 256 has two fp32 scales."""
        return self.config.train.optimizer_traits.state_bytes

    @property
    def _offloads_state(self) -> bool:
        return self.precision.sharding.offloads

    @property
    def _on_gpu(self) -> bool:
        return self.hardware.kind == "cuda"

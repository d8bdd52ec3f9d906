"""The memory that one pass takes: what its layers keep for the backward pass, and what is in flight at each peak.

Every size is in bytes, on one device. A flag in a product stands for 1 or 0.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from finetune.plan.facts import AttentionLayers
from finetune.plan.kernels import FLASH_KERNELS, fits_flash, keeps_scans, scan_cost
from finetune.plan.schema import Execution
from finetune.plan.sizes import FP32_BYTES, Sizes
from finetune.plan.targets import lora_targets

# Attention copies a shared prefix's keys and values for each example. The copies are kept up to this share of a pack,
# and otherwise made again, for about this many keys at a time.
KEPT_PREFIX_SHARE = 1 / 16
KEYS_PER_CALL = 8192


class Moment(NamedTuple):
    """What is alive at one point of a pass."""

    activations: float
    loss: float
    """Logits, and the head's gradients."""


class ActivationModel(Sizes):
    def peak(self, execution: Execution, tokens: int) -> Moment:
        """The highest of the points at which a pass can peak."""
        in_layers = (self._in_mlp_backward, self._in_attention_backward, self._in_scan_backward)
        moments = (self._at_head, *in_layers, self._at_embedding)
        return max((moment(execution, tokens) for moment in moments), key=sum)

    def _at_head(self, execution: Execution, tokens: int) -> Moment:
        states = tokens * self.hidden_bytes
        scored_at_once = min(execution.head_rows, tokens) if "head" in execution.kernels else tokens
        fp32_copy = 0 if "softmax" in execution.kernels else FP32_BYTES * (1 + 2 * self.facts.caps_logits)
        logits = scored_at_once * self.facts.vocabulary * (self.compute_bytes + fp32_copy)
        head_gradient = self._head_trains * self.facts.embedding * (FP32_BYTES + self.compute_bytes)
        around_last_norm = 2 * states
        head_input_and_gradient = 2 * states
        return Moment(
            self._kept(execution, tokens) + around_last_norm, head_input_and_gradient + logits + head_gradient
        )

    def _in_mlp_backward(self, execution: Execution, tokens: int) -> Moment:
        """Of the last layer, whose backward pass comes first."""
        facts, states = self.facts, tokens * self.hidden_bytes
        mlp_tokens = min(execution.mlp_slice or tokens, tokens)
        rebuilt = 0.0
        if execution.recompute == facts.layers:
            other_slices = (tokens - mlp_tokens) * self._mlp_kept(execution)
            input_already_counted = 0 if execution.offload_activations else states
            rebuilt = self._layer(execution, tokens) + self._dequantized_experts - other_slices - input_already_counted
        state_gradients = (4 if mlp_tokens < tokens else 2) * states  # slices are joined in a copy
        in_flight = mlp_tokens * self._mlp_in_flight(execution) + state_gradients
        dense_weights = facts.largest_linear * (self.is_quantized + self.config.lora.dora)
        if "fused_experts" in execution.kernels and execution.recompute < facts.layers:
            dense_weights = facts.largest_in_block * self.is_quantized
        weight_gradient = facts.largest_in_block * self.is_full
        weights = (dense_weights + weight_gradient) * self.compute_bytes
        return Moment(self._kept(execution, tokens) + rebuilt + in_flight + weights, self._tied_gradient)

    def _in_attention_backward(self, execution: Execution, tokens: int) -> Moment:
        if not (widest := max(self.facts.attention, key=lambda each: each.queries, default=None)):
            return Moment(0, 0)
        queries, keys = widest.queries, widest.keys
        # A flash kernel holds the output's gradient, an fp32 one for the queries, and three for each head.
        gradients = self.compute_bytes * (6 * queries + 2 * keys)
        kept = self._norms_and_lora_kept(execution) + self._attention_kept(execution, widest)
        last_layer = tokens * (kept + gradients) - tokens * self.hidden_bytes
        if self._copies_prefix(execution):  # one call's keys and values, and their gradients
            longest, is_sdpa = self.workload.longest, execution.attention == "sdpa"
            per_call = longest if is_sdpa else max(KEYS_PER_CALL, longest)
            copied_tokens = min(per_call, self.examples_per_rank * self.config.sequences * longest)
            last_layer += copied_tokens * self.compute_bytes * (4 * keys + (4 if is_sdpa else 2) * queries)
        return Moment(self._kept_by_others(execution, tokens) + last_layer, self._tied_gradient)

    def _in_scan_backward(self, execution: Execution, tokens: int) -> Moment:
        """The scan is run again there, in fp32. The CUDA kernels need less."""
        if not (mixers := self.facts.mixers):
            return Moment(0, 0)
        scan = scan_cost(mixers, tokens, self.workload.mean).peak_bytes
        layer = tokens * (self._norms_and_lora_kept(execution) + 3 * mixers.channels * self.compute_bytes)
        return Moment(self._kept_by_others(execution, tokens) + layer + scan, self._tied_gradient)

    def _at_embedding(self, _execution: Execution, tokens: int) -> Moment:
        tables = self._head_trains * (1 + self.facts.tied)  # its gradient, and the sum with the head's
        gradients = tables * self.facts.embedding * self.compute_bytes
        return Moment(tokens * self.hidden_bytes + gradients, self._tied_gradient)

    # What is kept for the backward pass.

    def _kept(self, execution: Execution, tokens: int) -> float:
        """By all layers. A recomputed one keeps only its input, and not even that if it is offloaded."""
        inputs = 0 if execution.offload_activations else execution.recompute * tokens * self.hidden_bytes
        stored_layers = self.facts.layers - execution.recompute
        dense_experts = 0 if "fused_experts" in execution.kernels else self._dequantized_experts
        layers = stored_layers * (self._layer(execution, tokens) + dense_experts)
        outputs = execution.recompute * tokens * self._kept_through_recomputation(execution)
        return inputs + outputs + layers + tokens * self._kept_outside_layers

    def _kept_through_recomputation(self, execution: Execution) -> float:
        """For each token, by one recomputed layer on average."""
        if not execution.keep_attention:
            return 0
        facts, size = self.facts, 0.0
        for layer in facts.attention:
            if execution.attention in FLASH_KERNELS and fits_flash(layer.head_dim):
                # Under a short prefix the kernel saves its own copy of the keys and values.
                copies = 2 * layer.keys * (1 + KEPT_PREFIX_SHARE) if self._copies_prefix(execution) else 0
                size += layer.count * ((layer.queries + copies) * self.compute_bytes + layer.heads * FP32_BYTES)
        if facts.mixers and keeps_scans(facts, execution.kernels):
            value_bytes = FP32_BYTES if facts.mixers.scan == "mamba2" else self.compute_bytes
            size += facts.mixers.count * facts.mixers.values * value_bytes
        return size / facts.layers

    def _kept_by_others(self, execution: Execution, tokens: int) -> float:
        """By all but the last."""
        last_is_stored = execution.recompute < self.facts.layers
        return self._kept(execution, tokens) - last_is_stored * self._layer(execution, tokens)

    @cached_property
    def _kept_outside_layers(self) -> float:
        """For each token: every layer's own input, and under `full` what made it and its gradient."""
        return self.facts.layers * self.facts.per_layer_inputs * self.compute_bytes * (2 + 2 * self.is_full)

    def _layer(self, execution: Execution, tokens: int) -> float:
        """By one layer that is not recomputed, on average."""
        attention = sum(each.count * self._attention_kept(execution, each) for each in self.facts.attention)
        mixing = (attention + self._mixers_kept(execution)) / self.facts.layers
        size = tokens * (self._norms_and_lora_kept(execution) + mixing + self._mlp_kept(execution))
        if execution.attention == "model" and self.facts.own_attention == "eager":
            size += self.facts.heads * tokens**2 * (FP32_BYTES + 2 * self.compute_bytes)  # the scores
        return size

    def _attention_kept(self, execution: Execution, layer: AttentionLayers) -> float:
        """For each token."""
        queries, is_flash = layer.queries, execution.attention in FLASH_KERNELS
        is_sdpa = execution.attention == "sdpa" or (is_flash and not fits_flash(layer.head_dim))
        keys = queries if is_sdpa else layer.keys * (not layer.shares_kv)  # SDPA is given them for every head
        outputs = 2 * queries if is_sdpa else queries  # and keeps its outputs apart as well as joined
        outputs += 2 * queries * self._gates_attention
        prefix_copies = self._copies_prefix(execution) * KEPT_PREFIX_SHARE * 2 * keys
        return self.compute_bytes * (queries + 2 * keys + outputs + prefix_copies)

    def _mixers_kept(self, execution: Execution) -> float:
        """For each token, by all: around the convolution, and in the gated norm, which keeps three tensors in fp32."""
        if not (mixers := self.facts.mixers):
            return 0
        around = 3 * mixers.channels if mixers.scan else 6 * mixers.channels
        norm = mixers.values * (3 * FP32_BYTES + (2 + self.is_full) * self.compute_bytes)
        if "fused_norm" in execution.kernels:  # its input, its gate and its output
            norm = 3 * mixers.values * self.compute_bytes
        return mixers.count * (around * self.compute_bytes + norm)

    def _norms_and_lora_kept(self, execution: Execution) -> float:
        """For each token, by one layer."""
        is_lean = self.facts.lean_norms or "fused_norm" in execution.kernels
        norm_bytes = self.compute_bytes if is_lean else FP32_BYTES + self.compute_bytes * self.is_full
        return sum(self.facts.norm_widths) * norm_bytes + self._lora_kept

    @cached_property
    def _lora_kept(self) -> float:
        facts, lora, targets = self.facts, self.config.lora, self.lora_targets
        trains_on_hidden = self.is_full or any(target.inputs == facts.hidden for target in targets)
        normed_inputs = 2 * facts.hidden * trains_on_hidden  # of attention and of the MLP
        low_rank = lora.r * sum(target.count for target in targets) / facts.layers
        # DoRA and dropout run outside the fused node, and keep tensors of their layer's size.
        unfused_copies = lora.dora + 1.5 * (lora.dropout > 0)
        mean_widths = sum(target.count * (target.inputs + target.outputs) / 2 for target in targets) / facts.layers
        values = normed_inputs + low_rank + unfused_copies * mean_widths
        return values * self.compute_bytes

    def _mlp_kept(self, execution: Execution) -> float:
        """For each token, by one MLP."""
        if "gated_mlp" in execution.kernels:
            return 2 * self.facts.mlp_width * self.compute_bytes  # gate and up
        if "fused_experts" in execution.kernels:  # gate and up; and all that the shared MLP keeps
            facts = self.facts
            shared = 4 * facts.shared_mlp_width + facts.hidden if facts.shared_mlp_width else 0
            return (2 * facts.experts_per_token * facts.mlp_width + shared) * self.compute_bytes
        return self._plain_mlp_kept

    @cached_property
    def _plain_mlp_kept(self) -> float:
        facts = self.facts
        adapts_down = not facts.experts and any(target.inputs == facts.mlp_width for target in self.lora_targets)
        adapts_experts = self._adapts_experts
        keeps_product = self.is_full or adapts_down or adapts_experts
        tensors = facts.activation_tensors + 2 * facts.gated + keeps_product
        routed = facts.experts_per_token * facts.hidden * (1 + (self.is_full or adapts_experts))
        return self.compute_bytes * (tensors * self.facts.active_mlp_width + routed)

    def _mlp_in_flight(self, execution: Execution) -> float:
        """For each token: the gradients of its backward pass, less the kept product, which is freed first."""
        if "gated_mlp" in execution.kernels:
            return self.facts.mlp_width * self.compute_bytes
        routed = self.facts.experts_per_token * self.facts.hidden
        if "fused_experts" in execution.kernels:
            parts = 2 if self._adapts_experts else 1  # LoRA's is apart until a fused kernel adds it
            width = self.facts.experts_per_token * self.facts.mlp_width
            return self.compute_bytes * (2 * width + max(routed + parts * width, parts * routed))
        return self.compute_bytes * (self.facts.active_mlp_width * (2 if self.facts.gated else 1) + routed)

    @property
    def _dequantized_experts(self) -> float:
        """Of one layer."""
        return self.is_quantized * self.facts.fused_experts / self.facts.layers * self.compute_bytes

    @property
    def _tied_gradient(self) -> float:
        """The head's gradient of a tied table waits for the embedding's."""
        return (self._head_trains and self.facts.tied) * self.facts.embedding * self.compute_bytes

    # Shapes.

    def _copies_prefix(self, execution: Execution) -> bool:
        sequences = self.examples_per_rank * self.config.sequences
        return execution.share_prefix and sequences > 1 and execution.attention not in ("tiled", "model")

    @cached_property
    def _gates_attention(self) -> bool:
        return self.facts.gates_attention

    @cached_property
    def _adapts_experts(self) -> bool:
        return bool(lora_targets(self.config, self.facts).experts)

    @property
    def _head_trains(self) -> bool:
        return self.is_full or self.workload.trained_tokens > 0

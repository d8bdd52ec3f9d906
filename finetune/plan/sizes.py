"""The sizes and counts that the models of memory are built from. Every size is in bytes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from finetune.config.schema import Config
from finetune.plan.facts import Facts, Linear, Workload
from finetune.plan.hardware import Hardware
from finetune.plan.precision import BYTES, Precision
from finetune.plan.targets import lora_targets, trainable_parameters

# Four bits, an 8-bit scale per 64 weights, and an fp32 scale per 256 of those.
NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)
FP32_BYTES = 4


def whole_weights_bytes(facts: Facts, precision: Precision) -> float:
    """Of the model as it is loaded, before any sharding."""
    never_quantized = facts.parameters - facts.quantizable
    return facts.quantizable * bytes_per_weight(facts, precision) + never_quantized * BYTES[precision.compute]


def bytes_per_weight(facts: Facts, precision: Precision) -> float:
    """In a layer that the method may quantize."""
    if precision.method == "qlora":
        return NF4_BYTES
    if precision.method == "lora8bit":
        return 1 + FP32_BYTES / facts.hidden  # a scale for each row
    return BYTES[precision.compute]


@dataclass(frozen=True)
class Sizes:
    config: Config
    facts: Facts
    workload: Workload
    hardware: Hardware
    precision: Precision
    world_size: int
    local_ranks: int

    @property
    def compute_bytes(self) -> int:
        """Of one value in the compute dtype."""
        return BYTES[self.precision.compute]

    @property
    def hidden_bytes(self) -> int:
        """Of one token's hidden state."""
        return self.facts.hidden * self.compute_bytes

    @property
    def is_full(self) -> bool:
        return self.config.method == "full"

    @property
    def is_quantized(self) -> bool:
        return self.config.method in ("qlora", "lora8bit")

    @property
    def examples_per_rank(self) -> int:
        """In one step."""
        return math.ceil(self.config.batch_size / self.world_size)

    @cached_property
    def lora_targets(self) -> tuple[Linear, ...]:
        return lora_targets(self.config, self.facts).linears

    @cached_property
    def trainable_values(self) -> int:
        return trainable_parameters(self.config, self.facts, self.workload.trained_tokens)

    @property
    def owned_values(self) -> float:
        """The trainable values that one rank's optimizer updates."""
        return self.trainable_values / (self.world_size if self.precision.sharding.deepspeed else 1)

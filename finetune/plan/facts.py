"""What the planner needs to know of a model. `model/read_facts.py` reads it off the architecture, without weights."""

from __future__ import annotations

import math
from typing import Literal

from finetune.config.schema import Config, Frozen
from finetune.errors import ConfigError, suggest

# Their scan reads these layers' weights without calling them, so peft refuses an adapter there, or it does nothing.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_READ_BY_THE_SCAN = (".dt_proj", ".out_proj")
# Layers of one module that read the same input.
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))


class Linear(Frozen):
    name: str
    """Its path inside a block."""
    inputs: int
    outputs: int
    count: int
    """How many blocks have it."""
    role: Literal["dense", "router", "expert"] = "dense"

    @property
    def size(self) -> int:
        return self.inputs * self.outputs * self.count


class Facts(Frozen):
    model_type: str
    parameters: int
    layers: int
    hidden: int
    vocabulary: int
    context: int | None
    learned_positions: bool
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    tied: bool
    blocks: str
    """The path of the list of blocks."""
    block_parameters: int
    """Of the largest block."""
    largest_tensor: int
    linears: tuple[Linear, ...]
    fused_experts: int
    """Parameters held in three-dimensional expert tensors."""
    experts: int
    experts_per_token: int
    mlp_width: int
    """Per expert, in a mixture."""
    gated: bool
    has_mlp_module: bool
    activation_tensors: int
    """How many tensors as wide as the MLP its activation function keeps for the backward pass."""
    norm_widths: tuple[int, ...]
    """Values per token that pass through each norm of a block."""
    lean_norms: bool
    """Whether a norm keeps only its input for the backward pass."""
    unpackable: str | None
    """The feature that packed attention does not implement."""
    own_attention: Literal["sdpa", "eager"]
    fp32_under_fp16: tuple[str, ...]
    fp32_always: tuple[str, ...]
    quantized_bits: int | None
    fusable: tuple[str, ...] = ()
    """The fused kernels for whole modules that suit every block."""

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def quantizable(self) -> int:
        return self.fused_experts + sum(linear.size for linear in self.linears if linear.role != "router")

    @property
    def largest_linear(self) -> int:
        return max((linear.inputs * linear.outputs for linear in self.linears), default=0)

    @property
    def largest_in_block(self) -> int:
        experts = self.fused_experts * 2 // (3 * self.layers)  # gate and up are one tensor
        return max(experts, self.largest_linear)

    @property
    def active_in_blocks(self) -> int:
        """Weights that multiply each token."""
        experts = self.fused_experts + sum(linear.size for linear in self.linears if linear.role == "expert")
        dense = sum(linear.size for linear in self.linears if linear.role != "expert")
        return dense + experts * self.experts_per_token // max(self.experts, 1)


def lora_targets(config: Config, facts: Facts) -> tuple[Linear, ...]:
    """Every name the user gave must match: peft ignores one that does not."""
    if config.method == "full":
        return ()
    if config.lora.targets in ((), ("all-linear",), ("all",)):
        return tuple(linear for linear in facts.linears if linear.role == "dense" and not _is_scanned(linear, facts))

    def matching(name: str) -> list[Linear]:
        return [linear for linear in facts.linears if f".{linear.name}".endswith(f".{name}")]

    for name in config.lora.targets:
        if not matching(name):
            names = dict.fromkeys(linear.name.rpartition(".")[2] for linear in facts.linears)
            raise ConfigError(f"lora.targets: this model's blocks have no linear layer {name}.", suggest(name, names))
        if any(_is_scanned(linear, facts) and linear.name.endswith("out_proj") for linear in matching(name)):
            raise ConfigError(f"lora.targets: peft cannot adapt {name} in a Mamba layer.", "Leave it out.")
    return tuple(dict.fromkeys(linear for name in config.lora.targets for linear in matching(name)))


def _is_scanned(linear: Linear, facts: Facts) -> bool:
    return facts.model_type in _MAMBAS and linear.name.endswith(_READ_BY_THE_SCAN)


def trainable_parameters(config: Config, facts: Facts, trained_tokens: int = 0) -> int:
    if config.method == "full":
        return facts.parameters
    rank, magnitudes = config.lora.r, config.lora.dora
    adapters = (
        target.count * (rank * (target.inputs + target.outputs) + magnitudes * target.outputs)
        for target in lora_targets(config, facts)
    )
    return sum(adapters) + trained_tokens * facts.hidden * (1 if facts.tied else 2)


class Workload(Frozen):
    """The data, as far as memory and time depend on it."""

    max_length: int
    longest: int
    mean: float
    supervised_share: float = 1
    examples: int | None = None
    """None when there is no data to measure, and full-length examples are assumed."""
    trained_tokens: int = 0

    def steps(self, config: Config) -> tuple[int | None, int | None]:
        """In an epoch, and in all."""
        per_epoch = self.examples and math.ceil(self.examples / config.train.batch_size)
        return per_epoch, config.train.max_steps or (per_epoch and math.ceil(round(per_epoch * config.train.epochs, 6)))

"""What the planner needs to know of a model. `model/read_facts.py` reads it off the architecture, without weights."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from finetune.config.schema import Config, Method
from finetune.config.values import Stored

# Layers of one module that read the same input.
SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)


class Linear(Stored):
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


class AttentionLayers(Stored):
    """Those of one shape."""

    count: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    shares_kv: bool = False
    """Whether they take an earlier layer's keys and values."""

    @property
    def queries(self) -> int:
        return self.heads * self.head_dim

    @property
    def keys(self) -> int:
        return self.kv_heads * self.head_dim


class Mixers(Stored):
    """The layers that mix tokens without attention: a short causal convolution, and perhaps a scan after it."""

    count: int
    scan: Literal["delta", "mamba2"] | None
    channels: int
    """Of the convolution."""
    heads: int = 0
    key_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    """A head's state is `key_dim` by `value_dim`."""

    @property
    def values(self) -> int:
        """For each token, out of the scan and through the gated norm after it."""
        return self.heads * self.value_dim


class TowerFacts(Stored):
    """Of a vision tower that can be shown images."""

    parameters: int
    """With the projectors."""
    layers: int
    hidden: int
    mlp_width: int
    patches_per_token: int
    token_side: int
    """In pixels."""
    most_attended: int | None
    """The patches that attend to each other, where an image is read in squares of a fixed size."""
    levels: int
    """How many vectors it gives for each token."""


class Facts(Stored):
    """A field with a default may be absent from the plan of a stored run."""

    model_type: str
    parameters: int
    """Those that training loads, which the towers' are not."""
    layers: int
    hidden: int
    vocabulary: int
    context: int | None
    learned_positions: bool
    heads: int
    kv_heads: int
    head_dim: int
    """The smallest, where layers differ."""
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
    """Values per token that pass through each norm of a block, on average over the blocks."""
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
    embedding_width: int | None = None
    tower_parameters: int = 0
    """Of the vision and audio encoders."""
    projector_parameters: int = 0
    """Of what joins them to the language model. It is loaded, but never trained."""
    stored_as: Literal["fp8", "mxfp4"] | None = None
    """A format that is dequantized as it is read."""
    attention: tuple[AttentionLayers, ...] = ()
    mixers: Mixers | None = None
    sinks: bool = False
    softcap: bool = False
    """Of attention's scores."""
    caps_logits: bool = False
    rope_threshold: int | None = None
    """The length above which an example's rotary frequencies change."""
    per_layer_inputs: int = 0
    """Values for each token and layer, from an embedding of their own."""
    expert_tensors: tuple[Linear, ...] = ()
    """Each with the shape of one expert."""
    has_router_loss: bool = False
    shared_mlp_width: int = 0
    """Of the MLP that every token passes beside its experts."""
    tower: TowerFacts | None = None

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def quantizable(self) -> int:
        return self.fused_experts + sum(linear.size for linear in self.linears if linear.role != "router")

    @property
    def gates_attention(self) -> bool:
        """Whether the query's projection also makes a gate for attention's output."""
        doubled = {2 * each.queries for each in self.attention} - {each.queries for each in self.attention}
        return any(linear.name.endswith("q_proj") and linear.outputs in doubled for linear in self.linears)

    @property
    def active_mlp_width(self) -> int:
        """Over the experts that one token goes to."""
        return self.mlp_width * max(self.experts_per_token, 1) + self.shared_mlp_width

    @property
    def largest_linear(self) -> int:
        return max((linear.inputs * linear.outputs for linear in self.linears), default=0)

    @property
    def largest_in_block(self) -> int:
        experts = (self.experts * tensor.inputs * tensor.outputs for tensor in self.expert_tensors)
        return max(self.largest_linear, *experts, 0)

    @property
    def active_in_blocks(self) -> int:
        """Weights that multiply each token."""
        experts = self.fused_experts + sum(linear.size for linear in self.linears if linear.role == "expert")
        dense = sum(linear.size for linear in self.linears if linear.role != "expert")
        return dense + experts * self.experts_per_token // max(self.experts, 1)


class ImageLoad(Stored):
    """All in the tokens that stand for images."""

    mean: float
    """Of an example."""
    largest: int
    """Of one image."""
    distinct: float | None = None
    """Of all different images that are trained on. None without data."""
    held_out: float = 0
    """Of all held-out examples."""


class TeacherFacts(NamedTuple):
    name: str | None
    """None if it is the student before step 1."""
    facts: Facts
    method: Method | None = None
    """How its weights are held, if that is not the plan's to choose."""
    extra_tokens: int = 0
    """By how much its prompts are longer than the student's."""
    shares_vocabulary: bool = True
    longest_label: int | None = None
    """If it is a classifier."""


class Workload(Stored):
    """The data, as far as memory and time depend on it."""

    max_length: int
    longest: int
    """Of one sequence."""
    longest_row: int | None = None
    """Of all that a row's sequences put into a pass, if it was measured."""
    mean: float
    """Of all of a row's sequences together, where there is data."""
    supervised_share: float = 1
    examples: int | None = None
    """None when there is no data to measure, and full-length examples are assumed."""
    held_out: int = 0
    trained_tokens: int = 0
    reward_parameters: int = 0
    teacher_bytes: int = 0
    """What a teacher takes that stays beside the model."""
    good_share: float | None = None
    """Of labelled answers."""
    images: ImageLoad | None = None

    def steps(self, config: Config) -> tuple[int | None, int | None]:
        """In an epoch, and in all."""
        per_epoch = self.examples and math.ceil(self.examples / config.batch_size)
        return per_epoch, config.train.max_steps or (
            per_epoch and max(math.ceil(round(per_epoch * config.epochs, 6)), 1)
        )

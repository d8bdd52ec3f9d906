"""Blocks of Llama's kind as one loop with few steps. In decoding each step is tiny, so their number is what counts.

Whether a model's blocks are of that kind is found by running their code. Any other model runs its own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.model.families.stand_ins import gives, sample, with_children
from finetune.model.kernels import gated_mlp, residual_norm
from finetune.model.kernels.layout import Layout, Scoring
from finetune.model.kernels.norms import epsilon_of, is_plain_rms_norm
from finetune.model.network import Network
from finetune.model.sampling.linears import Copies, can_prepare, product_of
from finetune.model.sampling.paged_attention import PagedPass

Product = Callable[[Tensor], Tensor]


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


class Shape(NamedTuple):
    """What running one block's code has shown."""

    scoring: Scoring
    has_gated_mlp: bool
    """With SiLU. Any other MLP, such as a mixture of experts, is called as it is."""


class _Block(NamedTuple):
    attention: nn.Module
    scoring: Scoring
    first_norm: Norm
    qkv: Product
    head_norm: Norm | None
    """[query heads and key heads, width]"""
    output: Product
    second_norm: Norm
    gate_up: Product | None
    mlp: Product
    """The down projection; or without `gate_up`, the whole MLP."""


class JoinedBlocks(nn.Module):
    """It takes the place of the whole list of blocks."""

    def __init__(self, network: Network, shapes: list[Shape], copies: Copies) -> None:
        super().__init__()
        self.heads = network.facts.heads
        self.kv_heads = network.facts.kv_heads
        pairs = list(zip(network.blocks, shapes, strict=True))
        groups = []
        for block, shape in pairs:
            groups += [_qkv(block.self_attn), [block.self_attn.o_proj]]
            if shape.has_gated_mlp:
                groups += [[block.mlp.gate_proj, block.mlp.up_proj], [block.mlp.down_proj]]
        self.layers = [layer for group in groups for layer in group]
        """The linear layers that it stands for."""
        for group in groups:  # copies in 4 bits are small and gain most, so they have the first claim on the room
            copies.packed(group)
        self.blocks = [self._prepared(block, shape, copies) for block, shape in pairs]

    def forward(self, hidden: Tensor, *_: Any, position_embeddings: Any, pack_layout: PagedPass, **__: Any) -> Tensor:
        steps: Any = pack_layout.triton or sys.modules[__name__]
        cos, sin = (each[0, :, None].contiguous() for each in position_embeddings)  # [tokens, 1, width]
        sin = signed(sin)
        table_width = 2 * self.kv_heads * cos.shape[-1]
        writes = pack_layout.inputs.writes
        residual = hidden[0].clone()  # [tokens, width]
        update = None
        for block in self.blocks:
            qkv = block.qkv(steps.add_norm(residual, update, block.first_norm))
            table = pack_layout.cache.table(block.attention, table_width, qkv)
            q = steps.rotate_and_store(qkv, self.heads, block.head_norm, cos, sin, table, writes)
            attended = pack_layout.attend(q, table, self.kv_heads, block.scoring)
            normed = steps.add_norm(residual, block.output(attended.flatten(1)), block.second_norm)
            update = block.mlp(steps.gated(block.gate_up(normed)) if block.gate_up else normed)
        assert update is not None
        return residual.add_(update)[None]

    def _prepared(self, block: Any, shape: Shape, copies: Copies) -> _Block:
        attention, mlp = block.self_attn, block.mlp
        head_norm = None
        if hasattr(attention, "q_norm"):
            weights = [attention.q_norm.weight] * self.heads + [attention.k_norm.weight] * self.kv_heads
            head_norm = Norm(torch.stack(weights).detach(), epsilon_of(attention.q_norm))
        gate_up = product_of([mlp.gate_proj, mlp.up_proj], copies) if shape.has_gated_mlp else None
        return _Block(
            attention,
            shape.scoring,
            _norm(block.input_layernorm),
            product_of(_qkv(attention), copies),
            head_norm,
            product_of([attention.o_proj], copies),
            _norm(block.post_attention_layernorm),
            gate_up,
            product_of([mlp.down_proj], copies) if gate_up else lambda x: mlp(x[None])[0].contiguous(),
        )


def _qkv(attention: Any) -> list[nn.Module]:
    return [attention.q_proj, attention.k_proj, attention.v_proj]


def _norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), epsilon_of(module))


def signed(sin: Tensor) -> Tensor:
    """`rotate_half(x) * sin` is then x with its halves swapped, times this."""
    first, second = sin.chunk(2, -1)
    return torch.cat([-first, second], -1)


# The steps between the products. `triton_kernels.py` has each as one kernel.


def add_norm(residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
    """Add the update to the residual in place, and return the norm of the sum."""
    if update is not None:
        residual.add_(update)
    return functional.rms_norm(residual, norm.weight.shape, norm.weight, norm.epsilon)


def rotate_and_store(
    qkv: Tensor, heads: int, norm: Norm | None, cos: Tensor, sin: Tensor, table: Tensor, writes: Tensor
) -> Tensor:
    """Put the keys and values into their pages, and return the queries. `qkv` is overwritten."""
    width = cos.shape[-1]
    qkv = qkv.contiguous()
    qk = qkv[:, : -table.shape[1] // 2].view(len(qkv), -1, width)
    if norm:
        torch.mul(functional.rms_norm(qk, (width,), None, norm.epsilon), norm.weight, out=qk)
    swapped = qk.roll(width // 2, -1)
    qk.mul_(cos).addcmul_(swapped, sin)
    table.index_copy_(0, writes, qkv[:, heads * width :])
    return qk[:, :heads]


def gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return functional.silu(gate, inplace=True).mul_(up)


# Whether a model's blocks compute what the loop above does.


def block_shapes(network: Network) -> list[Shape] | None:
    """None unless all of them do. The model must be set to our attention function."""
    blocks: list[Any] = list(network.blocks)
    parameters = list(network.blocks.parameters())
    frequencies = getattr(getattr(network.base.get_decoder(), "rotary_emb", None), "inv_freq", ())
    rotates_whole_heads = 2 * len(frequencies) == network.facts.head_dim
    is_whole_and_in_one_place = all(each.device == network.device and not hasattr(each, "ds_id") for each in parameters)
    if not (rotates_whole_heads and is_whole_and_in_one_place) or residual_norm.sites(network.blocks) != blocks:
        return None

    dtype = network.dtype
    gated_mlps = [mlp for mlp in gated_mlp.sites(network.blocks) if mlp.gated_by == "silu"]
    shapes = []
    for block in blocks:
        attention, mlp = block.self_attn, block.mlp
        head_norms = [getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)]
        norms = [block.input_layernorm, block.post_attention_layernorm, *head_norms]
        scoring = _scoring_of(attention, network.facts.head_dim)
        if scoring is None or not all(is_plain_rms_norm(norm) and norm.weight.dtype == dtype for norm in norms):
            return None
        if not all(map(can_prepare, [*_qkv(attention), attention.o_proj])):
            return None
        has_gated_mlp = mlp in gated_mlps and all(map(can_prepare, (mlp.gate_proj, mlp.up_proj, mlp.down_proj)))
        shapes.append(Shape(scoring, has_gated_mlp))
    return shapes


@dataclass
class _Watching(Layout):
    scoring: Scoring | None = None

    def intercept(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        self.scoring = scoring
        return (q + 2 * k + 3 * v).transpose(1, 2)


def _scoring_of(attention: Any, width: int) -> Scoring | None:
    """None unless it projects, perhaps norms each head, rotates, attends and projects again, and does nothing else."""
    x, cos, sin = sample(3, 2, width), sample(3, 1, width), sample(3, 1, width).flip(0)
    children: dict[str, Any] = {"q_proj": torch.sin, "k_proj": torch.cos, "v_proj": torch.neg, "o_proj": torch.neg}
    q, k = x.sin(), x.cos()
    if hasattr(attention, "q_norm"):
        children |= {"q_norm": lambda x: x.softmax(-1), "k_norm": lambda x: x.cumsum(-1).tanh()}
        q, k = children["q_norm"](q), children["k_norm"](k)
    q, k = (each * cos + each.roll(width // 2, -1) * signed(sin) for each in (q, k))
    expected = -(q + 2 * k - 3 * x).view(1, 3, -1)

    layout = _Watching((), "", x.device)
    own = with_children(attention, **children)
    arguments = {
        "position_embeddings": (cos.view(1, 3, -1), sin.view(1, 3, -1)),
        "position_ids": torch.tensor([[0, 5, 10**6]]),  # some scale their queries only far into a text
        "attention_mask": None,
        "pack_layout": layout,
    }
    agrees = gives(expected, lambda: own(hidden_states=x.view(1, 3, -1), **arguments)[0])
    return layout.scoring if agrees else None

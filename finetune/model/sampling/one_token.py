"""The loop of `blocks.py` for a single token in fp32 on a CPU, which is what one client or a chat gets.

Each product streams its weights through the processor's caches, so the code after it runs cold, and even making a view
is slow. Here every buffer and view is made once for all blocks, which halves the time between the products.
torch.compile is no help: its own product reaches half of the memory's bandwidth that the BLAS does.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.model.sampling.blocks import JoinedBlocks, Norm, signed
from finetune.model.sampling.linears import by_thread, plain_matrix
from finetune.model.sampling.paged_attention import PagedPass


class OneToken(nn.Module):
    """Like `JoinedBlocks`, it takes the place of the whole list of blocks."""

    def __init__(self, joined: JoinedBlocks) -> None:
        super().__init__()
        self._heads = joined.heads
        self._kv_heads = joined.kv_heads
        self._blocks = joined.blocks
        self._products = []
        self.most_keys = min(block.scoring.window or math.inf for block in joined.blocks)
        """0 if it cannot run these blocks at all."""
        shapes = set()
        for block in joined.blocks:
            found = [plain_matrix(product) for product in (block.qkv, block.output, block.gate_up, block.mlp)]
            products = [(by_thread(each.weight), each.bias) for each in found if each]
            shapes.add(tuple(weight.shape for weight, _ in products))
            if len(products) < 4 or len(shapes) > 1 or block.scoring.softcap or block.scoring.sinks is not None:
                self.most_keys = 0
            self._products.append(products)

    def forward(self, hidden: Tensor, *_: Any, position_embeddings: Any, pack_layout: PagedPass, **__: Any) -> Tensor:
        heads, kv_heads, inputs = self._heads, self._kv_heads, pack_layout.inputs
        cos, sin = (each.flatten() for each in position_embeddings)
        width = len(cos)
        rotation = cos.diag() + signed(sin).diag().roll(width // 2, 0)  # [width, width]

        residual = hidden.flatten().clone()
        qkv, output, gate_up, down = (weight for weight, _ in self._products[0])
        to_qkv = _Buffers(qkv)
        to_update = _Buffers(output, adding_to=residual)
        to_gate_up = _Buffers(gate_up)
        to_next = _Buffers(down, adding_to=residual)
        by_head = to_qkv.output.view(-1, width)
        qk, kv = by_head[: heads + kv_heads], by_head[heads:].view(1, -1)
        q = by_head[:heads].view(1, kv_heads, -1, width)  # heads that share keys stand in for further queries
        seen = hidden.new_empty(len(inputs.pages), kv.shape[1])
        k, v = seen.view(1, -1, 2, kv_heads, width).permute(2, 0, 3, 1, 4)  # each [1, key heads, keys, width]
        attended = to_update.input.view(q.shape)
        gate, up = to_gate_up.output.chunk(2)

        zero = hidden.new_zeros(())

        def normalize(norm: Norm, normed: Tensor) -> None:
            mean_square = residual.dot(residual).item() / len(residual)
            torch.addcmul(zero, residual, norm.weight, value=(mean_square + norm.epsilon) ** -0.5, out=normed)

        for block, products in zip(self._blocks, self._products, strict=True):
            normalize(block.first_norm, to_qkv.input)
            to_qkv.multiply(*products[0])
            if block.head_norm:
                torch.mul(
                    functional.rms_norm(qk, (width,), None, block.head_norm.epsilon), block.head_norm.weight, out=qk
                )
            qk.copy_(torch.mm(qk, rotation))
            table = pack_layout.cache.table(block.attention, kv.shape[1], kv)
            table.index_copy_(0, inputs.writes, kv)
            torch.index_select(table, 0, inputs.pages, out=seen)
            attended.copy_(functional.scaled_dot_product_attention(q, k, v, scale=block.scoring.scale))
            to_update.multiply(*products[1])

            normalize(block.second_norm, to_gate_up.input)
            to_gate_up.multiply(*products[2])
            torch.mul(functional.silu(gate, inplace=True), up, out=to_next.input)
            to_next.multiply(*products[3])
        return residual.view(hidden.shape)


class _Buffers:
    """The input and the output of one of a block's products."""

    def __init__(self, weight: Tensor, adding_to: Tensor | None = None) -> None:
        threads, outputs, inputs = weight.shape
        self.input = weight.new_empty(inputs)
        self.output = weight.new_empty(threads * outputs) if adding_to is None else adding_to
        self._kept = 0 if adding_to is None else 1
        self._input_by_thread = self.input[None].T.expand(threads, -1, -1)
        self._output_by_thread = self.output.view(threads, outputs, 1)

    def multiply(self, weight: Tensor, bias: Tensor | None) -> None:
        self._output_by_thread.baddbmm_(weight, self._input_by_thread, beta=self._kept)
        if bias is not None:
            self.output.add_(bias)

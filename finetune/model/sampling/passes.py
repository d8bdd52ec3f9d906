"""Run one pass over the paged cache. On a card, a pass with one token for each row is replayed as a CUDA graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from finetune.common.errors import is_out_of_memory
from finetune.model.images import showing
from finetune.model.kernels.grouped import power_of_two
from finetune.model.network import Network
from finetune.model.sampling.blocks import JoinedBlocks
from finetune.model.sampling.linears import has_routed_experts, most_routed_tokens
from finetune.model.sampling.one_token import OneToken
from finetune.model.sampling.paged_attention import PADDING, Chunk, PagedPass, flat_inputs
from finetune.model.sampling.pages import Pages
from finetune.plan.facts import AttentionLayers

# A graph has one shape, so the rows are padded to the next of these.
_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
# One Triton program holds this many values of queries.
_QUERY_VALUES = 8192
_FEWEST_INPUTS = 1 << 16


def most_graphed_rows(network: Network) -> int:
    """0 if a pass has to wait for the card, or spans several cards."""
    facts = network.facts
    is_in_one_place = all(each.device == network.device and not hasattr(each, "ds_id") for each in network.parameters())
    if network.device.type != "cuda" or not is_in_one_place or facts.rope_threshold:
        return 0
    if facts.experts:
        return most_routed_tokens(facts.experts, facts.experts_per_token) if has_routed_experts(network.base) else 0
    return _BUCKETS[-1]


def prompt_tile(shapes: Sequence[AttentionLayers]) -> int:
    """How many of a prompt's tokens one Triton program takes."""
    values = [power_of_two(each.heads // each.kv_heads) * power_of_two(each.head_dim) for each in shapes]
    return max(min(_QUERY_VALUES // max(values, default=1), 16), 1)


class Passes:
    def __init__(self, network: Network, joined: JoinedBlocks | None, uses_triton: bool, uses_graphs: bool) -> None:
        self.cache = Pages()
        self._network = network
        self._model = network.base
        self._head = network.head
        self._joined = joined
        self._one_token = OneToken(joined) if joined else None
        self._triton: Any = None
        if uses_triton:
            from finetune.model.sampling import triton_kernels

            self._triton = triton_kernels
        most_rows = most_graphed_rows(network) if uses_triton and uses_graphs else 0
        self._buckets = [rows for rows in _BUCKETS if rows <= most_rows]
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        """By its rows: each with its logits."""
        self._warm: set[int] = set()
        self._captured_size = 0
        self._flat = torch.empty(0, dtype=torch.int64, device=network.device)
        """The graphs' inputs."""
        self._prompt_tile = prompt_tile(network.facts.attention)

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """[chunks that want them, vocabulary]: the logits. They hold until the next pass."""
        if any(len(chunk.ids) > 1 or not chunk.wants_logits for chunk in chunks):
            return self._forward(self._layout(chunks, self._prompt_tile))
        rows = next((rows for rows in self._buckets if rows >= len(chunks)), None)
        if rows is None:
            return self._forward(self._layout(chunks, 1))
        return self._replay(self._layout([*chunks, *[PADDING] * (rows - len(chunks))], 1))[: len(chunks)]

    def forget(self) -> None:
        """After a pass that failed, whose pages are only partly filled."""
        self.cache = Pages()
        self._drop_graphs()

    def _layout(self, chunks: Sequence[Chunk], tile: int) -> PagedPass:
        vision = self._network.tower.vision if self._network.tower else None
        flat, sizes = flat_inputs(chunks, tile, has_grid=bool(vision and vision.family == "qwen"))
        fields = {"cache": self.cache, "chunks": chunks, "flat": flat, "sizes": sizes, "tile": tile}
        layout = PagedPass((), "", self._network.device, triton=self._triton, **fields)  # type: ignore[arg-type]
        if vision:
            layout.place_images(vision.two_way)
        return layout

    def _forward(self, layout: PagedPass) -> Tensor:
        inputs = layout.inputs
        wants_all = len(inputs.predicting) == len(inputs.ids)

        def only_predicting(_: nn.Module, args: Any) -> Tensor | None:
            return None if wants_all else args[0][:, inputs.predicting.to(args[0].device)]

        options = {"output_router_logits": False} if self._network.facts.experts else {}
        images = showing(self._model, self._network.tower, layout.placed)
        with self._blocks_replaced(layout), self._head.register_forward_pre_hook(only_predicting), images:
            output = self._model(
                input_ids=inputs.ids[None],
                position_ids=inputs.rotary.view(3, 1, -1) if len(inputs.rotary) else inputs.positions[None],
                pack_layout=layout,
                use_cache=False,
                **options,
            )
        logits: Tensor = output.logits[0].to(self._network.device)
        # A model that multiplies by its head's weight without calling the module gives them for every token.
        return logits if len(logits) == len(inputs.predicting) else logits[inputs.predicting]

    @contextmanager
    def _blocks_replaced(self, layout: PagedPass) -> Iterator[None]:
        """Only for a pass, since scoring in between takes the model's own blocks."""
        stand_in: nn.Module | None = self._joined
        if self._one_token and len(layout.inputs.ids) == 1 and len(layout.inputs.pages) <= self._one_token.most_keys:
            stand_in = self._one_token
        tower = self._network.facts.tower
        if layout.placed and tower and tower.levels > 1:  # features are added between the blocks
            stand_in = None
        path, _, name = self._network.facts.blocks.rpartition(".")
        modules = self._model.get_submodule(path)._modules
        own = modules[name]
        modules[name] = nn.ModuleList([stand_in]) if stand_in else own
        try:
            yield
        finally:
            modules[name] = own

    def _replay(self, layout: PagedPass) -> Tensor:
        rows = len(layout.chunks)
        # A graph holds the addresses of the cache and of its inputs, which move when they grow.
        if self._captured_size != self.cache.size or len(layout.flat) > len(self._flat):
            self._drop_graphs()
            self._captured_size = self.cache.size
            self._flat = self._flat.new_zeros(max(2 * len(layout.flat), len(self._flat), _FEWEST_INPUTS))
        if rows not in self._warm:  # Triton compiles, and the tables grow, neither of which can be captured
            self._warm.add(rows)
            return self._forward(layout)

        self._flat[: len(layout.flat)].copy_(layout.flat, non_blocking=True)
        layout.flat = self._flat
        if rows not in self._graphs and not self._capture(layout):
            return self._forward(layout)
        graph, logits = self._graphs[rows]
        graph.replay()
        return logits

    def _capture(self, layout: PagedPass) -> bool:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other, _ in self._graphs.values()), None)
        try:
            # Other threads, such as NCCL's watchdog, go on using the card. The outer block restores our stream,
            # which torch does not do after a capture that failed.
            own_stream = torch.cuda.current_stream() if self._flat.is_cuda else None
            with torch.cuda.stream(own_stream), torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                logits = self._forward(layout)
        except RuntimeError as error:
            if not is_out_of_memory(str(error)):
                raise
            self._buckets = []  # a graph cannot use the memory that the allocator already holds
            return False
        self._graphs[len(layout.chunks)] = (graph, logits)
        return True

    def _drop_graphs(self) -> None:
        self._graphs.clear()
        self._warm.clear()

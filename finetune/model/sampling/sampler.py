"""Many prompts to their completions, for training on rewards and for every verb that answers.

transformers' continuous batching is not used: it draws all rows from one generator, so a sample would depend on
its batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from importlib.util import find_spec

import torch

from finetune.common.errors import FinetuneError, is_out_of_memory
from finetune.model.kernels.attention import without_cudnn
from finetune.model.network import Network
from finetune.model.sampling.batches import Batch, OwnBatch, PagedBatch, needs_own_rope
from finetune.model.sampling.blocks import JoinedBlocks, Shape, block_shapes
from finetune.model.sampling.choice import next_tokens
from finetune.model.sampling.generation import Completion, Generation, Request
from finetune.model.sampling.linears import Copies, prepared_layers
from finetune.model.sampling.passes import Passes
from finetune.plan.hardware import SCAN_PACKAGES

Listener = Callable[[int, Completion, bool], bool | None]
"""Hears of each token: its request's index, the completion so far, and whether that has ended. True ends it."""


class Sampler:
    def __init__(self, network: Network, stop_ids: Collection[int]) -> None:
        self.network = network
        self.stop_ids = frozenset(stop_ids)
        # The fast paths. `prove_sampler` switches off any whose result disagrees with the training pass.
        self.uses_pages = network.execution.attention != "model" and not network.facts.mixers
        """Otherwise the model's own code keeps its cache."""
        self.joins_blocks = self.uses_pages
        self.uses_triton = self.uses_pages and network.device.type == "cuda" and find_spec("triton") is not None
        self.uses_graphs = self.uses_triton
        self.prepares_layers = True
        """Whether linear layers and experts take the forms in `linears.py`, outside of joined blocks."""
        self.uses_scan_packages = any(name in SCAN_PACKAGES for name in network.execution.kernels)
        """Whether a hybrid's own code calls fla and its like."""
        self.mixes_lengths = True
        """Whether prompts of unequal length share the model's own cache, which needs it to heed its mask."""
        self.retries_after_oom = True
        """Whether it goes on after running out of memory. Ranks that sample in lockstep cannot."""
        self._paged: PagedBatch | None = None
        self._own: OwnBatch | None = None

    @contextmanager
    def ready(self, copies: Copies | None = None, reserved_tokens: int = 0) -> Iterator[None]:
        """Inside, no weight may change. They are prepared once, and the cache lasts from one request to the next."""
        if self._own:
            yield
            return
        network = self.network
        execution = network.execution
        was_training = network.training
        attention = execution.attention if self.uses_pages else "model"
        sampling = execution.uncompiled().replace(recompute=0, attention=attention)
        if not self.uses_scan_packages:
            sampling = sampling.with_kernels(name for name in sampling.kernels if name not in SCAN_PACKAGES)
        network.configure(sampling)
        try:
            network.eval()
            copies = copies or Copies(network.dtype, execution.dense_bytes)
            shapes = self._block_shapes if self.uses_pages and self.joins_blocks else None
            joined = JoinedBlocks(network, shapes, copies) if shapes else None
            if self.uses_pages:
                self._paged = PagedBatch(network, Passes(network, joined, self.uses_triton, self.uses_graphs))
                self._paged.reserve(reserved_tokens)
            self._own = OwnBatch(network, self.mixes_lengths, is_beside_pages=self.uses_pages)
            layers = prepared_layers(network.base, copies, joined.layers if joined else ())
            with layers if self.prepares_layers else nullcontext(), without_cudnn():
                yield
        finally:
            self._paged = self._own = None
            network.configure(execution)
            network.train(was_training)

    def sample(self, requests: Sequence[Request], listen: Listener | None = None) -> list[Completion]:
        listen = listen or (lambda *_: None)
        # From the longest prompts down, with equal ones together, and those on one image too.
        order = sorted(range(len(requests)), key=lambda at: _sorting_key(requests[at]))
        with self.ready():
            generations = {index: self.submit(requests[index], partial(listen, index)) for index in order}
            for generation in generations.values():
                while not generation.has_ended:
                    self.step()
            self.step()  # the last rows let go of their memory
        return [generations[index].completion for index in range(len(requests))]

    # One request and one pass at a time, as a server needs them. These work only inside `ready`.

    def submit(
        self, request: Request, listen: Callable[[Completion, bool], bool | None], after: Generation | None = None
    ) -> Generation:
        """A request that goes on `after` a kept one comes before any that waits."""
        room = (self.network.facts.context or math.inf) - len(request.prompt)
        generation = Generation(request, int(min(request.max_tokens, room)), listen)
        batch = self._own if self._paged is None or needs_own_rope(self.network, generation) else self._paged
        assert batch
        generation.earlier_turn = after
        batch.add(generation)
        return generation

    def keep(self, generation: Generation | None) -> None:
        """From its listener, as it ends: its pages stay, unless the rows that are under way need the room."""
        if self._paged and generation:
            self._paged.keep(generation)

    def let_go(self, generation: Generation | None) -> None:
        if self._paged and generation:
            self._paged.let_go(generation)

    @property
    def is_busy(self) -> bool:
        return any(batch.is_busy for batch in self._batches)

    def step(self) -> None:
        """Give a token to each row that is under way. If this raises, every request has been dropped."""
        try:
            for batch in self._batches:
                if batch.is_busy:
                    self._advance(batch)
        except BaseException:
            for batch in self._batches:
                batch.clear()
            raise

    @property
    def _batches(self) -> list[Batch]:
        return [batch for batch in (self._paged, self._own) if batch]

    @cached_property
    def _block_shapes(self) -> list[Shape] | None:
        return block_shapes(self.network)

    def _advance(self, batch: Batch) -> None:
        try:
            drawn = self._draw(batch)
        except (RuntimeError, MemoryError) as error:
            if not (self.retries_after_oom and is_out_of_memory(f"{type(error).__name__}: {error}")):
                raise
            drawn = None
        if drawn is None:
            # Out here the error is gone, and with it the frames that held the batch's tensors.
            if not batch.shrink():
                what = f"There is not enough memory to go on from {batch.longest():,} tokens, even for one answer."
                raise FinetuneError(what, "Free some memory, or use a shorter prompt or answer.")
            torch.cuda.empty_cache()
        for row, (token, log_prob) in drawn or ():
            row.add(token, log_prob, token in self.stop_ids)

    @torch.no_grad()  # which is per thread, so `ready` cannot enter it for a server
    def _draw(self, batch: Batch) -> list[tuple[Generation, tuple[int, float]]]:
        rows, logits = batch.step() or ([], None)
        if logits is None or not rows:
            return []
        return list(zip(rows, next_tokens(logits, rows), strict=True))


def _sorting_key(request: Request) -> tuple[list[str], int, list[int]]:
    return [image.digest for image in request.media], -len(request.prompt), list(request.prompt)

"""Many prompts to their completions, for training on rewards and for every verb that answers.

Requests are decoded in batches, each of as many rows as the cache has room for. A row leaves its batch when it ends. If
memory runs out all the same, the answers under way go on in smaller batches.

transformers' continuous batching is not used: it draws all rows from one generator, so a sample would depend on
its batch.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from finetune.common.errors import FinetuneError, is_out_of_memory
from finetune.model.kernels.attention import without_cudnn
from finetune.model.network import Network
from finetune.model.sampling.caches import OwnCache, PackedCache
from finetune.model.sampling.choice import Request, choose, restrict, stream_of
from finetune.model.sampling.linears import prepared_linears
from finetune.plan.hardware import SCAN_PACKAGES
from finetune.plan.sampling import row_bytes, rows_that_fit


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    """With the stop token, if there was one."""
    log_probs: list[float] = field(default_factory=list)
    has_stopped: bool = False
    """False if it was cut off by its limit or by the model's context."""
    options: list[dict[int, float]] = field(default_factory=list)
    """Under `Request.allowed`: at each token, the log-probability of every one that was allowed."""
    was_forced: bool = False
    """Whether, at some token, the model's likeliest one was not allowed."""

    @property
    def text_ids(self) -> list[int]:
        return self.ids[:-1] if self.has_stopped else self.ids


Listener = Callable[[int, Completion, bool], bool | None]
"""Hears of each token: its request's index, the completion so far, and whether that has ended. True ends it."""


@dataclass(eq=False)
class _Sequence:
    """A request that is being answered."""

    index: int
    request: Request
    limit: int
    completion: Completion = field(default_factory=Completion)
    has_ended: bool = False

    def rest(self) -> Request:
        """What is still to do. Its random numbers go on from where they were."""
        request = self.request
        ids = self.completion.ids
        return replace(request, prompt=[*request.prompt, *ids], drawn=request.drawn + len(ids))

    def add(self, token: int, log_prob: float, is_stop: bool, listen: Listener | None) -> None:
        completion = self.completion
        completion.ids.append(token)
        completion.log_probs.append(log_prob)
        completion.has_stopped = is_stop
        self.has_ended = is_stop or len(completion.ids) == self.limit
        if listen and listen(self.index, completion, self.has_ended):
            self.has_ended = True


class Sampler:
    def __init__(self, network: Network, stop_ids: Collection[int]) -> None:
        self.network = network
        self.stop_ids = frozenset(stop_ids)
        self.uses_packed_cache = network.execution.attention != "model" and not network.facts.mixers
        """`prove_sampler` switches this and the next two off if the result disagrees with the training pass."""
        self.mixes_lengths = True
        """Whether prompts of unequal length share a batch, which a model that ignores its mask cannot allow."""
        self.uses_scan_packages = any(name in SCAN_PACKAGES for name in network.execution.kernels)
        """Whether a hybrid's own code calls fla and its like."""
        self.retries_after_oom = True
        """Whether it goes on after running out of memory. Ranks that sample in lockstep cannot."""
        self._share_of_room = 1.0
        self._is_ready = False

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Around several calls of `sample`, between which no weight changes, so that they are prepared once."""
        if self._is_ready:
            yield
            return
        network = self.network
        execution = network.execution
        was_training = network.training
        attention = execution.attention if self.uses_packed_cache else "model"
        sampling = execution.uncompiled().replace(recompute=0, attention=attention)
        if not self.uses_scan_packages:
            sampling = sampling.with_kernels(name for name in sampling.kernels if name not in SCAN_PACKAGES)
        network.configure(sampling)
        self._is_ready = True
        try:
            with prepared_linears(network.eval().base, execution.dense_bytes), without_cudnn():
                yield
        finally:
            self._is_ready = False
            network.configure(execution)
            network.train(was_training)

    def sample(self, requests: Sequence[Request], listen: Listener | None = None) -> list[Completion]:
        sequences = [_Sequence(index, request, self._limit(request)) for index, request in enumerate(requests)]
        # From the longest prompts down, with equal ones together.
        ordered = sorted(sequences, key=lambda sequence: (-len(sequence.request.prompt), list(sequence.request.prompt)))
        waiting = deque(sequence for sequence in ordered if sequence.limit > 0)
        with self.ready(), torch.no_grad():  # `no_grad` is per thread, so `ready` cannot enter it for a server
            while waiting:
                batch = self._next_batch(waiting)
                if not self._decode_within_memory(batch, listen):
                    waiting.extendleft(sequence for sequence in reversed(batch) if not sequence.has_ended)
        return [sequence.completion for sequence in sequences]

    def _limit(self, request: Request) -> int:
        room = (self.network.facts.context or math.inf) - len(request.prompt)
        return int(min(request.max_tokens, room))

    def _needs_own_rope(self, sequence: _Sequence) -> bool:
        """LongRoPE takes its frequencies from a batch's longest row, so a long row goes only with equal prompts."""
        return len(sequence.request.prompt) + sequence.limit > (self.network.facts.rope_threshold or math.inf)

    def _next_batch(self, waiting: deque[_Sequence]) -> list[_Sequence]:
        room = self._share_of_room * self.network.execution.cache_bytes
        first = waiting.popleft()
        batch = [first]
        new_tokens = first.limit
        while waiting:
            sequence = waiting[0]
            new_tokens = max(new_tokens, sequence.limit)
            columns = len(first.request.prompt) + new_tokens
            if len(batch) >= rows_that_fit(self.network.facts, self._value_bytes, columns, room):
                break
            has_own_rope = self._needs_own_rope(first) or self._needs_own_rope(sequence)
            must_be_equal = has_own_rope or not self.mixes_lengths
            if must_be_equal and first.rest().prompt != sequence.rest().prompt:
                break
            batch.append(waiting.popleft())
        return batch

    @cached_property
    def _value_bytes(self) -> int:
        return int(next(self.network.base.get_input_embeddings().parameters()).element_size())

    def _decode_within_memory(self, batch: list[_Sequence], listen: Listener | None) -> bool:
        """False if memory ran out. All later batches then get half of what this one was taken to need."""
        try:
            self._decode(batch, listen)
            return True
        except (RuntimeError, MemoryError) as error:
            if not (self.retries_after_oom and is_out_of_memory(f"{type(error).__name__}: {error}")):
                raise
            if len(batch) == 1:
                length = len(batch[0].rest().prompt)
                what = f"There is not enough memory to go on from {length:,} tokens, even for one answer at a time."
                raise FinetuneError(what, "Free some memory, or use a shorter prompt or answer.") from None
        # Out here the error is gone, and with it the frames that held the batch's tensors.
        torch.cuda.empty_cache()
        columns = len(batch[0].request.prompt) + max(sequence.limit for sequence in batch)
        needed = len(batch) * row_bytes(self.network.facts, self._value_bytes, columns)
        self._share_of_room = needed / 2 / self.network.execution.cache_bytes
        return False

    def _decode(self, batch: list[_Sequence], listen: Listener | None) -> None:
        is_packed = self.uses_packed_cache and not self._needs_own_rope(batch[0])
        with self.network.attending_by_itself(self.uses_packed_cache and not is_packed):
            requests = {sequence: sequence.rest() for sequence in batch}
            prompts = [request.prompt for request in requests.values()]
            new_tokens = max(sequence.limit - len(sequence.completion.ids) for sequence in batch)
            cache_class = PackedCache if is_packed else OwnCache
            cache = cache_class(self.network, prompts, new_tokens)
            logits = cache.start()  # [rows, vocabulary]
            streams = {sequence: stream_of(request, logits.shape[1]) for sequence, request in requests.items()}
            while True:
                if any(sequence.request.allowed for sequence in batch):
                    logits = _restricted(logits, batch)
                tokens, log_probs = choose(
                    logits, [requests[each] for each in batch], [streams[each] for each in batch]
                )
                for sequence, token, log_prob in zip(batch, tokens.tolist(), log_probs.tolist(), strict=True):
                    sequence.add(token, log_prob, token in self.stop_ids, listen)
                going_on = [row for row, sequence in enumerate(batch) if not sequence.has_ended]
                if not going_on:
                    return
                if len(going_on) < len(batch):
                    rows = _filling_gaps(going_on)
                    cache.keep(rows)
                    batch = [batch[row] for row in rows]
                    tokens = tokens[rows]
                logits = cache.advance(tokens)


def _restricted(logits: Tensor, batch: list[_Sequence]) -> Tensor:
    """The logits of the allowed tokens alone. Each completion notes what the model made of those."""
    allowed = [each.request.allowed(each.completion.ids) if each.request.allowed else None for each in batch]
    restricted = restrict(logits, allowed)
    for sequence, options, favourite in zip(batch, restricted.options, restricted.favourites, strict=True):
        if options:
            completion = sequence.completion
            completion.options[len(completion.ids) :] = [options]  # a token is tried again if memory runs out
            completion.was_forced |= favourite not in options
    return restricted.logits


def _filling_gaps(rows: list[int]) -> list[int]:
    """These rows in the order that moves fewest: the last ones take the places of those that have left."""
    staying = set(rows)
    moving = [row for row in rows if row >= len(rows)]
    return [row if row in staying else moving.pop() for row in range(len(rows))]

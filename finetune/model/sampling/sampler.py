"""Many prompts to their completions, for training on rewards and for every verb that answers.

Requests are decoded in waves, each of as many rows as the key-value cache has room for. A row leaves its wave when it
ends. transformers' continuous batching is not used: it draws all rows from one generator, so a sample would depend on
its batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from finetune.model.network import Network
from finetune.model.sampling.choice import Request, choose, stream_of
from finetune.model.sampling.linears import prepared_linears
from finetune.model.sampling.own_cache import OwnCache
from finetune.model.sampling.packed_cache import PackedCache
from finetune.plan.sampling import MOST_ROWS


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    """With the stop token, if there was one."""
    log_probs: list[float] = field(default_factory=list)
    has_stopped: bool = False
    """False if it was cut off by its limit or by the model's context."""

    @property
    def text_ids(self) -> list[int]:
        return self.ids[:-1] if self.has_stopped else self.ids


Listener = Callable[[int, Completion, bool], bool | None]
"""Hears of each token: its request's index, the completion so far, and whether that has ended. True ends it."""


class Sampler:
    def __init__(self, network: Network, stop_ids: Collection[int]) -> None:
        self.network, self.stop_ids = network, frozenset(stop_ids)
        self.packs = network.execution.attention != "model" and not network.facts.mixers
        """Whether our own cache is used. A guard switches it off if it disagrees with the training pass."""
        self.pads = True
        """Whether unequal prompts share a wave. The same guard switches it off, for a model that ignores its mask."""
        self._is_ready = False

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Around several calls of `sample`, between which no weight changes, so that they are prepared once."""
        if self._is_ready:
            yield
            return
        network, execution, was_training = self.network, self.network.execution, self.network.training
        attention = execution.attention if self.packs else "model"
        network.configure(execution.uncompiled().replace(recompute=0, attention=attention))
        self._is_ready = True
        try:
            with prepared_linears(network.eval().base, execution.dense_bytes):
                yield
        finally:
            self._is_ready = False
            network.configure(execution)
            network.train(was_training)

    def sample(self, requests: Sequence[Request], listen: Listener | None = None) -> list[Completion]:
        completions = [Completion() for _ in requests]
        with self.ready(), torch.no_grad():  # which holds only for one thread, and a server has several
            for wave in self._waves(requests):
                self._decode(wave, requests, completions, listen)
        return completions

    def _limit(self, request: Request) -> int:
        room = (self.network.facts.context or math.inf) - len(request.prompt)
        return int(min(request.max_tokens, room))

    def _rotates_alone(self, request: Request) -> bool:
        """Past a certain length, some models rotate a whole batch by its longest row."""
        return len(request.prompt) + self._limit(request) > (self.network.facts.rope_threshold or math.inf)

    def _waves(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """From the longest prompts down, with equal ones together."""
        possible = (index for index, request in enumerate(requests) if self._limit(request) > 0)
        wave: list[int] = []
        new_tokens = 0
        for index in sorted(possible, key=lambda index: (-len(requests[index].prompt), list(requests[index].prompt))):
            request = requests[index]
            if wave:
                first = requests[wave[0]]
                columns = len(first.prompt) + max(new_tokens, self._limit(request))
                is_full = len(wave) == MOST_ROWS or (len(wave) + 1) * columns > self.network.execution.cache_tokens
                is_apart = not self.pads or self._rotates_alone(first) or self._rotates_alone(request)
                if is_full or (is_apart and first.prompt != request.prompt):
                    yield wave
                    wave, new_tokens = [], 0
            wave.append(index)
            new_tokens = max(new_tokens, self._limit(request))
        yield from [wave] if wave else []

    def _decode(
        self, wave: list[int], requests: Sequence[Request], completions: list[Completion], listen: Listener | None
    ) -> None:
        limits = {index: self._limit(requests[index]) for index in wave}
        is_packed = self.packs and not self._rotates_alone(requests[wave[0]])
        with self.network.attending_by_itself(self.packs and not is_packed):
            prompts = [requests[index].prompt for index in wave]
            cache = (PackedCache if is_packed else OwnCache)(self.network, prompts, max(limits.values()))
            logits = cache.start()
            streams = {index: stream_of(requests[index], logits.shape[1]) for index in wave}
            while True:
                tokens, log_probs = choose(logits, [requests[each] for each in wave], [streams[each] for each in wave])
                going_on = []
                for row, (index, token, log_prob) in enumerate(
                    zip(wave, tokens.tolist(), log_probs.tolist(), strict=True)
                ):
                    completion = completions[index]
                    completion.ids.append(token)
                    completion.log_probs.append(log_prob)
                    completion.has_stopped = token in self.stop_ids
                    has_ended = completion.has_stopped or len(completion.ids) == limits[index]
                    if not ((listen and listen(index, completion, has_ended)) or has_ended):
                        going_on.append(row)
                if not going_on:
                    return
                if len(going_on) < len(wave):
                    rows = _filling_gaps(going_on)
                    cache.keep(rows)
                    wave, tokens = [wave[row] for row in rows], tokens[rows]
                logits = cache.advance(tokens)


def _filling_gaps(rows: list[int]) -> list[int]:
    """These rows in the order that moves fewest: the last ones take the places of those that have left."""
    staying, moving = set(rows), [row for row in rows if row >= len(rows)]
    return [row if row in staying else moving.pop() for row in range(len(rows))]

"""Which requests are decoded together: over the paged cache, or over a model's own."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections import deque

import numpy as np
from torch import Tensor

from finetune.data.tokens.vision import positions_of
from finetune.model.images import placed_in
from finetune.model.network import Network
from finetune.model.sampling.generation import Generation
from finetune.model.sampling.own_cache import OwnCache
from finetune.model.sampling.paged_attention import Chunk
from finetune.model.sampling.pages import SCRATCH
from finetune.model.sampling.passes import Passes
from finetune.plan.sampling import MOST_ROWS, row_bytes, rows_that_fit, token_bytes

# A pass reads this many tokens of prompts at most. That is enough for full speed, and streams under way wait little.
_PROMPT_TOKENS_ON_A_CPU, _PROMPT_TOKENS_ON_A_CARD = 256, 2048
_FEWEST_PROMPT_TOKENS = 16
# A request is let in only if every row could then go on for this many tokens.
_HEADROOM = 32


class Batch(ABC):
    def __init__(self, network: Network) -> None:
        self._network = network
        self._value_bytes = network.dtype.itemsize
        self._waiting: deque[Generation] = deque()
        self._running: list[Generation] = []
        self._restore_room()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, generation: Generation) -> None:
        if generation.earlier_turn:
            self._waiting.appendleft(generation)
        else:
            self._waiting.append(generation)

    @abstractmethod
    def step(self) -> tuple[list[Generation], Tensor] | None:
        """Run one pass, if there is work. Returns the rows that are due a token, and their logits."""

    def shrink(self) -> bool:
        """After memory has run out: start again from the tokens, with half the room. False if there is no less."""
        can_shrink = len(self._running) > 1
        self._most_rows = max(len(self._running) // 2, 1)
        self._requeue()
        return can_shrink

    def clear(self) -> None:
        """Drop every request."""
        self._requeue()
        self._waiting.clear()
        self._restore_room()

    def longest(self) -> int:
        return max((len(row.tokens) for row in (*self._running, *self._waiting)), default=0)

    def _restore_room(self) -> None:
        self._room: float = self._network.execution.cache_bytes
        self._most_rows = MOST_ROWS

    def _requeue(self) -> None:
        self._waiting.extendleft(reversed(self._running))
        self._running = []

    def _next_waiting(self) -> Generation | None:
        while self._waiting and self._waiting[0].has_ended:
            self._waiting.popleft()
        return self._waiting[0] if self._waiting else None


class PagedBatch(Batch):
    """Rows come and go at every pass. If the pages run out, the newest row waits, and later goes on from its tokens."""

    def __init__(self, network: Network, passes: Passes) -> None:
        self._passes = passes
        self._prompt_tokens: int
        self._kept: dict[Generation, list[int]] = {}
        """The pages of rows that have ended a turn and will go on, from the oldest."""
        super().__init__(network)
        self._page_bytes = max(token_bytes(network.facts, self._value_bytes), 1)
        self._logit_bytes = row_bytes(network.facts, self._value_bytes, 0)

    def reserve(self, tokens: int) -> None:
        """Take this much of the room now, which then keeps earlier prompts for as long as it can."""
        self._passes.cache.reserve(min(tokens, self._most_pages(1)))

    def keep(self, row: Generation) -> None:
        self._kept[row] = list(row.pages)
        for page in row.pages:
            self._passes.cache.hold(page)

    def let_go(self, row: Generation) -> None:
        self._passes.cache.release(self._kept.pop(row, ()))

    def step(self) -> tuple[list[Generation], Tensor] | None:
        cache = self._passes.cache
        for row in self._running:
            if row.has_ended:
                self._release(row)
        self._running = [row for row in self._running if not row.has_ended]
        while self._kept and cache.held + self._unread() > self._most_pages(len(self._running)):
            self.let_go(next(iter(self._kept)))
        while len(self._running) > 1 and cache.held + self._unread() > self._most_pages(len(self._running)):
            self._release(self._running[-1])
            self._waiting.appendleft(self._running.pop())

        # Only the newest row can be in the middle of its prompt. Each of the others adds one token.
        chunks = {row: self._next_chunk(row, self._prompt_tokens) for row in self._running}
        budget = self._prompt_tokens - sum(len(chunk.ids) - 1 for chunk in chunks.values())
        while budget > 1 and (newcomer := self._admit()):
            chunks[newcomer] = self._next_chunk(newcomer, budget)
            budget -= len(chunks[newcomer].ids) - 1
        if not chunks:
            return None

        # Rows of like length are neighbours, since plain attention pads them to one.
        rows = sorted(chunks, key=lambda row: (len(chunks[row].ids), len(row.pages)))
        logits = self._passes.run([chunks[row] for row in rows])
        return [row for row in rows if chunks[row].wants_logits], logits

    def shrink(self) -> bool:
        self._room = min(self._room, self._passes.cache.size * self._page_bytes) / 2
        reads_less = self._prompt_tokens > _FEWEST_PROMPT_TOKENS
        self._prompt_tokens = max(self._prompt_tokens // 2, _FEWEST_PROMPT_TOKENS)
        return super().shrink() or reads_less

    def _restore_room(self) -> None:
        super()._restore_room()
        usual = _PROMPT_TOKENS_ON_A_CPU if self._network.device.type == "cpu" else _PROMPT_TOKENS_ON_A_CARD
        self._prompt_tokens = max(min(usual, self._network.execution.pack_tokens), 2)

    def _requeue(self) -> None:
        for row in self._running:
            del row.pages[:]
        self._kept.clear()
        self._passes.forget()
        super()._requeue()

    def _most_pages(self, rows: int) -> int:
        return max(int((self._room - rows * self._logit_bytes) // self._page_bytes), 0)

    def _unread(self) -> int:
        return sum(len(row.tokens) - len(row.pages) for row in self._running)

    def _admit(self) -> Generation | None:
        """The next request, if there is room for it. There always is for one."""
        row = self._next_waiting()
        if row is None or len(self._running) >= self._most_rows:
            return None
        cache = self._passes.cache
        self._running.append(row)
        # The last token runs in any case, for its logits.
        for token in row.keys[:-1]:
            page = cache.find(row.pages[-1] if row.pages else SCRATCH, token)
            if page is None:
                break
            cache.hold(page)
            row.pages.append(page)
        headroom = sum(min(each.limit - len(each.completion.ids) - 1, _HEADROOM) for each in self._running)
        if len(self._running) > 1 and cache.held + self._unread() + headroom > self._most_pages(len(self._running)):
            self._release(self._running.pop())
            return None
        if row.earlier_turn:
            self.let_go(row.earlier_turn)
            row.earlier_turn = None
        return self._waiting.popleft()

    def _next_chunk(self, row: Generation, most: int) -> Chunk:
        cache = self._passes.cache
        most_pages = self._most_pages(len(self._running))
        start = len(row.pages)
        end = min(start + most, len(row.tokens))
        vision = self._network.tower.vision if self._network.tower else None
        if vision and vision.two_way:  # such an image's first token needs the keys of its last
            end = max([end, *(image.end for image in row.request.media if image.start < end)])
        writes = []
        for token in row.keys[start:end]:
            before = row.pages[-1] if row.pages else SCRATCH
            page = cache.find(before, token)
            if page is None:
                page = cache.take(before, token, most_pages)
                writes.append(page)
            else:  # another row has read the same, or does so in this pass
                cache.hold(page)
                writes.append(SCRATCH)
            row.pages.append(page)
        chunk = Chunk(row.tokens[start:end], writes, np.array(row.pages), wants_logits=end == len(row.tokens))
        if not (vision and row.request.media):
            return chunk
        placed = placed_in(row.tokens, row.request.media, vision.token_id, range(start, end))
        if vision.family != "qwen":
            return chunk._replace(placed=placed)
        return chunk._replace(placed=placed, rotary=positions_of(len(row.tokens), row.request.media)[:, start:end])

    def _release(self, row: Generation) -> None:
        self._passes.cache.release(row.pages)
        del row.pages[:]


class OwnBatch(Batch):
    """Rows start together, and leave as they end. To let newcomers in, all of them start again from their tokens."""

    def __init__(self, network: Network, mixes_lengths: bool, is_beside_pages: bool) -> None:
        super().__init__(network)
        self._mixes_lengths = mixes_lengths
        self._is_beside_pages = is_beside_pages
        self._cache: OwnCache | None = None
        self._has_newcomers = False
        self._restart_time = 0.0

    def add(self, generation: Generation) -> None:
        super().add(generation)
        self._has_newcomers = True

    def step(self) -> tuple[list[Generation], Tensor] | None:
        going_on = [index for index, row in enumerate(self._running) if not row.has_ended]
        with self._network.attending_by_itself(self._is_beside_pages):
            if not going_on or (self._has_newcomers and time.monotonic() >= self._restart_time):
                self._requeue()
                return self._start()
            assert self._cache
            if len(going_on) < len(self._running):
                self._cache.keep(going_on)
                self._running = [self._running[index] for index in going_on]
            return self._running, self._cache.advance([row.tokens[-1] for row in self._running])

    def _requeue(self) -> None:
        self._cache = None
        super()._requeue()

    def _start(self) -> tuple[list[Generation], Tensor] | None:
        self._has_newcomers = False
        while (row := self._next_waiting()) and (not self._running or self._may_join(row)):
            self._running.append(self._waiting.popleft())
        if not self._running:
            return None
        started = time.monotonic()
        self._cache = OwnCache(self._network, self._running)
        logits = self._cache.start()
        # Starting again reads all the text again, so at least as long is first spent on writing.
        self._restart_time = 2 * time.monotonic() - started
        return self._running, logits

    def _may_join(self, row: Generation) -> bool:
        rows = [*self._running, row]
        columns = max(len(each.tokens) for each in rows) + max(each.limit - len(each.completion.ids) for each in rows)
        if len(rows) > min(rows_that_fit(self._network.facts, self._value_bytes, columns, self._room), self._most_rows):
            return False
        first = self._running[0]
        must_be_equal = not self._mixes_lengths or any(needs_own_rope(self._network, each) for each in (first, row))
        return not must_be_equal or first.tokens == row.tokens


def needs_own_rope(network: Network, row: Generation) -> bool:
    """LongRoPE takes its frequencies from a batch's longest row, so a long row goes only with equal prompts."""
    return len(row.request.prompt) + row.limit > (network.facts.rope_threshold or math.inf)

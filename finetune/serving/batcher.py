"""One thread that owns the model, and answers requests together. New ones join those that are under way."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from finetune.inference.replies import Delta, ReplyStream
from finetune.model.sampling.generation import Request
from finetune.model.sampling.generation import Completion
from finetune.model.sampling.sampler import Sampler
from finetune.model.sampling.scores import Classified, LabelTree

MOST_AT_ONCE, MOST_WAITING = 32, 64


class Piece(NamedTuple):
    delta: Delta
    tokens: int
    """Of the whole answer so far."""
    finish_reason: str | None


@dataclass(eq=False)
class Ticket:
    request: Request
    stream: ReplyStream
    deliver: Callable[[Piece | Exception], None]
    """Called from the model's thread."""
    wants_label: bool = False
    classified: Classified | None = None
    """Set before a label is delivered."""
    is_cancelled: bool = False
    _answer: Completion = field(default_factory=Completion)

    def rest(self) -> Request:
        request, ids = self.request, self._answer.ids
        return replace(
            request, prompt=[*request.prompt, *ids], max_tokens=request.max_tokens - len(ids), drawn=len(ids)
        )

    def add(self, completion: Completion, has_ended: bool) -> bool:
        """Deliver its newest token. Returns whether the answer is finished."""
        self._answer.ids.append(completion.ids[-1])
        self._answer.has_stopped = completion.has_stopped
        delta = self.stream.read(self._answer, has_ended)
        reason = "stop" if completion.has_stopped or self.stream.has_met_stop else "length" if has_ended else None
        if any(delta) or reason:
            self.deliver(Piece(delta, len(self._answer.ids), reason))
        return bool(reason)


class Batcher:
    def __init__(self, sampler: Sampler, labels: LabelTree | None = None) -> None:
        self.labels = labels
        """If there are any, a chat is answered with one of them."""
        self._sampler, self._waiting, self._stopping = sampler, queue.SimpleQueue[Ticket | None](), threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, tickets: list[Ticket]) -> bool:
        """False if the queue has no room for them."""
        if self._waiting.qsize() + len(tickets) > MOST_WAITING:
            return False
        for ticket in tickets:
            self._waiting.put(ticket)
        return True

    def stop(self) -> None:
        self._stopping.set()
        self._waiting.put(None)
        self._thread.join()

    def _work(self) -> None:
        active: list[Ticket] = []
        while not self._stopping.is_set():
            taken: list[Ticket | None] = [*active] or [self._waiting.get()]
            while len(taken) < MOST_AT_ONCE and not self._waiting.empty():
                taken.append(self._waiting.get())
            tickets = [ticket for ticket in taken if ticket and not ticket.is_cancelled]
            self._classify([ticket for ticket in tickets if ticket.wants_label])
            active = self._answer([ticket for ticket in tickets if not ticket.wants_label])

    def _classify(self, tickets: list[Ticket]) -> None:
        if not (tickets and self.labels):
            return
        try:
            results = self.labels.classify(self._sampler, [ticket.request.prompt for ticket in tickets])
        except Exception as error:
            for ticket in tickets:
                ticket.deliver(error)
            return
        for ticket, classified in zip(tickets, results, strict=True):
            ticket.classified = classified
            ids = classified.label.ids
            # A token at a time, so that a request's limit and stop texts hold as for any answer.
            for length in range(1, len(ids) + 1):
                is_whole = length == len(ids)
                completion = Completion(list(ids[:length]), has_stopped=is_whole)
                if ticket.add(completion, is_whole or length == ticket.request.max_tokens):
                    break

    def _answer(self, tickets: list[Ticket]) -> list[Ticket]:
        """Returns those that were broken off, to go on together with newcomers."""
        unfinished, requests = dict.fromkeys(tickets), [ticket.rest() for ticket in tickets]
        started, due, is_breaking_off = time.monotonic(), None, False

        def listen(index: int, completion: Completion, has_ended: bool) -> bool:
            nonlocal due, is_breaking_off
            ticket, now = tickets[index], time.monotonic()
            if ticket.is_cancelled or self._stopping.is_set() or ticket.add(completion, has_ended):
                del unfinished[ticket]
                return True
            # Going on reads all the text again, so at least as long is first spent on writing.
            due = due or 2 * now - started
            is_breaking_off |= now >= due and len(unfinished) < MOST_AT_ONCE and not self._waiting.empty()
            return is_breaking_off

        try:
            self._sampler.sample(requests, listen)
        except Exception as error:  # such as running out of memory, which the next requests may not
            for ticket in unfinished:
                ticket.deliver(error)
            return []
        return list(unfinished)

"""One thread that owns the model, and answers together all the requests that are waiting when it becomes free."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from finetune.infer.text import TextStream
from finetune.model.sampling.choice import Request
from finetune.model.sampling.sampler import Completion, Sampler

MOST_AT_ONCE, MOST_WAITING = 32, 64


class Piece(NamedTuple):
    text: str
    tokens: int
    """Of the whole answer so far."""
    finish_reason: str | None


@dataclass(eq=False)
class Ticket:
    request: Request
    stream: TextStream
    deliver: Callable[[Piece | Exception], None]
    """Called from the model's thread."""
    is_cancelled: bool = False


class Batcher:
    def __init__(self, sampler: Sampler) -> None:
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
        while not self._stopping.is_set():
            taken = [self._waiting.get()]
            while len(taken) < MOST_AT_ONCE and not self._waiting.empty():
                taken.append(self._waiting.get())
            self._answer([ticket for ticket in taken if ticket and not ticket.is_cancelled])

    def _answer(self, tickets: list[Ticket]) -> None:
        unfinished = set(tickets)

        def listen(index: int, completion: Completion, has_ended: bool) -> bool:
            ticket = tickets[index]
            if ticket.is_cancelled or self._stopping.is_set():
                return True
            text = ticket.stream.read(completion, has_ended)
            reason = "stop" if completion.has_stopped or ticket.stream.has_met_stop else "length" if has_ended else None
            if text or reason:
                ticket.deliver(Piece(text, len(completion.ids), reason))
            if reason:
                unfinished.remove(ticket)
            return bool(reason)

        try:
            self._sampler.sample([ticket.request for ticket in tickets], listen)
        except Exception as error:  # such as running out of memory, which the next requests may not
            for ticket in unfinished:
                ticket.deliver(error)

"""One thread that owns the models, and answers requests together. New ones join those that are under way."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from finetune.common.errors import UsageError
from finetune.inference.replies import Delta, ReplyStream
from finetune.model.sampling.generation import Completion, Generation, Request, TokenScores
from finetune.model.sampling.scores import Classified
from finetune.serving.models import MOST_AT_ONCE, Served

MOST_WAITING = 64


class Piece(NamedTuple):
    delta: Delta
    scored: list[tuple[int, TokenScores]]
    """The tokens since the last piece, if the request asks for their scores."""
    tokens: int
    """Of the whole answer so far."""
    finish_reason: str | None


@dataclass(eq=False)
class Ticket:
    model: Served
    request: Request
    stream: ReplyStream
    deliver: Callable[[Piece | Exception], None]
    """Called from the models' thread."""
    is_streamed: bool
    """Otherwise its only piece is the whole answer."""
    wants_label: bool = False
    classified: Classified | None = None
    """Set before a label is delivered."""
    is_cancelled: bool = False
    _delivered: int = 0

    def add(self, completion: Completion, has_ended: bool) -> bool:
        """Take its newest token. Returns whether the answer is finished."""
        if completion.failure:
            self.deliver(UsageError(f"The answer's form could not be enforced: {completion.failure}.", "Simplify it."))
            return True
        delta = self.stream.read(completion, has_ended)
        reason = "stop" if completion.has_stopped or self.stream.has_met_stop else "length" if has_ended else None
        if not self.is_streamed:
            reply = self.stream.reply
            delta = Delta(reply.content, reply.reasoning, reply.tool_calls)
        if reason or (self.is_streamed and any(delta)):
            scored = list(
                zip(completion.text_ids[self._delivered :], completion.scores[self._delivered :], strict=False)
            )
            self._delivered = len(completion.ids)
            self.deliver(Piece(delta, scored, len(completion.ids), reason))
        return bool(reason)


class Batcher:
    def __init__(self, models: Sequence[Served]) -> None:
        self._models = models
        self._waiting = queue.SimpleQueue[Ticket | None]()
        self._active: dict[Ticket, Generation] = {}
        self._stopping = threading.Event()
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
            is_busy = any(model.sampler.is_busy for model in self._models)
            taken = [] if is_busy else [self._waiting.get()]
            while len(self._active) + len(taken) < MOST_AT_ONCE and not self._waiting.empty():
                taken.append(self._waiting.get())
            for ticket, generation in self._active.items():
                generation.has_ended |= ticket.is_cancelled
            for model in self._models:  # they take turns, a pass each
                self._step(model, [each for each in taken if each and each.model is model and not each.is_cancelled])
            self._active = {ticket: each for ticket, each in self._active.items() if not each.has_ended}

    def _step(self, model: Served, newcomers: list[Ticket]) -> None:
        try:
            for ticket in newcomers:
                if not ticket.wants_label:
                    self._active[ticket] = model.sampler.submit(ticket.request, ticket.add)
            self._classify(model, [ticket for ticket in newcomers if ticket.wants_label])
            model.sampler.step()
        except Exception as error:  # such as running out of memory, which the next requests may not
            under_way = [
                ticket for ticket, each in self._active.items() if ticket.model is model and not each.has_ended
            ]
            for ticket in under_way:
                self._active[ticket].has_ended = True
            for ticket in {*under_way, *newcomers}:
                ticket.deliver(error)

    def _classify(self, model: Served, tickets: list[Ticket]) -> None:
        if not (tickets and model.labels):
            return
        results = model.labels.classify(model.sampler, [ticket.request for ticket in tickets])
        for ticket, classified in zip(tickets, results, strict=True):
            ticket.classified = classified
            ids = classified.label.ids
            # A token at a time, so that a request's limit and stop texts hold as for any answer.
            for length in range(1, len(ids) + 1):
                is_whole = length == len(ids)
                completion = Completion(list(ids[:length]), has_stopped=is_whole)
                if ticket.add(completion, is_whole or length == ticket.request.max_tokens):
                    break

"""A process that holds a run's model and its base, and lets both answer. Questions and answers are lines of JSON."""

from __future__ import annotations

import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from finetune.common.errors import FinetuneError, UsageError
from finetune.common.files import as_fields
from finetune.data.rows.conversations import Conversation
from finetune.inference.episodes import Episode
from finetune.inference.options import Decoding, as_conversation
from finetune.inference.replies import ReplyStream
from finetune.inference.run import Run, existing_folder
from finetune.inference.tuned import Tuned
from finetune.model.sampling.generation import Completion
from finetune.model.sampling.sampler import Sampler
from finetune.scoring.tools import tools_muted
from finetune.serving.models import BASE, serving

TUNED = "tuned"
_DECODING = Decoding.of(512)

Tell = Callable[..., None]
"""Takes the fields of one line."""


class Pair:
    """The tuned model and its base, which answer greedily."""

    def __init__(self, run: str, stack: ExitStack) -> None:
        self._tuned = tuned = Tuned(existing_folder(Run(run)))
        if tuned.is_adapter:  # they share the base's weights
            served = stack.enter_context(serving({TUNED: tuned}, free=False))
            self._samplers = {side: model.sampler for side, model in served.items()}
        else:
            self._samplers = {
                side: stack.enter_context(tuned.sampling(side == TUNED, rows=1)) for side in (TUNED, BASE)
            }

    def answer(self, histories: dict[str, Any], tell: Tell, is_unwanted: Callable[[], bool]) -> None:
        for side in self._samplers:
            try:
                self._ask(side, histories[side], partial(tell, side=side), is_unwanted)
            except UsageError as error:  # such as a chat that has grown too long for one of them
                tell(side=side, error=as_fields(error))
        while any(sampler.is_busy for sampler in self._samplers.values()):
            for sampler in self._samplers.values():  # they take turns, a token each
                sampler.step()

    def _ask(self, side: str, history: list[Any], tell: Tell, is_unwanted: Callable[[], bool]) -> None:
        tuned, sampler = self._tuned, self._samplers[side]
        # Neither a classifier nor a model of plain text was trained on earlier turns.
        is_forgetful = tuned.labels or not tuned.saved.uses_template
        conversation = as_conversation(history[-1:] if is_forgetful else history)
        if tuned.player:
            self._play(sampler, conversation, tell)
        elif tuned.labels and side == TUNED:
            self._classify(sampler, conversation, tell)
        else:
            self._begin(sampler, conversation, tell, is_unwanted)

    def _begin(self, sampler: Sampler, conversation: Conversation, tell: Tell, is_unwanted: Callable[[], bool]) -> None:
        request = self._tuned.request(conversation, _DECODING)
        stream = ReplyStream(self._tuned.replies, request.prompt)

        def listen(completion: Completion, has_ended: bool) -> bool:
            stream.read(completion, has_ended)
            is_cut = has_ended and not completion.has_stopped
            tell(messages=[stream.reply.as_message()], note=f"cut off after {len(completion.ids)} tokens" * is_cut)
            return is_unwanted()

        sampler.submit(request, listen)

    def _classify(self, sampler: Sampler, conversation: Conversation, tell: Tell) -> None:
        tuned = self._tuned
        assert tuned.labels
        request = tuned.request(conversation, _DECODING)
        tuned.check_room_for_label(request.prompt)
        (found,) = tuned.labels.classify(sampler, [request])
        note = f"{tuned.confidence(found):.1%} confident"
        tell(messages=[{"role": "assistant", "content": found.label.name}], note=note)

    def _play(self, sampler: Sampler, conversation: Conversation, tell: Tell) -> None:
        tuned = self._tuned
        assert tuned.player
        start = tuned.start(conversation, _DECODING)

        def watch(episode: Episode, completion: Completion) -> None:
            reply = tuned.replies.read(episode.prompt_ids + episode.ids, completion, start.prompt.tools)
            tell(messages=[*episode.messages, reply.as_message()], note="")

        with tools_muted():
            ((episode, _),) = tuned.player.play(sampler, [start], watch=watch)
        tell(messages=episode.messages, note=episode.note())


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library or a tool prints must not pass for an answer
    questions: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def read_questions() -> None:
        for line in sys.stdin:
            questions.put(json.loads(line))
        os._exit(0)  # the page has ended

    def tell(number: int, **fields: Any) -> None:
        answers.write(json.dumps({"number": number, **fields}) + "\n")

    threading.Thread(target=read_questions, daemon=True).start()
    pair = None
    stack = ExitStack()
    while True:
        question = questions.get()
        if not question:
            continue
        tell_page = partial(tell, question["number"])
        try:
            if pair is None:
                pair = Pair(sys.argv[1], stack)
            tell_page(status="Answering…")
            pair.answer(question["histories"], tell_page, lambda: not questions.empty())
        except Exception as error:  # such as running out of memory
            if not isinstance(error, FinetuneError):
                error = UsageError("The models could not answer.", "Try finetune generate in a terminal.", repr(error))
            tell_page(error=as_fields(error))
        tell_page()


if __name__ == "__main__":
    main()

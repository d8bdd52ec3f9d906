"""The tokens between two of a model's turns: its tools' results, in all that the template puts around them.

The model's own turns are never rendered again. Made-up calls stand in for them, and only what follows is taken.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from finetune.data.read.records import Malformed
from finetune.data.rows.conversations import Conversation, Message, as_given
from finetune.data.tokens.chat import MARK, ChatFormat, any_of, broken
from finetune.data.tokens.spans import Turns
from finetune.data.tokens.text import TextEncoder

CUT = " [cut]"
"""Ends a result of which the model gets only the beginning."""
# Hardly any token is longer, so a huge result need not be tokenized to know that it does not fit.
_CHARACTERS_PER_TOKEN = 64


class Between(NamedTuple):
    ids: list[int]
    texts: list[str]
    """The results, as the model reads them."""


class ResultEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._chat = ChatFormat(tokenizer)
        self._text = TextEncoder(tokenizer)
        self._stop_id = tokenizer.convert_tokens_to_ids(self._chat.stop)
        # Not only the special ones: tags such as </tool_response> are often plain added tokens.
        self._added = re.compile(any_of([token for token in tokenizer.get_added_vocab() if len(token.strip()) > 1]))

    def between(
        self, prompt: Conversation, called: Sequence[Sequence[str]], texts: list[str], room: int
    ) -> Between | None:
        """`called` has the tools' names of each turn so far, and `texts` the last turn's results.

        The longest results are cut so that all fits into `room` tokens. None if not even their frame does.
        """
        texts = [text.encode(errors="replace").decode() for text in texts]  # half a surrogate pair is no character

        def within(characters: int) -> Between:
            shown = [text if len(text) <= characters else text[:characters] + CUT for text in texts]
            text = self._text_between(prompt, called, list(map(self._as_text, shown)))
            ids = self._text.ids(self._chat.stop + text).tolist()  # as in training, it follows a stop token
            return Between(ids[ids.index(self._stop_id) + 1 :], shown)

        longest = min(max(map(len, texts)), _CHARACTERS_PER_TOKEN * max(room, 0))
        if len((whole := within(longest)).ids) <= room:
            return whole
        fitting = bisect(range(longest), room, key=lambda characters: len(within(characters).ids))
        return within(fitting - 1) if fitting else None

    def _as_text(self, text: str) -> str:
        return self._added.sub(lambda found: broken(found[0]), text)

    def _text_between(self, prompt: Conversation, called: Sequence[Sequence[str]], texts: list[str]) -> str:
        with suppress(Malformed):
            return self._rendered(prompt, called, texts)
        # Some templates take only one call a turn.
        return self._rendered(prompt, [names[:1] for names in called], ["\n".join(texts)])

    def _rendered(self, prompt: Conversation, called: Sequence[Sequence[str]], texts: list[str]) -> str:
        messages = list(prompt.messages)
        for turn, names in enumerate(called):
            calls = [_made_up_call(self._as_text(name), turn, place) for place, name in enumerate(names)]
            messages = [*as_given(messages), {"role": "assistant", "content": "", "tool_calls": calls}]
            last_call = prompt._replace(messages=messages)
            results = texts if turn == len(called) - 1 else ["x"] * len(calls)
            messages = messages + [_result(call, text) for call, text in zip(calls, results, strict=True)]

        (written,) = Turns(self._chat, last_call)
        marks = (written.context + written.answer).count(MARK)
        after_call = self._chat.prompt(messages, prompt.tools, prompt.options).split(MARK, marks)[-1]
        # The model has written the call's own end. A template may leave out the stop token before a result.
        end_of_call = written.answer.rpartition(MARK)[2]
        for end in (end_of_call, end_of_call.removesuffix(self._chat.stop)):
            if marks and after_call.startswith(end):
                return after_call.removeprefix(end)
        raise Malformed("the chat template ends a call differently once a result follows it", "")


def _made_up_call(name: str, turn: int, place: int) -> dict[str, Any]:
    """Mistral's templates want an id of nine characters."""
    function = {"name": name, "arguments": {"x": MARK}}
    return {"id": f"c{turn % 10_000:04}{place % 10_000:04}", "type": "function", "function": function}


def _result(call: dict[str, Any], text: str) -> Message:
    return {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": text}

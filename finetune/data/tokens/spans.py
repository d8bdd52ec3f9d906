"""The text that a template makes of a conversation, split into what is given and what is learned.

Spans come from structure alone. For each assistant turn the template renders the inference prompt, then the same
with the answer; the difference is the answer. No generation marks are needed, and no answer is searched for.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from finetune.data.read.records import Malformed
from finetune.data.rows.conversations import Conversation, Message, as_given
from finetune.data.rows.images import IMAGE
from finetune.data.tokens.chat import MARK, MARKED, ChatFormat
from finetune.data.tokens.text import BREAK

# Up to here, rendering every prompt whole is the cheaper way.
_FEW_ANSWERS = 16


class Turn(NamedTuple):
    context: str
    """The text before the answer, exactly as at inference: all of it, or what follows the turn that it continues."""
    answer: str
    """The answer, ending in its stop token."""
    continues: bool = False


class Turns:
    """A conversation's learned turns. They are rendered only as far as they are asked for."""

    def __init__(self, chat: ChatFormat, conversation: Conversation) -> None:
        self._chat = chat.with_options(conversation.options)
        self.messages, self._tools, _ = chat.adapt(conversation)
        self.places = [
            place
            for place, message in enumerate(self.messages)
            if place and message["role"] == "assistant" and "weight" not in message
        ]
        self._may_splice = True
        *before, last = conversation.messages
        is_plain = self.places and "tool_calls" not in last and not conversation.tools and last["role"] == "assistant"
        self.preformatted = chat.preformatted(before, chat.without_stop(last)["content"]) if is_plain else None

    def __iter__(self) -> Iterator[Turn]:
        done, so_far = 0, ""
        while done < len(self.places):
            turns = self._spliced(self.places[done - 1 : 2 * done], so_far) if done >= _FEW_ANSWERS else []
            if not turns:
                prompt, answer, _ = self.whole(self.places[done])
                continues = so_far.endswith(self._chat.stop) and prompt.startswith(so_far)
                turns, so_far = [Turn(prompt[len(so_far) * continues :], answer, continues)], so_far * continues
            so_far += "".join(turn.context + turn.answer for turn in turns)
            done += len(turns)
            yield from turns

    def whole(self, place: int) -> Turn:
        if self.preformatted:
            prompt, answer = self.preformatted
            return Turn(prompt, self._ended(prompt, {**self.messages[place], "content": answer}))
        return self._turn(self.messages[:place], self.messages[place])

    def _spliced(self, places: list[int], so_far: str) -> list[Turn]:
        """The turns after the first of `places`, in linear time, for as long as each continues the one before.

        Each is rendered with only the opening and its predecessor. One whole rendering then proves them all.
        """
        opening = list(itertools.takewhile(lambda message: message["role"] != "assistant", self.messages))
        turns: list[Turn] = []
        for previous, place in itertools.pairwise(places if self._may_splice else []):
            try:
                before = "".join(self._turn(opening, self.messages[previous])[:2])
                prompt, answer, _ = self._turn(opening + self.messages[previous:place], self.messages[place])
            except Malformed:  # the whole may still suit the template
                break
            if not (before.endswith(self._chat.stop) and prompt.startswith(before)):
                break
            turns.append(Turn(prompt[len(before) :], answer, True))
        spliced = so_far + "".join(turn.context + turn.answer for turn in turns)
        if turns and spliced != "".join(self.whole(places[len(turns)])[:2]):  # it numbers its turns, for example
            self._may_splice = False
        return turns if self._may_splice else []

    def _turn(self, before: list[Message], message: Message) -> Turn:
        chat = self._chat
        prompt = chat.render(before, self._tools, generation=True)
        whole = chat.render([*before, message], self._tools)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        elif "tool_calls" in message and "reasoning_content" in message:
            # The prompt has closed its thought, so what the template makes of this one would lack its opening.
            bare = {key: value for key, value in message.items() if key != "reasoning_content"}
            return Turn(prompt, self._thought(prompt, message, self._turn(before, bare).answer))
        else:  # it renders a finished turn unlike the prompt for it, so locate the turn with a stand-in answer
            lead = chat.render([*before, MARKED], self._tools).rpartition(MARK)[0]
            answer = whole[len(os.path.commonprefix([lead, whole])) :]  # noqa: RUF071
        has_reasoning = _holds(answer, message.get("reasoning_content", ""))
        if "tool_calls" in message:
            if not has_reasoning:
                answer = self._thought(prompt, message, re.sub(r"^\s*(<think>\s*)?</think>\s*", "", answer))
        elif not (has_reasoning and whole.startswith(prompt) and _holds(answer, message["content"])):
            # It dropped some of the answer, typically the reasoning. The user's own text is trained instead.
            return Turn(prompt, self._ended(prompt, message))
        answer = answer.removesuffix(chat.after_stop) if answer.endswith(chat.closing) else answer
        ended = answer.rstrip()
        if ended.endswith(chat.stop) or ("tool_calls" in message and ended.endswith(("|>", chat.eos or chat.stop))):
            return Turn(prompt, ended)
        return Turn(prompt, ended + chat.stop)

    def _ended(self, prompt: str, message: Message) -> str:
        return self._thought(prompt, message, message["content"]) + self._chat.ending

    def _thought(self, prompt: str, message: Message, text: str) -> str:
        """`text`, after the message's reasoning in the tags that most models use."""
        if reasoning := message.get("reasoning_content"):
            text = f"<think>\n{reasoning}\n</think>\n\n{text}"
        return text.lstrip().removeprefix("<think>").lstrip() if prompt.rstrip().endswith("<think>") else text


def left_out(conversation: Conversation, text: str, chat: ChatFormat) -> Iterator[str]:
    """The kinds of field that a template was given, up to the last answer, and that are not in its `text`."""
    messages, at = conversation.messages, 0
    last = max(
        (place for place, each in enumerate(messages) if each["role"] == "assistant" and "weight" not in each),
        default=-1,
    )
    text = text.replace(BREAK, "")
    for message in messages[: last + 1]:
        if "images" in message:  # the encoder counts those
            message = {key: value for key, value in message.items() if key != "images"}
            message["content"] = message["content"].split(IMAGE)
        is_plain = len(message) == 2 and isinstance(message["content"], str)
        for path, piece in [("content", message["content"])] if is_plain else _texts(message):
            # A result's name repeats its call's, and at inference too an earlier turn's reasoning is gone.
            if (path, message["role"]) == ("name", "tool") or (path == "reasoning_content" and "weight" in message):
                continue
            if path == "name":  # the turns may well mention it
                is_kept = chat.shows_names
            elif (found := text.find(piece, at)) >= 0:
                is_kept, at = True, found if path == "content" else at
            else:
                said = piece.rpartition("</think>")[2] if "weight" in message else piece
                is_kept = _has_words(text, said.replace(chat.eos, ""))
            if not is_kept:
                yield f"{path} of {'an' if message['role'] == 'assistant' else 'a'} {message['role']} turn"
    if conversation.tools:
        missing = (path for path, piece in _texts(conversation.tools) if not _has_words(text, piece))
        yield from (f"a {path.rpartition('.')[2]!r} within tools" for path in missing)


def left_out_of_prompt(prompt: Conversation, chat: ChatFormat) -> Iterator[str]:
    if len(prompt.messages) == 1 and len(prompt.messages[0]) == 2 and not prompt.tools:
        return  # every template has a place for one question
    answered = prompt._replace(messages=[*as_given(prompt.messages), {"role": "assistant", "content": ""}])
    yield from left_out(answered, chat.prompt(*prompt), chat)


def _texts(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            if not (
                key in ("role", "type", "id", "tool_call_id") and isinstance(item, str) and "arguments" not in path
            ):
                yield from _texts(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, path)
    elif isinstance(value, str):
        yield path, value


def _has_words(text: str, piece: str) -> bool:
    """Templates trim, escape and retag text, which loses nothing."""
    return piece in text or all(
        word in text for word in re.findall(r"[A-Za-z0-9]+", re.sub("</?think>", " ", piece))[:200]
    )


def _holds(answer: str, content: str) -> bool:
    """Templates trim text and rewrite the tags around reasoning; neither loses anything."""
    return content in answer or all(part.strip() in answer for part in re.split("</?think>", content))

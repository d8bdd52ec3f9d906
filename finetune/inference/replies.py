"""Sampled tokens back to text and to replies, all at once or as they come."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from finetune.data.rows.blocks import Tool
from finetune.data.rows.images import MARKER
from finetune.data.rows.prompts import Question
from finetune.data.tokens.chat import MARK, ChatFormat
from finetune.data.tokens.prompting import Prompting
from finetune.data.tokens.replies import Call, Reply, ReplyParser
from finetune.data.tokens.vision import Media
from finetune.model.sampling.generation import Completion
from finetune.scoring.functions import Answer

# A character takes at most four bytes, and so at most four tokens.
_LEAD = 4
# Enough of a prompt to hold all that a template opens an answer with.
_PROMPT_END = 32


def decoded(tokenizer: Any, before: Sequence[int], ids: Sequence[int]) -> str:
    """The text that `ids` add after `before`. By themselves, some tokenizers would drop their first space."""
    lead = list(before[-_LEAD:])
    start, whole = _decode(tokenizer, lead), _decode(tokenizer, [*lead, *ids])
    return whole[len(start) :] if whole.startswith(start) else _decode(tokenizer, ids)


def _decode(tokenizer: Any, ids: Sequence[int]) -> str:
    """With every token kept, since a user's label may be a special one."""
    garbled, parts = _garbled_tokens(tokenizer), []
    for is_garbled, run in itertools.groupby(ids, garbled.__contains__):
        if is_garbled:
            parts += [garbled[token] for token in run]
        else:
            parts.append(tokenizer.decode(list(run), clean_up_tokenization_spaces=False))
    return "".join(parts)


@lru_cache(maxsize=4)
def _garbled_tokens(tokenizer: Any) -> dict[int, str]:
    """A byte-level decoder takes the letters of an added token, such as the ö of Köln, for bytes."""
    added = tokenizer.get_added_vocab().items()
    return {index: text for text, index in added if not text.isascii() and "\ufffd" in tokenizer.decode([index])}


def frame_of(tokenizer: Any, prompting: Prompting) -> tuple[str, str]:
    """What the template puts around every question, which a reader need not see."""
    messages = [{"role": "user", "content": MARK}]
    if prompting.system:
        messages.insert(0, {"role": "system", "content": prompting.system})
    prompt = ChatFormat(tokenizer).prompt(messages, None, prompting.template_options)
    ids = tokenizer.encode(prompt, add_special_tokens=False)
    opening, found, closing = tokenizer.decode(ids, skip_special_tokens=True).partition(MARK)
    return (opening, closing) if found else ("", "")


def without_frame(tokenizer: Any, frame: tuple[str, str], prompt: Sequence[int], media: Sequence[Media] = ()) -> str:
    text = ""
    done = 0
    for image in media:
        text += tokenizer.decode(prompt[done : image.start], skip_special_tokens=True) + MARKER
        done = image.end
    text += tokenizer.decode(prompt[done:], skip_special_tokens=True)
    # Some templates leave out the space before an image.
    return str(text).removeprefix(frame[0].rstrip(" ") if media else frame[0]).removesuffix(frame[1])


class Replies:
    """The one way from tokens to an answer: for the verbs, the metrics, the rewards and the report."""

    def __init__(self, tokenizer: Any, prompting: Prompting | None) -> None:
        """Without `prompting` the model continues plain text, which is not parsed."""
        self.tokenizer = tokenizer
        self.parser = ReplyParser(tokenizer, prompting.has_reasoning) if prompting else None

    @property
    def may_reason(self) -> bool:
        return bool(self.parser and self.parser.thoughts)

    def without_calls(self) -> Replies:
        """For answers that can be no call. Some templates' calls look like any other JSON."""
        replies = copy.copy(self)
        replies.parser = self.parser and self.parser.without_calls()
        return replies

    def read(
        self, prompt: Sequence[int], completion: Completion, tools: list[Tool] | None = None, prefill: str = ""
    ) -> Reply:
        """`prefill` is the start of the answer, with which the prompt ends."""
        text = prefill + decoded(self.tokenizer, prompt, completion.text_ids)
        return self.parse(prompt, text, completion.has_stopped, tools)

    def answer(self, question: Question, origin: str, prompt: Sequence[int], completion: Completion) -> Answer:
        """For scoring. Where the file's own answer spells out reasoning or calls, those are set apart from it too."""
        if self.parser and question.answer:
            right = self.parser.in_text(question.answer, question.tools)
            if right.content != question.answer.strip():
                question = question._replace(answer=right.content, tool_calls=question.tool_calls or right.tool_calls)
        return Answer(question, origin, self.read(prompt, completion, question.tools, question.prefill), completion.ids)

    def parse(self, prompt: Sequence[int], text: str, has_stopped: bool, tools: list[Tool] | None = None) -> Reply:
        if self.parser is None:
            return Reply(text, text=text)
        return self.parser.parse(self.end_of(prompt), text, has_stopped, tools)

    def end_of(self, prompt: Sequence[int]) -> str:
        return decoded(self.tokenizer, (), prompt[-_PROMPT_END:])


class Delta(NamedTuple):
    content: str = ""
    reasoning: str = ""
    tool_calls: Sequence[Call] = ()


class ReplyStream:
    """A reply as it grows. Its deltas add up to the reply, and its calls come with the last."""

    def __init__(
        self, replies: Replies, prompt: Sequence[int], stops: Sequence[str] = (), tools: list[Tool] | None = None
    ) -> None:
        self._replies, self._prompt, self._tools = replies, prompt, tools
        self._stream = TextStream(replies.tokenizer, prompt, stops)
        self._prompt_end, self._text = replies.end_of(prompt), ""
        self.reply = Reply("")

    @property
    def has_met_stop(self) -> bool:
        return self._stream.has_met_stop

    def read(self, completion: Completion, has_ended: bool) -> Delta:
        self._text += self._stream.read(completion, has_ended)
        sent, parser = self.reply, self._replies.parser
        if has_ended or self.has_met_stop or parser is None:
            now = self._replies.parse(self._prompt, self._text, completion.has_stopped, self._tools)
        else:
            now = parser.so_far(self._prompt_end, self._text)
            if not (now.content.startswith(sent.content) and now.reasoning.startswith(sent.reasoning)):
                return Delta()  # more is held back than a moment ago
        self.reply = now
        return Delta(now.content[len(sent.content) :], now.reasoning[len(sent.reasoning) :], now.tool_calls)


class TextStream:
    """Holds back half a character, and whatever may yet become one of `stops`."""

    def __init__(self, tokenizer: Any, before: Sequence[int] = (), stops: Sequence[str] = ()) -> None:
        self._tokenizer, self._before, self._stops = tokenizer, list(before[-_LEAD:]), stops
        self._tokens_read, self._held = 0, ""
        self.has_met_stop = False

    def read(self, completion: Completion, has_ended: bool) -> str:
        """The text that is new since the last call."""
        pending = completion.text_ids[self._tokens_read :]
        text = decoded(self._tokenizer, self._before, pending)
        if text.endswith("\ufffd") and not has_ended and len(pending) < 4 * _LEAD:
            return ""
        self._tokens_read += len(pending)
        self._before, text = (self._before + pending)[-_LEAD:], self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_met_stop = True
            return text[: min(found)]
        sizes = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        cut = len(text) - (0 if has_ended else max(sizes, default=0))
        self._held = text[cut:]
        return text[:cut]

"""Sampled tokens back to text, all at once or as they come."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from finetune.data.tokens.chat import MARK, ChatFormat
from finetune.model.sampling.sampler import Completion

# A character takes at most four bytes, and so at most four tokens.
_LEAD = 4


def decoded(tokenizer: Any, before: Sequence[int], ids: Sequence[int]) -> str:
    """The text that `ids` add after `before`. By themselves, some tokenizers would drop their first space."""
    lead = list(before[-_LEAD:])
    start, whole = (str(tokenizer.decode(each, skip_special_tokens=True)) for each in (lead, [*lead, *ids]))
    return whole[len(start) :] if whole.startswith(start) else str(tokenizer.decode(ids, skip_special_tokens=True))


def frame_of(tokenizer: Any, system: str | None) -> tuple[str, str]:
    """What the template puts around every question, which a reader need not see."""
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": MARK}]
    ids = tokenizer.encode(ChatFormat(tokenizer).prompt(messages), add_special_tokens=False)
    opening, found, closing = tokenizer.decode(ids, skip_special_tokens=True).partition(MARK)
    return (opening, closing) if found else ("", "")


def without_frame(tokenizer: Any, frame: tuple[str, str], prompt: Sequence[int]) -> str:
    return str(tokenizer.decode(prompt, skip_special_tokens=True)).removeprefix(frame[0]).removesuffix(frame[1])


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

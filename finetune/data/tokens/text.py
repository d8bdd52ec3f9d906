"""Text of any length to token ids. A tokenizer takes over a hundred bytes a character, so long text goes in pieces."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator
from functools import cached_property
from typing import Any

BREAK = "\ufdd0"
"""Inside a control token's text, it keeps that from becoming the token. Unicode reserves it for such inner use."""

_PIECE = 1 << 17
_PIECES_AT_ONCE = 4
# Enough of what precedes a text for its first tokens to be those that it has in the whole.
_ANCHOR = 64
_BETWEEN_WORDS = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")


class TextEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._backend = tokenizer, getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is not None:  # tokenizer.json may have stored settings that would cut or pad silently
            self._backend.no_truncation()
            self._backend.no_padding()
        self._before = "", array("i")
        self._tried: set[str] = set()
        self._lost: set[str] = set()

    def lost_characters(self, text: str) -> set[str]:
        """Those that the tokenizer deletes, or turns into its unknown token."""
        if text.isascii() and self._holds_ascii:
            return set()
        return self._lost_among(set(text) - {BREAK})

    @cached_property
    def _holds_ascii(self) -> bool:
        return not self._lost_among(set(map(chr, range(128))))

    def _lost_among(self, characters: set[str]) -> set[str]:
        for character in characters - self._tried:
            self._tried.add(character)
            ids, without = self._batch([f"a{character}a", "aa"])
            if not character.isspace() and (ids == without or self._tokenizer.unk_token_id in ids):
                self._lost.add(character)
        return characters & self._lost

    def ids(self, text: str) -> array[int]:
        if BREAK in text:
            return self._broken(text.split(BREAK))
        if len(text) <= _PIECE:
            return array("i", self._batch([text])[0])
        ids, cuts = array("i"), list(_cuts(text))
        for first in range(0, len(cuts), _PIECES_AT_ONCE):
            spans = [(max(start - _ANCHOR, 0), start, end) for start, end in cuts[first : first + _PIECES_AT_ONCE]]
            anchors = self._batch([text[lead:start] for lead, start, _ in spans])
            anchored = self._batch([text[lead:end] for lead, _, end in spans])
            for (_, start, end), anchor, both in zip(spans, anchors, anchored, strict=True):
                ids.extend(both[len(anchor) :] if both[: len(anchor)] == anchor else self._batch([text[start:end]])[0])
        return ids

    def _broken(self, pieces: list[str]) -> array[int]:
        ids, anchor = self.ids(pieces[0]), self.ids("\n")
        for piece in pieces[1:]:  # by itself it might be given a leading space
            both = self.ids("\n" + piece)
            ids += both[len(anchor) :] if both[: len(anchor)] == anchor else self.ids(piece)
        return ids

    def after(self, before: str, text: str) -> array[int] | None:
        """The ids that `text` adds to what is before it, or None if it merges with that."""
        before = before[-_ANCHOR:]
        if before != self._before[0]:  # usually it is the template's cue for an answer, the same every time
            self._before = before, self.ids(before)
        before_ids = self._before[1]
        both = self.ids(before + text)
        return both[len(before_ids) :] if both[: len(before_ids)] == before_ids else None

    def _batch(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]


def _cuts(text: str) -> Iterator[tuple[int, int]]:
    start = 0
    while start < len(text):
        gap = _BETWEEN_WORDS.search(text, start + _PIECE, start + 2 * _PIECE)
        end = gap.start() if gap else min(start + 2 * _PIECE, len(text))
        yield start, end
        start = end

"""JSON Lines, arrays and pretty-printed objects, streamed, with numbers kept as typed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from finetune.data.read.decoding import lines
from finetune.data.read.records import MAX_DEPTH, MAX_RECORD, Malformed, Note, Record, Row, too_large

_BLOCK = 1 << 18
_SEPARATORS = re.compile(r"[\s,\ufeff\x1a]*")
_WRAPPER = re.compile(r'\s*\{\s*"(data|rows|records|items|examples|train)"\s*:\s*(?=\[\s*\{)')


class Number(str):
    """A JSON number, spelt as in the file: `1.50` stays `1.50`."""


_DECODER = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=Number, strict=False)


def parse(text: str) -> Any:
    try:
        return _shallow(_DECODER.decode(text), text)
    except RecursionError:
        raise _too_deep() from None
    except json.JSONDecodeError as error:
        raise _invalid(error) from None


def with_numbers(value: Any) -> Any:
    """For tool arguments and schemas, where a template must see a number and not a string."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return json.loads(value) if isinstance(value, Number) else value


def looks_like_json(head: str) -> bool:
    return re.match(r'\s*(\{\s*["\'}]|\[\s*([{\[]|"[^\n]*",?\s*["\]]|\]\s*$))', head) is not None


def read_json_rows(file: TextIO, head: str, note: Note) -> Iterator[Row]:
    unindented = [line for line in head.splitlines()[:20] if line.startswith("{") and line.rstrip(" ,").endswith("}")]
    starts_array = head.lstrip().startswith("[") or _WRAPPER.match(head)
    if not starts_array and (unindented or "\n" not in head.strip()):
        return _read_lines(file)
    return _Stream(file).rows(note)


def _read_lines(file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(lines(file), 1):
        if text := line.strip(" \t\r\n,\ufeff\x1a"):
            try:
                yield _record(number, parse(text))
            except Malformed as problem:
                yield Malformed(problem.what, problem.fix, number)


class _Stream:
    def __init__(self, file: TextIO) -> None:
        self.file, self.buffer, self.position, self.line = file, "", 0, 1

    def rows(self, note: Note) -> Iterator[Row]:
        self._fill()
        if wrapper := _WRAPPER.match(self.buffer):
            note(f"rows are taken from its {wrapper[1]!r} list")
            self._advance(wrapper.end())
        in_array = self._peek() == "["
        self._advance(self.position + in_array)
        while (char := self._peek()) and char != "]":
            yield _record(self.line, self._value())
        if in_array and not char:
            raise Malformed("the list never closes", "The file is cut short; export it again.", self.line)
        self._advance(self.position + 1)
        if not wrapper and self._peek():
            raise Malformed("more follows the end of the list", "Keep one list, or one object a line.", self.line)

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
                _shallow(value, self.buffer[self.position : end], self.line)
            except RecursionError:
                raise _too_deep(self.line) from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                line = self.line + self.buffer.count("\n", self.position, error.pos)
                if len(self.buffer) - self.position > MAX_RECORD:
                    raise too_large(self.line) from None
                if not (cut_off and self._fill()):
                    raise _invalid(error, line) from None
            else:
                if end - self.position > MAX_RECORD:
                    raise too_large(self.line)
                self._advance(end)
                return value

    def _peek(self) -> str:
        while True:
            gap = _SEPARATORS.match(self.buffer, self.position)
            self._advance(gap.end() if gap else self.position)
            if self.position < len(self.buffer) or not self._fill():
                return self.buffer[self.position : self.position + 1]

    def _advance(self, end: int) -> None:
        self.line += self.buffer.count("\n", self.position, end)
        self.position = end

    def _fill(self) -> bool:
        rest = self.buffer[self.position :]
        more = self.file.read(max(_BLOCK, len(rest)))
        self.buffer, self.position = rest + more, 0
        return bool(more)


def _record(line: int, value: Any) -> Row:
    if isinstance(value, dict):
        return Record(line, value)
    if isinstance(value, list):
        return Record(line, {"messages": value})
    if type(value) is str:
        return Record(line, {"text": value})
    return Malformed("the row is not a JSON object", 'Write it as {"prompt": "…", "response": "…"}.', line)


def _shallow(value: Any, text: str, line: int = 0) -> Any:
    if text.count("[") + text.count("{") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            children = (item.values() if isinstance(item, dict) else item for item in level)
            level = [child for group in children for child in group if isinstance(child, dict | list)]
        if level:
            raise _too_deep(line)
    return value


def _too_deep(line: int = 0) -> Malformed:
    return Malformed(f"JSON is nested over {MAX_DEPTH} deep", "Flatten the record.", line)


def _invalid(error: json.JSONDecodeError, line: int = 0) -> Malformed:
    what = f"invalid JSON ({error.msg.removesuffix(' at').lower()} at column {error.colno})"
    return Malformed(what, "Mend it: JSON needs double quotes, and every quote and bracket closed.", line)

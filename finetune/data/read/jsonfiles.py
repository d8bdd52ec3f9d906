"""JSON Lines, lists and wrapped lists, one row at a time, with numbers kept as typed."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from finetune.data.read.decoding import lines
from finetune.data.read.records import MAX_RECORD, Malformed, Record, Row, by_name, too_large

MAX_DEPTH = 100
_MAX_COLUMN = 256 * 2**20
_PUNCTUATION = re.compile(r"[\s,:\ufeff\x1a]*")
_FIRST_OBJECT = re.compile(r"\[\s*(?=\{)")

HoldsRows = Callable[[list[str], str, dict[str, Any]], bool]
"""Whether a list inside an object is a table, by the keys before it, its own and its first item."""


class Number(str):
    """A JSON number, spelt as in the file: `1.50` stays `1.50`."""


_DECODER = json.JSONDecoder(
    object_pairs_hook=by_name,
    parse_float=Number,
    parse_int=Number,
    parse_constant=lambda name: None if name == "NaN" else Number(name),  # pandas' missing value
    strict=False,
)


def parse(text: str, line: int = 0) -> Any:
    value, end = _decode(text := text.strip(" \t\r\n,\ufeff\x1a"), 0, line)
    if end < len(text):
        raise _invalid(json.JSONDecodeError("Extra data", text, end), line)
    return value


def read_json_rows(file: TextIO, head: str, holds_rows: HoldsRows) -> Iterator[Row]:
    first, second, *_ = [*itertools.islice(filter(None, map(str.strip, re.split("[\r\n]", head))), 2), "", ""]
    # Either of the first two lines may be the broken one.
    is_listed = first.endswith("[") or (first.startswith("[") and not second.startswith("["))
    if second and not is_listed and (isinstance(_line(first, 0), Record) or re.fullmatch(r"\{.*\}", second)):
        yield from (_line(text, number) for number, text in enumerate(lines(file), 1) if text.strip(" \t\r\n,\x1a"))
        return
    cursor = _Cursor(file)
    while opening := cursor.peek():
        if opening == "{":
            yield from _object(cursor, holds_rows)
        else:
            yield from (cursor.row() for _ in (cursor.members() if opening == "[" else "."))


class _Cursor:
    """Steps through a file's outermost brackets, and leaves each value to `json`, with `reach` characters in view."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.reach, self.text, self.at, self.line = file, MAX_RECORD, "", 0, 1

    def peek(self) -> str:
        while True:
            if len(self.text) - self.at <= self.reach and (more := self.file.read(self.reach // 2)):
                self.text, self.at = self.text[self.at :] + more, 0
            elif (gap := _PUNCTUATION.match(self.text, self.at)) and gap[0]:
                self._advance(gap.end())
            else:
                return self.text[self.at : self.at + 1]

    def value(self, may_be_column: bool = False) -> Any:
        try:
            value, end = _decode(self.text, self.at, self.line, self.reach if may_be_column else MAX_RECORD)
        except Malformed as problem:
            if not (may_be_column and "MiB" in problem.what and self.reach < _MAX_COLUMN):
                raise
            self.reach *= 4
            self.peek()
            return self.value(may_be_column)
        self._advance(end)
        return value

    def row(self, table: str | None = None) -> Row:
        row = _record(self.line, self.value())
        if isinstance(row, Record):
            return row._replace(table=table) if table else row
        row.table = table
        return row

    def members(self) -> Iterator[str]:
        """Stops before each value of the list or object here, with its key."""
        closing = "}" if self.peek() == "{" else "]"
        self._advance(self.at + 1)
        while (char := self.peek()) != closing:
            if not char:
                raise Malformed("the list never closes", "The file is cut short; export it again.", self.line)
            key = str(self.value()) if closing == "}" else ""
            self.peek()
            yield key
        self._advance(self.at + 1)

    def _advance(self, end: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, end), end


def _object(cursor: _Cursor, holds_rows: HoldsRows) -> Iterator[Row]:
    line = cursor.line
    pairs: list[tuple[str, Any]] = []
    wrapper, columns = None, None
    for key in cursor.members():
        if opening := _FIRST_OBJECT.match(cursor.text, cursor.at):
            first = _decode(cursor.text, opening.end(), cursor.line)[0]
            before = [] if wrapper else [name for name, _ in pairs[:50]]
            if first.keys() == columns or holds_rows(before, key, first):
                wrapper, columns = key, set(first)
                yield from (cursor.row(key) for _ in cursor.members())
                continue
        pairs.append((key, cursor.value(may_be_column=cursor.peek() in "[{")))
    yield Record(line, by_name(pairs), wrapper is None, cursor.reach > MAX_RECORD, wrapper)


def _line(text: str, number: int) -> Row:
    try:
        return _record(number, parse(text, number))
    except Malformed as problem:
        problem.cells = {"unread_line": text.strip()}
        return problem


def _record(line: int, value: Any) -> Record | Malformed:
    if type(value) is str and re.match(r'\[\{".*\}\]$', value, re.S):
        return Malformed("the row is JSON inside a JSON string", "Write it out once, without json.dumps.", line)
    is_unnamed = type(value) is list and not any(isinstance(item, dict | list) for item in value)
    if not (is_unnamed and value) and type(value) in (dict, list, str):
        return Record(line, value if type(value) is dict else {"messages" if type(value) is list else "text": value})
    return Malformed("the row is not a JSON object", 'Write it as {"prompt": "…", "response": "…"}.', line)


def _decode(text: str, start: int, line: int, limit: int = MAX_RECORD) -> tuple[Any, int]:
    too_deep = f"JSON is nested over {MAX_DEPTH} deep", "Flatten the record.", line
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise Malformed(*too_deep) from None
    except json.JSONDecodeError as error:
        end = len(text) if error.msg.startswith("Unterminated") else error.pos
        if end - start < limit:
            raise _invalid(error, line + text.count("\n", start, error.pos)) from None
    if end - start >= limit:
        raise too_large(line, limit)
    if end - start > 2 * MAX_DEPTH and text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
        level = [value] if isinstance(value, dict | list) else []
        for _ in range(MAX_DEPTH):
            children = (item.values() if isinstance(item, dict) else item for item in level)
            level = [child for group in children for child in group if isinstance(child, dict | list)]
        if level:
            raise Malformed(*too_deep)
    return value, end


def _invalid(error: json.JSONDecodeError, line: int) -> Malformed:
    what = f"invalid JSON ({error.msg.removesuffix(' at').lower()} at column {error.colno})"
    return Malformed(what, "Mend it: JSON needs double quotes, and every quote and bracket closed.", line)

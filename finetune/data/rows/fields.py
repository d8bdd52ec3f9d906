"""The account of a row's fields.

Whoever reads a field takes it out of the row. What is left afterwards was not read, and is reported, so a layout that
we misjudge cannot lose anything in silence.
"""

from __future__ import annotations

import ast
import copy
import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

from finetune.data.read.jsonfiles import Number, parse
from finetune.data.read.records import Malformed, Unreadable, canonical

T = TypeVar("T")

_HARMLESS = re.compile(
    r"(.*_)?(id|uuid|idx|index|timestamp|signature)|(created|updated)(_at)?|create_time|schema_version|answer_start"
    r"|#|_?unnamed:_0|_index_level.*"
)
# Inside a turn these describe it, and are no part of what was said.
_DESCRIPTIVE = re.compile(
    r"(.*_)?(meta|metadata|source|url|date|time|lang|language|model|status|reason|usage|logprobs|citations|annotations)"
    r"|cache_control|identifier|markdown"
)


@lru_cache(maxsize=1 << 15)
def spelling(key: object) -> str:
    """`toolUse`, `Tool Use` and `tool_use` are one key."""
    return canonical(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)))


def spellings(table: dict[str, str]) -> dict[str, str]:
    """From each word of a table's values to its key."""
    return {word: meaning for meaning, words in table.items() for word in words.split()}


def find(fields: dict[str, Any], *names: str) -> str | None:
    """The key of the first of these names that has a value."""
    keys = {spelling(key): key for key, value in fields.items() if value is not None}
    return next((keys[name] for name in names if name in keys), None)


def take(fields: dict[str, Any], *names: str) -> Any:
    """A list or an object stays in place, until its reader has emptied it."""
    if (key := find(fields, *names)) is None:
        return None
    return fields[key] if isinstance(fields[key], dict | list) else fields.pop(key)


def take_json(fields: dict[str, Any], *names: str) -> Any:
    """Like `take`, for a list or an object that may be stored as JSON text."""
    if (key := find(fields, *names)) is not None and isinstance(fields[key], str):
        fields[key] = None if is_blank(fields[key]) else parse(fields[key])
    return take(fields, *names)


def take_text(value: Any, name: str) -> str:
    """A value as text; a list or an object as JSON, which empties it."""
    text = as_text(value, name)
    if isinstance(value, dict | list):
        value.clear()
    return text


def leftovers(value: Any, path: str = "") -> Iterator[tuple[str, bool]]:
    """The path of each value that is still there, and whether it could be something that was said."""
    if isinstance(value, dict):
        for key, item in value.items():
            if item is not None and not (_is(_HARMLESS, key) and _is_mere_label(item)):
                for found, is_text in leftovers(item, f"{path}.{key}" if path else str(key)):
                    yield found, is_text and not _is(_DESCRIPTIVE, key)
    elif isinstance(value, list | tuple):
        numbers = value and all(isinstance(item, Number | int | float) for item in (value[0], value[-1]))
        for item in value[:1] if numbers else value:  # an embedding is one field
            if item or not isinstance(item, dict):
                yield from leftovers(item, f"{path}.*")
    elif value is not None and (not isinstance(value, str) or value.strip()):
        yield path, type(value) in (str, bytes)


def _is_mere_label(value: Any) -> bool:
    """Whatever its name, a field with words in it is no id."""
    if isinstance(value, str):
        return " " not in value or not re.search(r"[^\W\d]{2} [^\W\d]{2}", value)
    return not any(isinstance(item, dict | list) for item in (value if isinstance(value, list) else [value]))


@lru_cache(maxsize=1 << 15)
def _is(kind: re.Pattern[str], key: object) -> bool:
    return kind.fullmatch(spelling(key)) is not None


class Fields:
    """One row. A column's name may be a path into it, as `answers.text.0`."""

    def __init__(self, row: dict[str, Any]) -> None:
        self._row = row
        self._keys = {canonical(key): key for key in row}
        self._read: list[tuple[Any, Any]] = []
        self._twin: Fields | None = None
        self._in_parts: list[tuple[str, bool]] = []

    def __contains__(self, path: str) -> bool:
        return canonical(path) in self._keys or ("." in path and self._locate(path) is not None)

    def twin(self) -> Fields:
        """A copy, for reading the row a second way. A field counts as read if either way takes it."""
        self._twin = Fields(copy.deepcopy(self._row))
        return self._twin

    def among(self, names: frozenset[str]) -> frozenset[str]:
        """Those of these canonical names that the row has."""
        return names.intersection(self._keys)

    def put(self, path: str, value: T) -> T:
        holder, key = self._require(path)
        holder[key] = value
        return value

    def peek(self, path: str) -> Any:
        holder, key = self._require(path)
        return holder[key]

    def text(self, path: str, name: str) -> str:
        holder, key = place = self._require(path)
        self._read.append(place)
        return as_text(holder[key], name)

    def consume(self, path: str, value: Any, reader: Callable[[Any], T], is_speech: bool = True) -> T:
        """`reader` takes what it understands out of the field's `value`, such as the turns of a conversation."""
        self._read.append(self._require(path))
        result = reader(value)
        if isinstance(value, dict | list) and any(value.values() if isinstance(value, dict) else value):
            self._in_parts += [(found, is_text and is_speech) for found, is_text in leftovers(value, path)]
        return result

    def unread(self) -> dict[str, bool]:
        """Each path that nothing took, and whether it is text inside a turn. The row is spent afterwards."""
        for holder, key in self._read:
            holder[key] = None
        unread = {path: False for path, _ in leftovers(self._row)}
        for path, is_text in self._in_parts:
            unread[path] = is_text or unread.get(path, False)
        if self._twin:
            other = self._twin.unread()
            return {path: is_text or other[path] for path, is_text in unread.items() if path in other}
        return unread

    def _require(self, path: str) -> tuple[Any, Any]:
        key = self._keys.get(canonical(path))
        if place := (self._row, key) if key is not None else self._locate(path):
            return place
        raise Malformed(f"the row has no {path!r}", "Add it. In a table, put a cell with line breaks in double quotes.")

    def _locate(self, path: str) -> tuple[Any, Any] | None:
        holder: Any = self._row
        while isinstance(holder, dict | list):
            if isinstance(holder, dict):  # a key may itself hold dots
                keys = {canonical(str(key)): key for key in holder}
                ends = [len(path), *(dot.start() for dot in re.finditer(r"\.", path))]
                step = next((path[:end] for end in ends if canonical(path[:end]) in keys), None)
                if step is None:
                    break
                key = keys[canonical(step)]
            elif re.fullmatch(r"-?\d{1,9}", step := path.partition(".")[0]) and -len(holder) <= int(step) < len(holder):
                key = int(step)
            else:
                break
            if step == path:
                return holder, key
            if isinstance(holder[key], str) and holder[key].startswith(("{", "[")):
                with suppress(Malformed):
                    holder[key] = spelt_out(holder[key])
            holder, path = holder[key], path[len(step) + 1 :]
        return None


# One value of a row: as text, as plain JSON, or as the list that a table's cell spells out.

_STRING = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")( +(?=['"]))?""")


def is_blank(value: Any) -> bool:
    """For a cell that should hold a list: how spreadsheets and pandas spell its absence."""
    if isinstance(value, str):
        return value.strip().lower() in ("", "null", "none", "nan", "n/a", "[]")
    return not value or value != value


def as_text(value: Any, name: str) -> str:
    """A list or an object becomes JSON, with its numbers as they were typed."""
    if type(value) is str and value.isascii():
        return value
    if value is None or value != value:
        return ""
    if isinstance(value, Unreadable):
        raise value.problem
    if isinstance(value, bytes):
        raise Malformed(f"{name} holds binary data, not text", "If it is an image, name its column in data.images.")
    text = _as_json(value, name) if isinstance(value, dict | list | bool) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Malformed(f"{name} holds half of a surrogate pair", "Remove the broken \\u escape.") from None
    return text


def plain_json(value: Any, name: str) -> Any:
    """A copy for tool arguments and schemas, where a template must see a number and not a string."""
    return json.loads(as_text([value], name))[0]


def spelt_out(cell: str) -> Any:
    """A list or an object in a cell: JSON, or the repr that pandas writes. Raises Malformed if it is neither."""
    try:
        return parse(cell)
    except Malformed as problem:
        # NumPy puts a line break and no comma between items. Within a string's repr, no line break is bare.
        source = re.sub(r"(?<=[}\]'\")])\n *(?=[{\['\"]|array\(|list\()", ", ", cell.strip())
        # Nor does it put one between strings on the same line.
        source = _STRING.sub(lambda found: f"{found[1]}, " if found[2] else found[1], source)
        try:
            with warnings.catch_warnings(action="ignore"):
                return parse(json.dumps(ast.literal_eval(_WithoutNumpy().visit(ast.parse(source, mode="eval")))))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise problem from None


class _WithoutNumpy(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id in ("array", "list") and node.args
        return self.visit(node.args[0]) if is_array else node

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(None) if node.id == "nan" else node


def _as_json(value: Any, name: str) -> str:
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{_as_json(str(key), name)}: {_as_json(item, name)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_as_json(item, name) for item in value) + "]"
    if isinstance(value, Number):
        return str(value)
    is_json = value is None or isinstance(value, str | int | float)
    return json.dumps(value if is_json else as_text(value, name), ensure_ascii=False)

"""One value of a row: as text, as plain JSON, or as the list that a table's cell spells out."""

from __future__ import annotations

import ast
import json
import re
import warnings
from typing import Any

from finetune.data.read.jsonfiles import Number, parse
from finetune.data.read.records import Malformed, Unreadable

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
        raise Malformed(f"{name} holds binary data, not text", "Remove images and audio; only text is trained.")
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
        source = _STRING.sub(lambda found: found[1] + ", " * bool(found[2]), source)  # nor between strings on one line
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

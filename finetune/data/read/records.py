"""What every reader yields, and the limits that keep a broken file from exhausting memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

MAX_RECORD = 16 * 2**20

Note = Callable[[str], None]


class Record(NamedTuple):
    line: int
    fields: dict[str, Any]
    may_be_table: bool = False
    """A JSON object outside any list, as pandas writes for a whole table."""
    must_be_table: bool = False
    """Because it is too large for a row."""
    wraps: str | None = None
    """For the fields around a JSON list of rows: that list's key."""
    blanks_before: int = 0
    """The blank rows of a table, or lines of a list, just above it."""
    table: str | None = None
    """The sheet or the JSON list that it is in."""
    is_hidden: bool = False


class Unread(NamedTuple):
    """Rows that a reader cannot take as rows."""

    line: int
    rows: int
    reason: str


class Doubt(NamedTuple):
    """Lines that may be meant otherwise than they are read."""

    line: int
    lines: int
    what: str
    fix: str


class Unreadable(str):
    """A cell whose value is not known. It is a fault only in a column that is used."""

    problem: Malformed


def unreadable(text: str, what: str, fix: str) -> Unreadable:
    cell = Unreadable(text)
    cell.problem = Malformed(what, fix)
    return cell


class Document(NamedTuple):
    """A stretch of a plain-text file."""

    line: int
    text: str
    is_last: bool


class Malformed(Exception):
    """A row that cannot be used. Readers yield it when they can go on after it, and raise it when they cannot."""

    def __init__(self, what: str, fix: str, line: int = 0, split: list[str] | None = None) -> None:
        """`split` has the cells of a table's row, as far as it could be split. In `cells` they have names."""
        super().__init__(what, fix, line)
        self.split = split or []
        self.cells: dict[str, str] = {}
        self.blanks_before = 0
        self.table: str | None = None
        self.what, self.fix, self.line = what, fix, line


Row = Record | Document | Malformed | Unread | Doubt


def too_large(line: int = 0, limit: int = MAX_RECORD) -> Malformed:
    return Malformed(
        f"a record is over {limit >> 20} MiB", "Split it, or look there for a quote that never closes.", line
    )


@lru_cache(maxsize=1 << 15)
def canonical(name: str) -> str:
    """A column name without case, padding or separators, so that ` User Prompt` is `user_prompt`."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().casefold())


def by_name(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """The last value of a name counts. One that it would hide stays in the row, and so is reported as unused."""
    fields = dict(pairs)
    for name, value in pairs if len(fields) < len(pairs) else ():
        if value != fields[name]:
            is_first = f"{name} (repeated)" not in fields
            fields[f"{name} (repeated)" if is_first else f"{name} {len(fields)} (repeated)"] = value
    return fields

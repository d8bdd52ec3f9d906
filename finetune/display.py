"""One description of a result serves the terminal, `print` and a notebook cell."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

_HTML = '<pre style="white-space:pre-wrap;line-height:1.3;font-family:monospace">{code}</pre>'


class Displayable:
    def __rich__(self) -> RenderableType:
        raise NotImplementedError

    def __str__(self) -> str:
        return self._recorded().export_text()

    def _repr_html_(self) -> str:
        return self._recorded().export_html(inline_styles=True, code_format=_HTML)

    def _recorded(self) -> Console:
        console = Console(file=io.StringIO(), record=True, width=110, force_jupyter=False)
        console.print(self.__rich__())
        return console


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that it cannot drive a terminal."""
    return "".join(repr(char)[1:-1] if char < " " and char not in "\n\t" else char for char in text)


def fields(rows: Iterable[tuple[str, str | Text]]) -> Table:
    """Labels beside values. Values are never read as markup."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(Text(label), Text(printable(value)) if isinstance(value, str) else value)
    return grid


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for title in header:
        result.add_column(Text(title), overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(str(cell))) for cell in row))
    return result


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"

"""All that reaches a terminal, `print` or a notebook cell passes through here, where control characters are spelt out.

ruff refuses `print` and rich's own console anywhere else in the package.
"""

from __future__ import annotations

import io
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType
from rich.progress import MofNCompleteColumn, Progress
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from finetune.common.errors import printable

_HTML = '<pre style="white-space:pre-wrap;line-height:1.3;font-family:monospace">{code}</pre>'


class Terminal(Console):
    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=printable(segment.text))


def say(text: str = "", end: str = "\n", stderr: bool = False) -> None:
    print(printable(text), end=end, file=sys.stderr if stderr else sys.stdout, flush=True)


class Displayable:
    def __rich__(self) -> RenderableType:
        raise NotImplementedError

    def __str__(self) -> str:
        return self._recorded().export_text()

    def _repr_html_(self) -> str:
        return self._recorded().export_html(inline_styles=True, code_format=_HTML)

    def _recorded(self) -> Terminal:
        console = Terminal(file=io.StringIO(), record=True, width=110, force_jupyter=False)
        console.print(self.__rich__(), crop=False)
        return console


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


def plain_table(rows: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> RenderableType:
    """For hundreds of rows, which rich would take seconds to lay out. A row is one line, however wide, as for grep."""
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    columns = [column for column in zip(*cells, strict=True) if any(column[1:])]
    widths = [max(map(cell_len, column)) for column in columns]
    lines = []
    for row in zip(*columns, strict=True):
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        lines.append("  ".join(padded).rstrip())
    body = "".join(f"\n{line}" for line in (*lines[1:], *notes))
    return Segments([Segment(lines[0], Style(bold=True)), Segment(f"{body}\n")])


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def age(seconds: float) -> str:
    days = seconds / 86400
    return f"{days:.0f} days" if days >= 2 else duration(max(seconds, 0))


# Progress of long work: a bar on a terminal, and elsewhere a plain line now and then, so that a log shows life.

_QUIET_SECONDS = 20


@contextmanager
def counting(label: str, total: int, done: int = 0, quiet: bool = False) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number of rows that have just been finished."""
    console, spoke = Terminal(stderr=True, quiet=quiet), time.monotonic()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=total, completed=done)

        def advance(rows: int) -> None:
            nonlocal done, spoke
            done += rows
            bar.advance(task, rows)
            if not console.is_terminal and time.monotonic() - spoke >= _QUIET_SECONDS:
                console.print(f"{label}, {done:,} of {total:,}", highlight=False)
                spoke = time.monotonic()

        yield advance

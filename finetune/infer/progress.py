"""Progress of long work: a bar on a terminal, and elsewhere a plain line now and then, so that a log shows life."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import MofNCompleteColumn, Progress

from finetune.display import Terminal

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

"""How ranks reach the parent: a folder with an append-only file for each. Unlike a pipe it passes any launcher."""

from __future__ import annotations

import json
import signal
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from finetune.run.events import Event

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class Mailbox:
    def __init__(self, folder: Path, sender: str = "parent") -> None:
        self.folder = folder
        self._sender = sender
        self._bytes_read: dict[Path, int] = {}

    def post(self, event: Event) -> None:
        with (self.folder / f"{self._sender}.events").open("a", encoding="utf-8") as file:
            file.write(as_line(replace(event, sender=self._sender)))

    def collect(self) -> list[Event]:
        """The events that have arrived since the last call, oldest first."""
        lines: list[Any] = []
        for path in self.folder.glob("*.events"):
            with path.open("rb") as file:
                file.seek(self._bytes_read.get(path, 0))
                whole_lines, newline, _ = file.read().rpartition(b"\n")  # the last may still be being written
            self._bytes_read[path] = self._bytes_read.get(path, 0) + len(whole_lines + newline)
            lines += map(json.loads, whole_lines.splitlines())
        lines.sort(key=lambda line: line.pop("time"))
        return [_adapter(line.pop("event")).validate_python(line) for line in lines]

    def request_stop(self, number: int) -> None:
        """The one thing that the parent tells running ranks."""
        (self.folder / f"stop.{number}").touch()

    def stop_requested(self) -> int:
        """The signal's number, or 0."""
        return max((int(path.suffix[1:]) for path in self.folder.glob("stop.*")), default=0)


def as_line(event: Event) -> str:
    kind = type(event).__name__
    fields = _adapter(kind).dump_python(event)
    return json.dumps({"time": time.time(), "event": kind, **fields}) + "\n"


@cache
def _adapter(kind: str) -> TypeAdapter[Event]:
    (event_type,) = (each for each in Event.__subclasses__() if each.__name__ == kind)
    return TypeAdapter(event_type)

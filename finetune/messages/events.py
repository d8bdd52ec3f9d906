"""All that a rank can tell the parent, and the mailbox through which it does so."""

from __future__ import annotations

import json
import signal
import time
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from finetune.common.findings import Finding
from finetune.plan.schema import Execution
from finetune.scoring.classification import Doubted, LabelReport
from finetune.scoring.verdict import Verdict

# All that a rank can tell the parent.

Phase = Literal[
    "starting",
    "running the teacher",
    "loading",
    "rehearsing",
    "reference",
    "scoring",
    "searching",
    "training",
    "saving",
]


@dataclass(frozen=True)
class Event:
    sender: str = field(default="parent", kw_only=True)
    """Such as `rank-0`. The mailbox fills it in."""


@dataclass(frozen=True)
class Started(Event):
    pid: int


@dataclass(frozen=True)
class Entered(Event):
    phase: Phase


@dataclass(frozen=True)
class Heartbeat(Event):
    pass


@dataclass(frozen=True)
class Noted(Event):
    text: str


@dataclass(frozen=True)
class Warned(Event):
    finding: Finding


@dataclass(frozen=True)
class Proven(Event):
    """How the steps really run: the plan's way, less whatever the rehearsal switched off."""

    execution: Execution


@dataclass(frozen=True)
class Metrics(Event):
    line: dict[str, Any]
    """Of `metrics.jsonl`."""


@dataclass(frozen=True)
class ReferenceProgress(Event):
    share: float
    """Of the reference pass that is done."""


@dataclass(frozen=True)
class TeacherProgress(Event):
    work: Literal["answers", "targets"]
    done: int
    rows: int
    seconds_left: float


@dataclass(frozen=True)
class Trial:
    """One short run of `train.lr=search`."""

    lr: float
    """The rate of the whole run that it stands for."""
    peak_lr: float
    steps: int
    loss: float | None
    """On held-out data. None if it is not finite."""


@dataclass(frozen=True)
class Tried(Event):
    trial: Trial


@dataclass(frozen=True)
class Searched(Event):
    lr: float
    trials: list[Trial]


@dataclass(frozen=True)
class Assessed(Event):
    verdict: Verdict
    labels: LabelReport | None
    doubted: list[Doubted]


@dataclass(frozen=True)
class Timed(Event):
    """One step of a benchmark."""

    seconds: float
    tokens: int
    flops: float


@dataclass(frozen=True)
class Decoded(Event):
    """A benchmark's speed of sampling, over all of its streams."""

    streams: int
    tokens_per_second: float


@dataclass(frozen=True)
class PeakMemory(Event):
    gib: float


@dataclass(frozen=True)
class Sampled(Event):
    prompt: str
    expected: str
    before: str
    after: str
    images: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Stopping(Event):
    """From the parent itself, when it has passed a signal on."""


@dataclass(frozen=True)
class Done(Event):
    signal: int
    """That stopped the training early, or 0."""
    step: int
    best_step: int | None


@dataclass(frozen=True)
class Refused(Event):
    """One of our own errors, which the parent raises again."""

    error_type: str
    what: str
    fix: str
    evidence: str
    guard: str | None


@dataclass(frozen=True)
class Crashed(Event):
    """Any other exception."""

    error_type: str
    message: str


@dataclass(frozen=True)
class Exited(Event):
    """From the launcher's agent, in the name of a rank that died."""

    code: int


Failure = Refused | Crashed | Exited


# How ranks reach the parent: a folder with an append-only file for each. Unlike a pipe it passes any launcher.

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

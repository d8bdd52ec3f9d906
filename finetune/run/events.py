"""All that a rank can tell the parent."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from finetune.findings import Finding
from finetune.plan.schema import Execution

Phase = Literal["starting", "loading", "rehearsing", "reference", "training", "saving"]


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
class Timed(Event):
    """One step of a benchmark."""

    seconds: float
    tokens: int
    flops: float


@dataclass(frozen=True)
class PeakMemory(Event):
    gib: float


@dataclass(frozen=True)
class Sampled(Event):
    prompt: str
    expected: str
    before: str
    after: str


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

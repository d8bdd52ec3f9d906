"""Every failure a user can meet: its cause, its fix and its exit code."""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata

# Users' text with its control characters spelt out, so that it cannot drive a terminal.

# C0 and C1 controls, overrides of the writing direction, and the stand-ins for a file name's undecodable bytes.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


# Every failure a user can meet: its cause, its fix and its exit code.

_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemoryError|can't allocate memory|^MemoryError|ALLOC_FAILED"
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED"
)


class FinetuneError(Exception):
    """The base of every error raised on purpose."""

    exit_code = 1

    def __init__(self, what: str, fix: str = "", evidence: str = "", guard: str | None = None) -> None:
        super().__init__(what, fix, evidence, guard)
        self.what, self.fix, self.evidence, self.guard = what, fix, evidence, guard

    def __str__(self) -> str:
        return explain(self.what, self.evidence, self.fix, self.guard)


class UsageError(FinetuneError):
    """The user must change something; nothing was trained."""

    exit_code = 2


class ConfigError(UsageError):
    """A key, a value or a recipe is wrong."""


class DataError(UsageError):
    """The data cannot be read, or would teach the wrong thing."""


class Damaged(UsageError):
    """A stored file is missing, or is not as it was written."""

    def __init__(self, path: object, why: str | None, fix: str) -> None:
        super().__init__(f"{path} is {'damaged' if why else 'missing'}.", fix, why or "")

    def __reduce__(self) -> tuple[type[UsageError], tuple[object, ...]]:
        return UsageError, self.args


class GuardError(FinetuneError):
    """A guard stopped the run."""

    exit_code = 3


class ScoringError(GuardError):
    """A reward or a metric failed on an answer."""


class Stopped(FinetuneError):
    """A signal stopped the run; the same call resumes it."""

    def __init__(self, signal: int, what: str, fix: str = "Run the same command again to resume.") -> None:
        super().__init__(what, fix)
        self.signal, self.exit_code = signal, 128 + signal


def explain(what: str, evidence: str, fix: str, guard: str | None) -> str:
    switch = f"{guard} (switch off with guards.skip={guard})" if guard else ""
    details = (("evidence", evidence), ("fix", fix), ("guard", switch))
    lines = [what, *(f"  {label}: " + text.replace("\n", "\n    ") for label, text in details if text)]
    return printable("\n".join(lines))  # Python itself prints an error that a script does not catch


def is_out_of_memory(text: str) -> bool:
    """On a MIG slice the allocator fails an assertion about NVML while it tries to say so."""
    return _OUT_OF_MEMORY.search(text) is not None


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.5)
    return by_lowercase[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A fix for a misspelt name: the nearest choice, then all of them."""
    choices = list(choices)
    if not choices:
        return "There is none to choose from."
    match = nearest(word, choices)
    return (f"Did you mean {match}? " if match else "") + f"Choose from: {listing(choices, 60)}."


def listing(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def missing_extra(feature: str, extra: str) -> UsageError:
    return UsageError(
        f"{feature} needs a package that is not installed.",
        f"In your checkout, run: pip install -c constraints.txt '.[{extra}]'",
    )


def refuse_if_replaced(package: str) -> None:
    """An install in a notebook replaces the files under a loaded package, whose next import then fails obscurely."""
    loaded = getattr(sys.modules.get(package), "__version__", None)
    if loaded and loaded != (installed := metadata.version(package)):
        what = f"{package} {installed} was installed after this Python had imported {loaded}."
        raise UsageError(what, f"Restart Python (in Colab: Runtime, Restart session), or install {package}=={loaded}.")

"""From how the ranks ended to the one error that the user should read."""

from __future__ import annotations

import re
import signal
from pathlib import Path

from finetune import errors
from finetune.errors import FinetuneError, GuardError, Stopped, is_out_of_memory
from finetune.files import redact
from finetune.launch.processes.ranks import Ending
from finetune.run.events import Crashed, Exited, Failure, Refused
from finetune.run.job import Job

_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded|File too large")
_PEER_LOST = re.compile(
    r"PeerLost|by peer|remote process|DistNetworkError|DistStoreError|Broken pipe|gloo.*[Cc]onnection"
)
_RESUME = "Then run the same command, which resumes from the last checkpoint."


def ran_out_of_memory(ending: Ending) -> bool:
    return any(is_out_of_memory(_text(failure)) for failure in ending.failures)


def diagnose(ending: Ending, job: Job) -> FinetuneError | None:
    logs = job.output / "logs"
    if ending.done and not ending.failures and ending.code == 0:
        if number := ending.done.signal:
            return Stopped(number, f"Stopped by {signal.Signals(number).name}; step {ending.done.step} is saved.")
        return None
    if ending.stalled_minutes:
        what = f"No rank made progress for {ending.stalled_minutes:g} minutes while {ending.phase}."
        fix = f"If a pass really takes that long, raise guards.stall_minutes. {_RESUME}"
        return GuardError(what, fix, f"each rank's stack is at the end of its log in {logs}", "stall")
    if ending.signal and not any(isinstance(failure, Refused) for failure in ending.failures):
        return Stopped(ending.signal, f"Stopped by {signal.Signals(ending.signal).name} while {ending.phase}.")
    cause = min(ending.failures or [Exited(ending.code or 1, sender="rank-0")], key=_remoteness)
    rank, log = cause.sender.replace("-", " "), logs / f"{cause.sender}.log"
    if isinstance(cause, Refused):
        error_type: type[FinetuneError] = getattr(errors, cause.error_type)
        return error_type(cause.what, cause.fix, cause.evidence, cause.guard)
    if isinstance(cause, Exited):
        return _died(rank, cause.code, log, ending)
    text = _text(cause)
    if is_out_of_memory(text):
        fix = f"Lower train.pack_tokens or data.max_length, or set train.recompute=all. {_RESUME}"
        return GuardError(
            f"{rank.capitalize()} ran out of memory while {ending.phase}.", fix, text.split("\n")[0][:300]
        )
    if _DISK_FULL.search(text):
        fix = f"Free some space, or lower train.keep_checkpoints. {_RESUME}"
        return GuardError(f"The disk that holds {job.output} is full.", fix, text)
    if _PEER_LOST.search(text):
        fix = "Read the other nodes' output for the cause. The same command resumes, also on fewer nodes."
        return FinetuneError(f"{rank.capitalize()} lost contact with another rank.", fix, text[:300])
    return FinetuneError(f"{rank.capitalize()} failed while {ending.phase}.", f"The traceback is in {log}.", text)


def _text(failure: Failure) -> str:
    return f"{failure.error_type}: {failure.message}" if isinstance(failure, Crashed) else ""


def _remoteness(failure: Failure) -> int:
    """When one rank fails the others soon do too. Its own error, or its death, is the cause."""
    if isinstance(failure, Exited):
        return 1 if failure.code not in (1, -signal.SIGTERM) else 3
    return 2 if _PEER_LOST.search(_text(failure)) else 0


def _died(rank: str, code: int, log: Path, ending: Ending) -> FinetuneError:
    if code == -signal.SIGKILL:
        what = f"{rank.capitalize()} was killed while {ending.phase}, which the kernel does when host memory runs out."
        return FinetuneError(what, f"Give the job more RAM, or lower train.pack_tokens or launch.processes. {_RESUME}")
    log = log if ending.phase != "starting" else log.with_name("launcher.log")
    last = redact(log.read_text(errors="replace")).strip().splitlines()[-3:] if log.exists() else []
    how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
    return FinetuneError(f"{rank.capitalize()} ended with {how} while {ending.phase}.", f"See {log}.", "\n".join(last))

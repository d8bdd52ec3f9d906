"""Start this machine's ranks as fresh processes, relay what they report, and explain how they ended."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from finetune.common import errors
from finetune.common.errors import FinetuneError, GuardError, Stopped, is_out_of_memory
from finetune.common.files import redact
from finetune.launch import settings
from finetune.messages import events
from finetune.messages.events import STOP_SIGNALS, Crashed, Event, Exited, Failure, Mailbox, Refused
from finetune.messages.job import Job
from finetune.prepare.topology import Topology
from finetune.run.folder import RunFolder

# Start this machine's ranks as fresh processes, relay what they report, and leave none behind.

_POLL_SECONDS = 0.05
# After a rank fails, how long the launcher gets to say whether another one died first.
_GRACE_SECONDS = 3
# Other nodes may still be tokenizing, and large weights load slowly, both without a sign of life.
_LEAST_PATIENCE_MINUTES = {"starting": 360, "loading": 30, "saving": 30}


@dataclass
class Ending:
    """What the parent knows once its ranks are gone."""

    phase: events.Phase = "starting"
    done: events.Done | None = None
    failures: list[events.Failure] = field(default_factory=list)
    code: int | None = None
    signal: int = 0
    stalled_minutes: float = 0

    def note(self, event: Event) -> None:
        match event:
            case events.Entered():
                self.phase = event.phase
            case events.Done():
                self.done = event
            case events.Refused() | events.Crashed() | events.Exited():
                self.failures.append(event)


def run_ranks(
    job: Job, topology: Topology, listen: Callable[[Event], None], env: dict[str, str] | None = None
) -> Ending:
    logs = job.output / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="finetune-") as folder, (logs / "launcher.log").open("a") as log:
        mailbox = Mailbox(Path(folder))
        (mailbox.folder / "job.json").write_text(job.model_dump_json(), encoding="utf-8")
        with _relaying_signals(mailbox) as interrupts:
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", *settings.command(job, topology, mailbox.folder)],
                env=settings.environment(job, topology) | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches the parent alone, which asks the ranks to save
            )
            try:
                return _watch(process, mailbox, job, listen, interrupts)
            finally:
                _kill(process)


def _watch(
    process: subprocess.Popen[bytes], mailbox: Mailbox, job: Job, listen: Callable[[Event], None], interrupts: list[int]
) -> Ending:
    ending, ranks = Ending(), dict[str, int]()
    heard, deadline = time.monotonic(), float("inf")
    stop_file = RunFolder(job.output).stop_file
    while True:
        ending.code = process.poll()
        gone = {name for name, pid in ranks.items() if not psutil.pid_exists(pid)}
        for event in mailbox.collect():
            ending.note(event)
            if isinstance(event, events.Started):
                ranks[event.sender] = event.pid
            elif isinstance(event, events.Done):
                ranks.pop(event.sender, None)
            elif isinstance(event, events.Failure):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            listen(event)
            heard = time.monotonic()
        if gone & ranks.keys():  # the others would wait for it in a collective
            _signal(ranks.values(), signal.SIGKILL)
            ranks.clear()
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if job.mode == "train" and stop_file.exists():
            mailbox.request_stop(signal.SIGINT)  # which no batch script takes as a reason to requeue
        if (requested := mailbox.stop_requested()) and not ending.signal:
            ending.signal = requested
            listen(events.Stopping())
        nothing_to_save = ending.phase not in ("training", "saving") or job.mode != "train" or len(interrupts) > 1
        if ending.code is not None or time.monotonic() > deadline or (ending.signal and nothing_to_save):
            return ending
        patience = max(job.config.guards.stall_minutes, _LEAST_PATIENCE_MINUTES.get(ending.phase, 0))
        if time.monotonic() - heard > 60 * patience and "stall" not in job.config.guards.skip:
            _signal(ranks.values(), signal.SIGUSR2)  # each writes its stacks to its log
            _signal(ranks.values(), signal.SIGCONT)
            time.sleep(1)
            ending.stalled_minutes = patience
            return ending
        time.sleep(_POLL_SECONDS)


@contextmanager
def _relaying_signals(mailbox: Mailbox) -> Iterator[list[int]]:
    """Yields the Ctrl-Cs so far: a second one means not to wait for the checkpoint."""
    interrupts: list[int] = []

    def relay(number: int, _frame: object) -> None:
        mailbox.request_stop(number)
        interrupts.extend([number] * (number == signal.SIGINT))

    handled = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    previous = {
        number: signal.signal(number, relay) for number in handled if not (number == signal.SIGHUP and under_nohup)
    }
    try:
        yield interrupts
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _kill(process: subprocess.Popen[bytes]) -> None:
    family: list[psutil.Process] = []
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(process.pid).children(recursive=True)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.kill()
    process.wait()
    psutil.wait_procs(family, timeout=5)  # so that their memory is free for whatever starts next


# From how the ranks ended to the one error that the user should read.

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

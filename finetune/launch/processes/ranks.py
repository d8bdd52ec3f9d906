"""Start this machine's ranks as fresh processes, relay what they report, and leave none behind."""

from __future__ import annotations

import os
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

from finetune.launch.processes import settings
from finetune.prepare.topology import Topology
from finetune.run import events
from finetune.run.events import Event
from finetune.run.job import Job
from finetune.run.mailbox import STOP_SIGNALS, Mailbox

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

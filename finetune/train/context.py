"""What every stage on a rank shares: the job, its group, and the way back to the parent."""

from __future__ import annotations

import os
import re
import resource
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from finetune.common.errors import GuardError
from finetune.common.findings import Finding, enforce
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.messages import events
from finetune.messages.events import Mailbox
from finetune.messages.job import Job
from finetune.objectives.base import DataFacts, Objective, objective_for
from finetune.plan.hardware import GIB
from finetune.run.folder import RunFolder
from finetune.train.engines.group import ProcessGroup


class Context:
    def __init__(self, job: Job, group: ProcessGroup, mailbox: Mailbox) -> None:
        self.job = job
        self.config = job.config
        self.plan = job.plan
        self.group = group
        self.mailbox = mailbox
        self.folder = RunFolder(job.output)
        workload = job.plan.workload
        self.objective: Objective[Any] = objective_for(job.config, DataFacts(workload.max_length, workload.good_share))
        self.examples, self.held_out = job.corpus.split()
        self.held_out = self.held_out.sample(job.config.eval.max_examples)
        self._last_beat = 0.0
        self._beat_seconds = min(10, 6 * job.config.guards.stall_minutes)  # at least ten beats before a stall
        self._stop_watching = group.watch_neighbour(self._node_lost) if job.plan.nodes > 1 else lambda: None

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.job.vocabulary.folder, self.config.model.trust_remote_code)

    def use_rate(self, rate: float) -> None:
        """The rate that a search has chosen."""
        self.plan = self.plan.with_rate(rate)
        self.job = self.job.replace(plan=self.plan)

    def seed_dropout(self, step: int) -> None:
        """That is the only randomness in a step, so no generator needs saving."""
        if self.config.lora.dropout:
            torch.manual_seed(hash((self.config.train.seed, step, self.group.rank)))

    def guard_is_on(self, name: str) -> bool:
        return name not in self.config.guards.skip

    def enforce(self, findings: Iterable[Finding]) -> None:
        """Raise the first fatal finding whose guard is on, and pass the warnings to the user."""
        for warning in enforce(findings, self.config.guards.skip, GuardError):
            self.tell(events.Warned(warning))

    def tell(self, event: events.Event) -> None:
        """For what all ranks agree on, so that the user reads it once."""
        if self.group.is_main:
            self.mailbox.post(event)

    def enter(self, phase: events.Phase) -> None:
        self.mailbox.post(events.Entered(phase))

    def heartbeat(self) -> None:
        if time.monotonic() - self._last_beat > self._beat_seconds:
            self._last_beat = time.monotonic()
            self.mailbox.post(events.Heartbeat())

    @contextmanager
    def beating_while_growing(self, folder: Path) -> Iterator[None]:
        """For a library call that writes for long. A write that hangs still counts as a stall."""
        done = threading.Event()

        def watch() -> None:
            written = 0
            while not done.wait(self._beat_seconds):
                with suppress(OSError):  # a file may be renamed as it is counted
                    before, written = written, sum(file.stat().st_size for file in folder.rglob("*"))
                    if written != before:
                        self.mailbox.post(events.Heartbeat())

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def report_peak_memory(self) -> None:
        """The largest over ranks. A collective."""
        (gib,) = self.group.all_reduce_max(peak_memory_gib(self.group.device))
        self.tell(events.PeakMemory(gib))

    def end_collectives(self) -> None:
        """From here on each rank may exit in its own time."""
        self._stop_watching()
        self.group.all_reduce_max(0)

    def _node_lost(self, reason: str) -> None:
        self.mailbox.post(events.Crashed("PeerLost", reason))
        os._exit(1)


def peak_memory_gib(device: torch.device) -> float:
    """Tensors on a GPU; the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    status = Path("/proc/self/status")  # on Linux, getrusage would count what the parent held when it forked
    if found := re.search(r"VmHWM:\s*(\d+)", status.read_text() if status.exists() else ""):
        return int(found[1]) * 1024 / GIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / GIB

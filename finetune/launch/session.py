"""One launch of a job: start its ranks, retry what can be retried, and keep what they report."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Callable
from typing import Any, TypeVar

from finetune.common.hub import fetch_weights
from finetune.launch.progress import Reporter
from finetune.launch.ranks import diagnose, ran_out_of_memory, run_ranks
from finetune.messages import events
from finetune.messages.job import Job
from finetune.plan.choose import tightened
from finetune.plan.schema import Plan
from finetune.prepare.pipeline import Prepared
from finetune.prepare.topology import Topology
from finetune.run.folder import RunFolder

Callback = Callable[[dict[str, Any]], object]
E = TypeVar("E", bound=events.Event)

_MAX_ATTEMPTS = 4


class Session:
    """One launch of a prepared job, and all that its ranks reported."""

    def __init__(self, prepared: Prepared, topology: Topology, reporter: Reporter, callback: Callback | None = None):
        self.prepared = prepared
        self.topology = topology
        self.reporter = reporter
        self.plan = prepared.plan
        """A tighter one takes its place if the rehearsal runs out of memory."""
        self.execution = prepared.plan.execution
        """How the steps really run: the plan's way, less whatever the rehearsal switched off."""
        self.findings = list(prepared.warnings)
        self.notes: list[str] = []
        self._events: list[events.Event] = []
        self._callback = callback
        self._folder: RunFolder | None = None

    def launch(self, job: Job) -> None:
        """Run the ranks to their end, and raise what went wrong. Two failures before step 1 are worth another try."""
        for files in (job.files, *job.other_models):
            fetch_weights(files)
        if job.mode == "train" and self.topology.is_main:
            self._folder = RunFolder(job.output)
        env: dict[str, str] = {}
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            try:
                ending = run_ranks(job.replace(plan=self.plan), self.topology, self._listen, env)
            finally:
                self.reporter.close()
                shutil.rmtree(job.features_folder, ignore_errors=True)
            if (error := diagnose(ending, job)) is None:
                return
            before_training = ending.phase in ("loading", "rehearsing")
            may_retry = before_training and self.topology.is_whole_job and attempt < _MAX_ATTEMPTS
            if may_retry and error.guard == "all_reduce" and not env:
                env = {"NCCL_P2P_DISABLE": "1"}
                self.note("The ranks could not add a tensor together; trying again without peer-to-peer.")
            elif may_retry and ran_out_of_memory(ending) and (plan := self._tighter(job)):
                self.plan, self.execution = plan, plan.execution
                settings = "; ".join(
                    f"{key} {plan.reasons[key].split(':')[0]}" for key in ("strategy", "pack_tokens", "recompute")
                )
                self.note(f"The rehearsal ran out of memory; trying a tighter plan ({settings}).")
            else:
                raise error

    def note(self, text: str) -> None:
        self.notes.append(text)
        self.reporter.say(text)

    def reported(self, event_type: type[E]) -> list[E]:
        return [event for event in self._events if isinstance(event, event_type)]

    def peak_memory_gib(self) -> float | None:
        return max((peak.gib for peak in self.reported(events.PeakMemory)), default=None)

    def _tighter(self, job: Job) -> Plan | None:
        problem = dataclasses.replace(self.prepared.problem, kernels=self.execution.kernels)
        if job.resume and job.config.train.optimizer_traits.bitsandbytes:  # its state is tied to the strategy
            problem = dataclasses.replace(problem, config=problem.config.updated({"strategy": self.plan.strategy}))
        return tightened(problem, self.plan)

    def _listen(self, event: events.Event) -> None:
        self.reporter.on(event)
        if self._folder:
            self._folder.append_event(event)
        match event:
            case events.Metrics(line):
                self._call_back(line)
            case events.Warned(finding):
                self.findings.append(finding)
                self.reporter.warn(finding)
            case events.Noted(text):
                self.note(text)
            case events.Proven(execution):
                self.execution = execution
            case events.Searched(rate):
                self.plan = self.plan.with_rate(rate)
                self._events.append(event)
            case events.Timed() | events.Decoded():
                self._events.append(event)
            case events.Done() | events.PeakMemory() | events.Sampled() | events.Assessed():
                self._events.append(event)

    def _call_back(self, line: dict[str, Any]) -> None:
        try:
            if self._callback:
                self._callback(line)
        except Exception as error:
            self._callback = None
            self.note(f"The callback raised {error!r}; the run goes on without it.")

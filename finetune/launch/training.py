"""The parent's side of a run: claim the folder, launch, retry what can be retried, and record how it ended."""

from __future__ import annotations

import dataclasses
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from finetune.config.schema import Config
from finetune.errors import FinetuneError, Stopped, UsageError
from finetune.files import remove, write_json, write_text
from finetune.findings import Finding, enforce
from finetune.guards.preflight import check_disk, versions
from finetune.hub import fetch_weights
from finetune.infer.run import Run, describe
from finetune.launch.processes.diagnosis import diagnose, ran_out_of_memory
from finetune.launch.processes.ranks import run_ranks
from finetune.launch.progress import Reporter
from finetune.plan.choose import tightened
from finetune.plan.schema import Plan
from finetune.prepare.pipeline import Prepared, prepare, topology_of
from finetune.prepare.topology import Topology
from finetune.run import checkpoints, events
from finetune.run.folder import FORMAT, RunFolder
from finetune.run.job import Job
from finetune.run.report import write_report

Callback = Callable[[dict[str, Any]], object]
E = TypeVar("E", bound=events.Event)

_MAX_ATTEMPTS = 4
_SAMPLE_FIELDS = ("prompt", "expected", "before", "after")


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

    def launch(self, job: Job) -> None:
        """Run the ranks to their end, and raise what went wrong. Two failures before step 1 are worth another try."""
        fetch_weights(job.files)
        env: dict[str, str] = {}
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            try:
                ending = run_ranks(job.replace(plan=self.plan), self.topology, self._listen, env)
            finally:
                self.reporter.close()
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
        if job.resume and job.config.train.optimizer != "adamw":  # its state is tied to the strategy
            problem = dataclasses.replace(problem, config=problem.config.updated({"strategy": self.plan.strategy}))
        return tightened(problem, self.plan)

    def _listen(self, event: events.Event) -> None:
        self.reporter.on(event)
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
            case events.Done() | events.PeakMemory() | events.Sampled() | events.Timed():
                self._events.append(event)

    def _call_back(self, line: dict[str, Any]) -> None:
        try:
            if self._callback:
                self._callback(line)
        except Exception as error:
            self._callback = None
            self.note(f"The callback raised {error!r}; the run goes on without it.")


def train(config: Config, quiet: bool = False, callback: Callback | None = None) -> Run:
    """Plan the job, then start it in its folder, or resume it there."""
    topology = topology_of(config)
    reporter, prepared = Reporter(quiet or not topology.leads), prepare(config, topology)
    job = prepared.job()
    folder, session = RunFolder(job.output), Session(prepared, topology, reporter, callback)
    folder.refuse_if_foreign(job.identity)
    if folder.is_finished():
        reporter.say(f"This job has already finished in {job.output}; nothing was changed. To repeat it, set output.")
        return Run(job.output)
    enforce(check_disk(job.plan, job.files, job.output if topology.leads else None), job.config.guards.skip, UsageError)
    if not topology.leads:  # another node owns the run folder
        session.launch(job)
        return Run(job.output)
    with folder.locked():
        folder.refuse_if_foreign(job.identity)  # again, now that nobody else can claim it
        reporter.introduce(prepared, job.output)
        layout = checkpoints.optimizer_layout(config.train.optimizer, job.plan)
        resume = checkpoints.newest_sound(folder.checkpoints, layout, session.note)
        step = checkpoints.read_progress(resume).step if resume else 0
        if resume:
            reporter.say(f"Resuming after step {step}.")
        folder.begin(config, job.identity, job.corpus.split()[1], step)
        write_text(folder.path / "plan.json", job.plan.model_dump_json(indent=2))
        try:
            session.launch(job.replace(resume=resume))
        except (FinetuneError, KeyboardInterrupt) as error:
            with suppress(OSError):  # a full disk must not hide the error that says so
                _record(
                    folder,
                    session,
                    error if isinstance(error, FinetuneError) else Stopped(signal.SIGINT, "Interrupted."),
                )
            raise
        _record(folder, session, None)
    reporter.show(describe(Run(job.output)))
    return Run(job.output)


def check(config: Config, quiet: bool = False) -> tuple[Finding, ...]:
    """Every guard, and no training. The run folder is left alone."""
    topology = topology_of(config)
    reporter, prepared = Reporter(quiet or not topology.leads), prepare(config, topology)
    job, session = prepared.job(), Session(prepared, topology, reporter)
    RunFolder(job.output).refuse_if_foreign(job.identity)
    enforce(check_disk(job.plan, job.files, job.output), job.config.guards.skip, UsageError)
    reporter.introduce(prepared)
    launch_aside(session, job.replace(mode="check"))
    reporter.say(f"Every guard passed. Peak memory was {session.peak_memory_gib() or 0:.2f} GiB per device.", "green")
    return tuple(session.findings)


def launch_aside(session: Session, job: Job) -> None:
    """In a scratch folder, which is kept for its logs only if something fails."""
    scratch = Path(tempfile.mkdtemp(prefix=f"finetune-{job.mode}-"))
    session.launch(job.replace(output=scratch))
    remove(scratch)


def _record(folder: RunFolder, session: Session, error: FinetuneError | None) -> None:
    metrics, plan, done = folder.metrics(), session.plan, session.reported(events.Done)
    steps = [line for line in metrics if "loss" in line]
    evaluations = {line["step"]: line["eval_loss"] for line in metrics if "eval_loss" in line}
    saved_step = steps[-1]["step"] if steps else 0
    if done and session.prepared.requested.eval.keep_best:
        saved_step = done[0].best_step or saved_step
    summary = {
        "format": FORMAT,
        "status": "finished" if error is None else "stopped" if isinstance(error, Stopped) else "failed",
        "steps": steps[-1]["step"] if steps else 0,
        "world_size": plan.world_size,
        "strategy": plan.strategy,
        "execution": session.execution.model_dump(mode="json"),
        "tokens_per_second": sum(line["tokens"] for line in steps) / sum(line["seconds"] for line in steps)
        if steps
        else None,
        "peak_memory_gib": session.peak_memory_gib(),
        "predicted_memory_gib": plan.predicted_memory_gib,
        "loss": steps[-1]["loss"] if steps else None,
        "eval_loss": evaluations.get(saved_step),
        "saved_step": None if error else saved_step,
        "error": error and str(error),
        "findings": [dataclasses.asdict(finding) for finding in session.findings],
        "notes": session.notes,
        "samples": [{key: getattr(each, key) for key in _SAMPLE_FIELDS} for each in session.reported(events.Sampled)],
        "data": session.prepared.data.report.model_dump(mode="json", exclude={"findings", "shown"}),
        "versions": versions(),
    }
    write_text(folder.path / "plan.json", plan.model_dump_json(indent=2))
    write_report(folder, summary)
    write_json(folder.summary_file, summary)

"""The parent's side of a run: claim the folder, find where to go on, launch, and record how it ended."""

from __future__ import annotations

import dataclasses
import json
import shlex
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.common.errors import FinetuneError, GuardError, Stopped, UsageError
from finetune.common.files import as_shown, redact, remove
from finetune.common.findings import Finding, enforce
from finetune.common.stored import DESCRIPTION, REBUILD, read_record
from finetune.config.schema import Config
from finetune.guards.preflight import check_disk, versions
from finetune.inference.run import Run, describe
from finetune.launch.progress import Reporter
from finetune.launch.session import Callback, Session
from finetune.messages import events
from finetune.messages.job import Job
from finetune.prepare.pipeline import prepare, topology_of
from finetune.prepare.topology import Topology
from finetune.report.page import render_report
from finetune.run import checkpoints, metrics, recovery
from finetune.run.folder import FORMAT, RunFolder


def train(config: Config, quiet: bool = False, callback: Callback | None = None) -> Run:
    """Plan the job, then start it in its folder, or resume it there."""
    topology = topology_of(config)
    reporter = Reporter(quiet or not topology.is_main)
    prepared = prepare(config, topology)
    job = prepared.job()
    folder = RunFolder(job.output)
    session = Session(prepared, topology, reporter, callback)
    folder.refuse_if_foreign(job.identity, config)
    job = job.replace(id=folder.id_for(job))
    if not recovery.needs_ranks(folder, job):
        reporter.say(f"This job has already finished in {job.output}; nothing was changed. To repeat it, set output.")
        return _unless_worse(Run(job.output), job.config)
    _refuse_small_disk(job, topology)
    if not topology.is_main:  # another node owns the run folder
        session.launch(job)
        return Run(job.output)
    with folder.locked():
        remove(folder.stop_file)  # it was meant for an earlier attempt
        folder.refuse_if_foreign(job.identity)  # again, now that nobody else can claim it
        reporter.introduce(prepared, job.output)
        job = _begin(folder, session, job)
        try:
            session.launch(job)
        except (FinetuneError, KeyboardInterrupt) as error:
            ending = error if isinstance(error, FinetuneError) else Stopped(signal.SIGINT, "Interrupted.")
            with suppress(OSError):  # a full disk must not hide the error that says so
                write_summary(folder, session, ending)
            raise
        write_summary(folder, session, None)
    reporter.show(describe(Run(job.output)))
    return _unless_worse(Run(job.output), job.config)


def _unless_worse(run: Run, config: Config) -> Run:
    verdict = run.verdict
    if verdict and verdict.status == "worse":
        fix = f"It is saved in {run.model_path} all the same. Try: {verdict.advice}"
        enforce([Finding("verdict", verdict.sentence, verdict.lines()[1], fix)], config.guards.skip, GuardError)
    return run


def _refuse_small_disk(job: Job, topology: Topology) -> None:
    output = job.output if topology.is_main else None  # only the main node writes the run
    enforce(
        check_disk(job.plan, job.files, output, job.teacher.files if job.teacher else None),
        job.config.guards.skip,
        UsageError,
    )


def _begin(folder: RunFolder, session: Session, job: Job) -> Job:
    """Find the checkpoint to go on from, and bring the folder back to it."""
    if resume := recovery.newest_sound(folder, job, session.note):
        progress = checkpoints.read_progress(resume)
        if progress.layout != checkpoints.optimizer_layout(job.config.train.optimizer, job.plan):
            what = f"The optimizer state in {resume} can be resumed only with {progress.layout}."
            raise UsageError(what, "Resume as it ran. With train.optimizer=adamw a run resumes under any strategy.")
        best = recovery.best_available(folder, resume, job, session.note) if job.config.eval.keep_best else None
        job = job.replace(resume=resume, best=best)
        if folder.is_finished():
            session.note(
                f"The model or another file of {folder.path} is missing or damaged, and is rebuilt from {resume.name}."
            )
        session.reporter.say(f"Resuming after step {progress.step}.")
    elif folder.has_work():
        session.reporter.say("No checkpoint is there, so training starts from step 1.")
    notes = list(folder.write_job(job))
    notes += folder.rewind(resume)
    for text in notes:
        session.note(text)
    return job


def check(config: Config, quiet: bool = False) -> tuple[Finding, ...]:
    """Every guard, and no training. The run folder is left alone."""
    topology = topology_of(config)
    reporter = Reporter(quiet or not topology.is_main)
    prepared = prepare(config, topology)
    job = prepared.job()
    session = Session(prepared, topology, reporter)
    RunFolder(job.output).refuse_if_foreign(job.identity, config)
    _refuse_small_disk(job, topology)
    reporter.introduce(prepared)
    launch_aside(session, job.replace(mode="check"))
    reporter.say(f"Every guard passed. Peak memory was {session.peak_memory_gib() or 0:.2f} GiB per device.", "green")
    return tuple(session.findings)


def launch_aside(session: Session, job: Job) -> None:
    """Run the job in a scratch folder, which is kept for its logs only if something fails."""
    scratch = Path(tempfile.mkdtemp(prefix=f"finetune-{job.mode}-"))
    session.launch(job.replace(output=scratch))
    remove(scratch)


# `summary.json`: how a run ended.

_SAMPLE_FIELDS = ("prompt", "expected", "before", "after", "images")


def write_summary(folder: RunFolder, session: Session, error: FinetuneError | None) -> None:
    plan = session.plan
    lines, _ = metrics.read(folder.metrics_file)
    steps = [line for line in lines if "loss" in line]
    evaluations = {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}

    last_logged = 0
    tokens_per_second = None
    if steps:
        last_logged = steps[-1]["step"]
        tokens_per_second = sum(line["tokens"] for line in steps) / sum(line["seconds"] for line in steps)
    last_step = max((done.step for done in session.reported(events.Done)), default=last_logged)

    saved_step = last_step
    if error is None:
        status = "finished"
        # Under `eval.keep_best`, the model may be that of an earlier step.
        saved_step = read_record(folder.model / DESCRIPTION, REBUILD, dict).get("step") or last_step
    elif isinstance(error, Stopped):
        status = "stopped"
    else:
        status = "failed"

    searches = session.reported(events.Searched)
    summary = {
        "format": FORMAT,
        "status": status,
        "steps": last_step,
        "world_size": plan.world_size,
        "strategy": plan.strategy,
        "execution": session.execution.model_dump(mode="json"),
        "tokens_per_second": tokens_per_second,
        "peak_memory_gib": session.peak_memory_gib(),
        "predicted_memory_gib": plan.predicted_memory_gib,
        "loss": steps[-1]["loss"] if steps else None,
        "eval_loss": evaluations.get(saved_step),
        "saved_step": None if error else saved_step,
        **_assessment(folder, session, is_finished=error is None),
        "search": next(({"lr": each.lr, "trials": list(map(vars, each.trials))} for each in searches), None),
        "error": error and str(error),
        "findings": [dataclasses.asdict(finding) for finding in session.findings],
        "notes": session.notes,
        "samples": [{key: getattr(each, key) for key in _SAMPLE_FIELDS} for each in session.reported(events.Sampled)],
        "data": session.prepared.data.report.model_dump(mode="json", exclude={"findings", "shown"}),
        "versions": versions(),
        "command": redact(session.prepared.requested.command()),
    }
    folder.write({"plan.json": plan.model_dump_json(indent=2).encode(), "metrics.jsonl": metrics.as_bytes(lines)})
    publish_summary(folder, summary)


def _assessment(folder: RunFolder, session: Session, is_finished: bool) -> dict[str, Any]:
    reported = session.reported(events.Assessed)
    if not (reported and is_finished):
        return {"verdict": None, "labels": None, "doubted": []}
    assessed = reported[-1]
    verdict = assessed.verdict
    requested = session.prepared.requested
    if verdict.settings:
        advice = requested.command(verdict.settings | {"output": as_shown(folder.next_free())})
    else:
        show_data = requested.command(without=["output"]).replace("finetune", "finetune data", 1)
        advice = verdict.command(shlex.quote(as_shown(folder.path)), show_data)
    return {
        "verdict": verdict.replace(advice=redact(advice)).model_dump(mode="json"),
        "labels": assessed.labels and assessed.labels.model_dump(mode="json"),
        "doubted": [row.model_dump(mode="json") for row in assessed.doubted],
    }


def publish_summary(folder: RunFolder, summary: dict[str, Any]) -> None:
    """Write `report.html`, and then `summary.json`, which marks the run as ended."""
    text = json.dumps(summary, indent=2, ensure_ascii=False) + "\n"
    folder.write({"report.html": render_report(folder, summary).encode(), "summary.json": text.encode()})

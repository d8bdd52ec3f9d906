"""`summary.json`: how a run ended."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from finetune.errors import FinetuneError, Stopped
from finetune.files import redact
from finetune.guards.preflight import versions
from finetune.launch.session import Session
from finetune.run import events, metrics
from finetune.run.folder import FORMAT, RunFolder
from finetune.run.report import render_report
from finetune.saved_files import DESCRIPTION, REBUILD
from finetune.stored import read_record

_SAMPLE_FIELDS = ("prompt", "expected", "before", "after")


def write_summary(folder: RunFolder, session: Session, error: FinetuneError | None) -> None:
    lines, plan = metrics.read(folder.metrics_file)[0], session.plan
    steps = [line for line in lines if "loss" in line]
    evaluations = {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}
    last_step = max((done.step for done in session.reported(events.Done)), default=steps[-1]["step"] if steps else 0)
    saved_step = last_step if error else read_record(folder.model / DESCRIPTION, REBUILD, dict).get("step") or last_step
    summary = {
        "format": FORMAT,
        "status": "finished" if error is None else "stopped" if isinstance(error, Stopped) else "failed",
        "steps": last_step,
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
        "command": redact(session.prepared.requested.command()),
    }
    folder.write({"plan.json": plan.model_dump_json(indent=2).encode(), "metrics.jsonl": metrics.as_bytes(lines)})
    publish_summary(folder, summary)


def publish_summary(folder: RunFolder, summary: dict[str, Any]) -> None:
    """With its report. The summary comes last, since it says that the run has ended."""
    text = json.dumps(summary, indent=2, ensure_ascii=False) + "\n"
    folder.write({"report.html": render_report(folder, summary).encode(), "summary.json": text.encode()})

"""trl's trainer as a baseline: at its defaults, and at the best setting that a short search finds."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from finetune.bench.result import Trial
from finetune.errors import FinetuneError
from finetune.hub import fetch_weights
from finetune.launch.processes.settings import environment
from finetune.launch.progress import Reporter
from finetune.prepare.topology import Topology
from finetune.run.job import Job
from finetune.scoring.rewards import fetch_models


def settings_to_time(job: Job, reporter: Reporter) -> dict[str, dict[str, Any]]:
    fetch_weights(job.files)
    fetch_models(job.reward_models)
    reporter.say("Searching for trl's best setting…", "dim")
    tried = _worker(job, {"search": True})
    for settings, speed in tried:
        reporter.say(f"  {speed:,.0f} tokens/s: {settings}" if speed else f"  out of memory: {settings}", "dim")
    return {"trl_default": {}, "trl": max(tried, key=lambda pair: pair[1])[0]}


def time_trl(job: Job, settings: dict[str, Any], warm_up: int) -> Trial | None:
    """None if it runs out of memory."""
    found = _worker(job, {"settings": settings, "warm_up": warm_up})
    return found and Trial(*found)


def _worker(job: Job, request: dict[str, Any]) -> Any:
    """In the very environment that our own ranks get."""
    with tempfile.TemporaryDirectory(prefix="finetune-trl-") as name:
        folder = Path(name)
        (folder / "job.json").write_text(job.replace(output=folder).model_dump_json(), encoding="utf-8")
        command = [sys.executable, "-P", "-m", "finetune.bench.trl_trainer", name, json.dumps(request)]
        done = subprocess.run(command, env=environment(job, Topology()), capture_output=True, text=True, check=False)
        if done.returncode:
            raise FinetuneError("The trl baseline failed.", "Run without --baseline.", done.stderr.strip()[-1500:])
        return json.loads((folder / "result.json").read_text())

"""A process that prepares one job for the form: JSON comes in, and its rows, its plan and its folder go out."""

from __future__ import annotations

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from finetune.common.errors import FinetuneError
from finetune.common.files import as_fields
from finetune.config.compose import compose
from finetune.data.tokens.vision import image_paths
from finetune.prepare.model_source import shape_of
from finetune.prepare.pipeline import prepare, topology_of
from finetune.prepare.preview import preview
from finetune.run.folder import RunFolder
from finetune.ui.access import Roots

_ROWS_SHOWN = 3


def _prepare(roots: Roots, overrides: dict[str, Any], name: str, found: dict[str, Any]) -> None:
    """`found` gets each result as it is known, and the stage that is under way."""
    config = compose(None, overrides)

    found["stage"] = "model"
    shape_of(config.model)

    found["stage"] = "data"
    report = preview(config, None, _ROWS_SHOWN)
    rows = {"headline": report.headline(), "shown": [each.model_dump() for each in report.shown], "notes": report.notes}
    found["rows"] = rows

    found["stage"] = "plan"
    prepared = prepare(config, topology_of(config))
    plan = prepared.plan

    found["stage"] = "data"
    if report.images:
        del found["rows"]
        for examples in prepared.data.corpus.split():
            for example in examples:
                for path in image_paths(example.media):
                    roots.image(path)
        found["rows"] = rows
    speed = [("Speed", str(plan.speed))] if plan.speed else []
    found["plan"] = [*plan.brief(), *speed, *(("Note", note) for note in plan.notes)]
    found["warnings"] = [{"what": each.what, "fix": each.fix, "evidence": each.evidence} for each in prepared.warnings]

    found["stage"] = "folder"
    job = prepared.job()
    folder = RunFolder(roots.runs / (name or job.output.name))
    folder.refuse_if_foreign(job.identity)
    found["run"] = str(folder.path)
    found["is_finished"] = folder.is_finished()


def main() -> None:
    request = json.load(sys.stdin)
    found: dict[str, Any] = {}
    try:
        with redirect_stdout(sys.stderr):
            _prepare(Roots(*map(Path, request["roots"])), request["overrides"], request["name"], found)
    except FinetuneError as error:
        found["error"] = as_fields(error)
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()

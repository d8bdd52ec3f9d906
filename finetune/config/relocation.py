"""The paths in a run's own recipe, after the run or its whole project has been moved or copied."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.common.errors import ConfigError
from finetune.config.scorers import parse_scorer


def map_paths(tree: dict[str, Any], change: Callable[[str], str]) -> None:
    """Change each path that a run's recipe holds. People edit it, so any key may be missing."""

    def section(name: str) -> dict[str, Any]:
        return tree[name] if isinstance(tree.get(name), dict) else {}

    model, data = section("model"), section("data")
    places = [(model, "name"), (model, "chat_template"), (data, "path"), (data, "eval_path")]
    places += [(source, "path") for source in data.get("mix") or () if isinstance(source, dict)]
    for holder, key in places:
        if isinstance(holder.get(key), str):
            holder[key] = change(holder[key])
    for holder, key in ((section("reward"), "functions"), (section("eval"), "metrics")):
        if isinstance(holder.get(key), list):
            with suppress(ConfigError):  # the schema explains it
                scorers = [parse_scorer(str(text)) for text in holder[key]]
                holder[key] = [str(each._replace(source=each.source and change(each.source))) for each in scorers]


def relocate(tree: dict[str, Any], run: Path) -> None:
    """A file is looked for in its place relative to the run, then where it was, and last among the run's copies."""
    record: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError):  # whoever opens the run reports a damaged record
        record = dict(json.loads((run / "job.json").read_bytes()))
    if not record:
        return
    run = run.absolute()

    def find(name: str) -> str:
        if not os.path.isabs(name):  # noqa: PTH117
            return name
        beside = os.path.normpath(run / os.path.relpath(name, record["folder"])) if record.get("folder") else name
        kept = run / record.get("kept", {}).get(name, Path(name).name)
        choices = [beside, name, str(kept)] if kept.is_file() else [beside, name]
        return next(filter(_exists, choices), name)

    map_paths(tree, find)


def _exists(name: str) -> bool:
    return Path(name).exists() or bool(glob.has_magic(name) and next(glob.iglob(name, recursive=True), None))  # noqa: PTH207

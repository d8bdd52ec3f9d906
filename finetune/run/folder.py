"""The run folder: whose it is, and the files in it."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from finetune.config.schema import Config
from finetune.data.examples import Example, Examples
from finetune.errors import UsageError
from finetune.files import atomic, cache_folder, read_json, remove, write_json, write_text
from finetune.plan.schema import Plan
from finetune.run.identity import differences

FORMAT = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.checkpoints, self.logs = path / "model", path / "checkpoints", path / "logs"
        self.metrics_file, self.summary_file = path / "metrics.jsonl", path / "summary.json"

    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = read_json(self.summary_file) if self.summary_file.exists() else {}
        if summary.get("format", FORMAT) > FORMAT:
            raise UsageError(f"{self.path} was written by a newer finetune.", "Upgrade finetune.")
        return summary

    def metrics(self) -> list[dict[str, Any]]:
        text = self.metrics_file.read_text(encoding="utf-8") if self.metrics_file.exists() else ""
        return [json.loads(line) for line in text.rpartition("\n")[0].splitlines()]  # a kill can leave half a line

    def plan(self) -> Plan:
        return Plan.model_validate_json((self.path / "plan.json").read_bytes())

    def is_finished(self) -> bool:
        return self.summary().get("status") == "finished"

    def refuse_if_foreign(self, identity: dict[str, Any]) -> None:
        """Reads only. A run that failed before its first step has nothing to lose, so another job may replace it."""
        marker = self.path / "job.json"
        if self.path.is_file() or (not marker.exists() and any(map(_is_content, self._entries()))):
            raise UsageError(f"{self.path} exists and is not a run folder.", "Set output to a new or empty folder.")
        if not (marker.exists() and self.has_work()):
            return
        if differing := differences(read_json(marker)["identity"], identity):
            evidence = "\n".join(f"{key}: {there} there, {here} here" for key, (there, here) in differing.items())
            fix = "Set output to a new folder, or restore these settings to resume."
            raise UsageError(f"{self.path} holds another job.", fix, evidence)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel drops the lock when its holder dies, so none is ever stale."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise UsageError(f"{self.path} cannot be written.", "Set output to another folder.", str(error)) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                what = f"Another process is already running in {self.path}."
                raise UsageError(what, "Wait for it or stop it, or set output to another folder.") from None
            yield

    def begin(self, config: Config, identity: dict[str, Any], held_out: Examples, step: int) -> None:
        """Record the job, and forget whatever happened after `step`, which is about to happen again."""
        write_json(self.path / "job.json", {"format": FORMAT, "identity": identity})
        write_text(self.path / "config.yaml", yaml.safe_dump(self._recipe(config), sort_keys=False, allow_unicode=True))
        kept = [line for line in self.metrics() if step and line["step"] <= step]
        write_text(self.metrics_file, "".join(json.dumps(line) + "\n" for line in kept))
        for leftover in (*self.path.glob(".*.partial"), *self.checkpoints.glob(".*.partial"), self.summary_file):
            remove(leftover)
        self._write_held_out(list(held_out))

    def append_metrics(self, line: dict[str, Any]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")

    def sync_metrics(self) -> None:
        with self.metrics_file.open("a") as file:
            os.fsync(file.fileno())

    def held_out(self) -> list[Example]:
        if not (self.path / "held_out.npz").exists():
            return []
        with np.load(self.path / "held_out.npz") as stored:
            ids, supervised = (np.split(stored[name], stored["ends"][:-1]) for name in ("ids", "supervised"))
            return list(map(Example, ids, supervised, stored["origins"].tolist()))

    def _write_held_out(self, examples: list[Example]) -> None:
        """Kept with the run, so that `finetune eval` needs neither the data file nor the token cache."""
        remove(self.path / "held_out.npz")
        if examples:
            with atomic(self.path / "held_out.npz") as partial, partial.open("wb") as file:
                np.savez_compressed(
                    file,
                    ids=np.concatenate([example.ids for example in examples]),
                    supervised=np.concatenate([example.supervised for example in examples]),
                    ends=np.cumsum([len(example.ids) for example in examples]),
                    origins=np.array([example.origin for example in examples]),
                )

    def _recipe(self, config: Config) -> dict[str, Any]:
        """Every key, so that a later release's defaults cannot change it, with paths that work from anywhere."""
        tree = config.as_recipe()
        del tree["output"]
        data = tree["data"]
        places = [(tree["model"], "name"), (tree["model"], "chat_template"), (data, "path"), (data, "eval_path")]
        for section, key in (*places, *((source, "path") for source in data["mix"])):
            path = Path(section[key] or "").expanduser().absolute()
            if section[key] and path.parent == cache_folder("rows"):  # given from Python, so it has no other home
                section[key] = str(self.path / path.name)
                with suppress(shutil.SameFileError):
                    shutil.copyfile(path, section[key])
            elif section[key] and (path.exists() or "*" in section[key]):
                section[key] = str(path)
        return tree

    def _entries(self) -> list[Path]:
        return list(self.path.iterdir()) if self.path.is_dir() else []

    def has_work(self) -> bool:
        return self.model.exists() or any(self.checkpoints.glob("step-*")) or any("loss" in m for m in self.metrics())


def _is_content(entry: Path) -> bool:
    """Another node or the scheduler may have started logging before the first node arrives."""
    return entry.name not in ("logs", "launch", "lost+found") and not entry.name.startswith(".")

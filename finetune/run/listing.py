"""`finetune runs`: what each run under a folder is, how it stands, and how it differs from the others.

Only a run's small files are read, so that hundreds are listed at once.
"""

from __future__ import annotations

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

import yaml
from rich.console import RenderableType
from rich.text import Text

from finetune.common.display import Displayable, age, plain_table
from finetune.common.errors import Damaged, UsageError
from finetune.common.files import as_shown, digest, file_digest, is_locked
from finetune.common.stored import DESCRIPTION, REBUILD, check_form, read_record
from finetune.config.schema import Config
from finetune.run.folder import Record, RunFolder
from finetune.scoring.verdict import is_lower_better, score_as_text

Status = Literal["starting", "running", "submitted", "finished", "stopped", "failed", "killed", "damaged"]

_CONTENT = "data.path (content)"
_OWN_FILES = ("job.json", "plan.json", "trained.npz", "held_out.npz")
_NOT_SETTINGS = ("output", "model.shape", "cards")
# With more differing settings than this, a run shows only those that are not at their defaults.
_FEW_SETTINGS = 6
_LONGEST_SETTING = 44
_YAML = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Listed:
    path: Path
    status: Status
    modified: float
    """When it last wrote anything, in seconds since 1970."""
    recipe: dict[str, Any] = field(default_factory=dict)
    """By dotted key."""
    verdict: str | None = None
    metric: str | None = None
    score: float | None = None
    held_out: str | None = None
    """A mark that runs share if they were scored on the same rows, in the same way."""
    error: str | None = None

    # These depend on the other runs.
    rank: int | None = None
    place: str = ""
    """The rank in words, with a letter for the held-out rows if the runs have several sets of them."""
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_live(self) -> bool:
        return self.status in ("starting", "running")

    @property
    def model(self) -> str | None:
        return self.recipe.get("model.name")

    @property
    def data(self) -> str | None:
        mixed = [str(source.get("path")) for source in self.recipe.get("data.mix") or ()]
        return self.recipe.get("data.path") or ", ".join(mixed) or None

    def cells(self) -> dict[str, str]:
        """As a table shows it."""
        data = ", ".join(Path(name).name for name in self.data.split(", ")) if self.data else "the sample"
        score = ""
        if self.metric and self.score is not None:
            score = f"{score_as_text(self.score, self.metric)} {self.metric.replace('_', ' ')}"
        return {
            "status": self.status,
            "age": age(time.time() - self.modified),
            "model": Path(self.model or "").name,
            "data": data if self.recipe else "",
            "verdict": (self.verdict or "").replace("_", " "),
            "score": score,
            "rank": self.place,
        }

    def shown_settings(self) -> list[str]:
        """As `key=value`, without those that are not set or have a column of their own."""
        settings = {key: value for key, value in self.settings.items() if key not in ("model.name", "data.path")}
        if len(settings) > _FEW_SETTINGS:
            settings = {key: value for key, value in settings.items() if value != _defaults().get(key)}
        settings = {key: value for key, value in settings.items() if value not in (None, [], "")}
        texts = {key: setting_as_text(value) for key, value in settings.items()}
        # A prompt is known by its start, and a path by its end.
        half = _LONGEST_SETTING // 2
        cut = {key: f"{text[:half]}…{text[-half:]}" for key, text in texts.items() if len(text) > _LONGEST_SETTING}
        return [f"{key}={text}" for key, text in (texts | cut).items()]


class Runs(Displayable, list[dict[str, Any]]):
    """A dict for each run, as `pandas.DataFrame` takes them."""

    def __init__(self, folder: Path, listed: Sequence[Listed]) -> None:
        super().__init__(map(_as_row, listed))
        self._folder = folder
        self._listed = listed

    def __rich__(self) -> RenderableType:
        if not self._listed:
            return Text(f"There are no runs in {self._folder}. Start one with: finetune data.path=FILE")
        rows = [["run", *self._listed[0].cells(), "settings"]]
        for run in self._listed:
            rows.append([as_shown(run.path), *run.cells().values(), " ".join(run.shown_settings())])
        notes = [f"{as_shown(run.path)}: {run.error}" for run in self._listed if run.status == "damaged"]
        if len({run.held_out for run in self._listed if run.rank}) > 1:
            notes.append("Runs are ranked only against those with the same letter, which share their held-out rows.")
        return plain_table(rows, notes)


def _as_row(run: Listed) -> dict[str, Any]:
    row = {"path": str(run.path), "status": run.status}
    row["modified"] = datetime.fromtimestamp(run.modified, UTC).isoformat(timespec="seconds")
    names = ("model", "data", "verdict", "metric", "score", "held_out", "rank", "settings", "error")
    return row | {name: getattr(run, name) for name in names}


def setting_as_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list):
        return ",".join(map(setting_as_text, value)) or "none"
    if isinstance(value, dict):
        given = (f"{key}: {setting_as_text(each)}" for key, each in value.items() if each not in (None, []))
        return f"{{{', '.join(given)}}}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return " ".join(str(value).split())


# The runs together.


def list_runs(folder: Path, may_read: Callable[[Path], bool] = lambda _: True) -> list[Listed]:
    """Live runs come first, and then the newest. Runs that can be ranked stand together, from the best down."""
    runs = [read_run(path) for path in _find(folder.absolute(), may_read, set())]
    note_differences(runs)
    runs.sort(key=lambda run: (not run.is_live, -run.modified))
    groups: dict[object, list[Listed]] = defaultdict(list)
    for run in runs:
        groups[run.held_out or run.path].append(run)
    ranked = [group for group in groups.values() if group[0].held_out]
    for number, group in enumerate(ranked):
        _rank(group, _letters(number) if len(ranked) > 1 else "")
    return [run for group in groups.values() for run in group]


def note_differences(runs: Sequence[Listed]) -> None:
    """Give each run its values of the keys on which the runs differ."""
    values: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        for key, value in run.recipe.items():
            values[key].add(repr(value))
    differing = {key for key, seen in values.items() if len(seen) > 1}
    # The content matters only where a file has changed under one name.
    files = {(run.data, run.recipe[_CONTENT]) for run in runs if _CONTENT in run.recipe}
    if len(files) == len(dict(files)):
        differing.discard(_CONTENT)
    if len(values[_CONTENT]) == 1:  # copies of one file
        differing.discard("data.path")
    for run in runs:
        run.settings = {key: value for key, value in run.recipe.items() if key in differing}


def _rank(group: list[Listed], letters: str) -> None:
    sign = 1 if is_lower_better(group[0].metric or "") else -1
    group.sort(key=lambda run: sign * (run.score or 0))
    scores = [run.score for run in group]
    for run in group:
        run.rank = scores.index(run.score) + 1  # equal scores share a rank
        run.place = f"{run.rank} of {len(group)}"
        if letters:
            run.place = f"{letters}: {run.place}"


def _letters(number: int) -> str:
    """A, B, …, Z, AA, as a spreadsheet names its columns."""
    return (_letters(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)


def _find(folder: Path, may_read: Callable[[Path], bool], seen: set[str]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in seen or not may_read(folder):
        return
    seen.add(real)
    if is_run(folder):
        yield folder
        return
    with suppress(OSError), os.scandir(folder) as entries:  # such as a colleague's folder that we may not read
        for name in sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(".")):
            yield from _find(folder / name, may_read, seen)


def is_run(path: Path) -> bool:
    """Also one that has yet to begin, or has lost its record."""
    return _has_begun(path) or os.path.lexists(path / ".lock") or _was_asked_for(RunFolder(path))


def _has_begun(path: Path) -> bool:
    return any(os.path.lexists(path / name) for name in _OWN_FILES)


def _was_asked_for(folder: RunFolder) -> bool:
    return os.path.lexists(folder.batch_script) or os.path.lexists(folder.command_log)


# One run.


def read_run(path: Path) -> Listed:
    folder = RunFolder(path)
    run = Listed(path, "killed", _modified(folder))
    # First, since the files of a live run change as we read them.
    if folder.is_running():
        run.status = "running"
    elif is_locked(folder.command_log):
        run.status = "starting"
    try:
        if not (run.is_live or _has_begun(path)) and _was_asked_for(folder):
            run.status = "submitted" if folder.batch_script.exists() else "failed"
            return run
        record = folder.record()
        run.recipe = _recipe(folder, record)
        if not run.is_live:
            _read_ending(run, folder, record)
    except (UsageError, OSError) as error:
        if not run.is_live:
            run.status = "damaged"
            run.error = f"{error.what} {error.fix}" if isinstance(error, UsageError) else str(error)
    return run


def _modified(folder: RunFolder) -> float:
    times = []
    for file in (folder.summary_file, folder.metrics_file, folder.path / "job.json", folder.command_log):
        with suppress(OSError):
            times.append(file.stat().st_mtime)
    return max(times, default=0) or folder.path.stat().st_mtime


def _recipe(folder: RunFolder, record: Record) -> dict[str, Any]:
    """A key that an earlier release did not have stands at its default."""
    file = folder.path / "config.yaml"
    try:
        recipe = dict(_defaults())
        # The record's copy is as we wrote it. Most of its sections are those of the last run, and YAML is slow to read.
        for text in re.split(r"\n(?=\w)", record.recipe) if record.recipe else [file.read_bytes()]:
            recipe |= _parsed(text)
    except FileNotFoundError:
        raise Damaged(file, None, REBUILD) from None
    except (yaml.YAMLError, AttributeError):
        raise Damaged(file, "it is no recipe", REBUILD) from None
    if recipe["method"] == "full":
        recipe = {key: value for key, value in recipe.items() if not key.startswith("lora.")}
    return recipe | {_CONTENT: str(record.identity.get(_CONTENT))[:8]}


@lru_cache(maxsize=1024)
def _parsed(text: str | bytes) -> dict[str, Any]:
    return _dotted(yaml.load(text, _YAML))


@cache
def _defaults() -> dict[str, Any]:
    return _dotted(Config().as_recipe())


def _dotted(tree: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict) and name != "cards":
            flat |= {f"{name}.{key}": each for key, each in value.items()}
        else:
            flat[name] = value
    return {key: value for key, value in flat.items() if key not in _NOT_SETTINGS}


def _read_ending(run: Listed, folder: RunFolder, record: Record) -> None:
    summary = folder.summary(record)
    if not summary:
        if "summary.json" in record.files:
            raise Damaged(folder.summary_file, None, REBUILD)
        return
    if summary["status"] == "finished":
        _check_model(folder)
    run.status = summary["status"]
    run.error = summary["error"]
    if verdict := summary.get("verdict"):
        run.verdict = verdict["status"]
        run.metric = verdict.get("metric")
        run.score = verdict.get("score")
        run.held_out = None if run.score is None else verdict.get("held_out")
    elif run.status == "finished" and summary["eval_loss"] is not None:
        # Earlier releases gave no verdict. Their loss is on the tokens that the run kept.
        run.metric = "loss"
        run.score = summary["eval_loss"]
        if (kept := folder.path / "held_out.npz").exists():
            how = [
                value for key, value in run.recipe.items() if key.startswith(("objective", "preference.", "reward."))
            ]
            run.held_out = digest(file_digest(kept), how, run.recipe["eval.max_examples"])[:8]


def _check_model(folder: RunFolder) -> None:
    """As far as can be told without reading the weights."""
    names = read_record(folder.model / DESCRIPTION, REBUILD, lambda record: list(record.get("files") or ()))
    present = os.listdir(folder.model)  # noqa: PTH208 (a Path for each would take a tenth of the listing's time)
    if missing := [name for name in names if name not in present and name != "README.md"]:
        raise Damaged(folder.model / missing[0], None, REBUILD)
    for name in [name for name in present if name.endswith(".safetensors")] or ["model.safetensors"]:
        with suppress(PermissionError):  # a colleague's weights may be closed to us
            if not _ends_with_last_tensor(folder.model / name):
                check_form(folder.model / name, REBUILD)


def _ends_with_last_tensor(path: Path) -> bool:
    """That holds for a whole file as safetensors writes it, and is far quicker than parsing its header."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        size = os.fstat(file.fileno()).st_size
        if start < size:
            file.seek(max(start - 64, 0))
            return f",{size - start}]}}}}".encode() in file.read(64)
    return False

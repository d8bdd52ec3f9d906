"""The run folder: whose it is, and the files in it.

`job.json` is the folder's record. It says which job this is, and holds the digests of the files beside it.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from finetune.common.errors import Damaged, UsageError
from finetune.common.files import (
    atomic,
    cache_folder,
    digest,
    exclusively,
    expanded,
    file_digest,
    is_locked,
    leftovers,
    remove,
)
from finetune.common.hub import ModelFiles, check_digests
from finetune.common.stored import REBUILD, Digests, check_files, read_record, set_aside, write_record
from finetune.config.compose import compose
from finetune.config.recipes import map_paths, relocate
from finetune.config.schema import Config
from finetune.config.values import parse_scorer
from finetune.data.examples import Example
from finetune.data.labels import Label
from finetune.data.tokens.prompting import Prompting
from finetune.messages.events import Event, as_line
from finetune.messages.job import Job
from finetune.plan.schema import Plan
from finetune.run import checkpoints, held_out, metrics, sample_log, teacher_records
from finetune.run.held_out import Trained
from finetune.run.identity import REWARDS, TOOLS, differences, job_id
from finetune.run.model_card import SavedModel
from finetune.scoring.callables import files_needed, source_digest

FORMAT = 1
_LABEL_LOSSES = "label_losses.jsonl"
_SUMMARY_FIELDS = ("status", "steps", "saved_step", "eval_loss", "tokens_per_second", "error", "samples")


class Record(BaseModel, extra="forbid"):
    """`job.json`. The first release wrote only the format and the identity."""

    format: int
    identity: dict[str, Any]
    job: str | None = None
    """The id that its checkpoints and its model carry."""
    recipe: str | None = None
    """`config.yaml` as it was written, since people edit that to start a variant."""
    folder: str | None = None
    """Where the run was when that recipe was written."""
    kept: dict[str, str] = {}
    """From the path of each reward's file, and of the template, to the run's own copy."""
    files: Digests = {}
    unmarked_steps: list[int] = []
    """The checkpoints that the first release left, which carry no id."""
    is_chat: bool | None = None
    is_templated: bool = False
    columns: list[str] = []
    """Those of the training data, so that `predict` puts no other into a prompt."""
    prompting: Prompting | None = None
    labels: tuple[Label, ...] = ()
    chat_template: str | None = None
    """The text of `model.chat_template`, whose file may change."""
    began_in_0_1: bool = False
    """Set when a later release resumes such a run."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.checkpoints, self.logs = path / "model", path / "checkpoints", path / "logs"
        self.metrics_file, self.summary_file = path / "metrics.jsonl", path / "summary.json"
        self.batch_script = path / "launch" / "job.sbatch"
        self.command_log = self.logs / "command.log"
        """The output of a run that `finetune ui` has started. It is locked for as long as that command runs."""
        self.stop_file = path / ".stop"
        """Whoever makes this file asks the run to save and stop."""
        self.checkpoint: Path | None = None
        """Set if `model` has been pointed at that checkpoint's weights."""

    # Reading. Each raises Damaged for a file that is not as it was written.

    def record(self) -> Record:
        return read_record(self.path / "job.json", REBUILD, Record.model_validate, FORMAT)

    def summary(self, record: Record | None = None) -> dict[str, Any]:
        """Empty while the run is going. A `record` that is at hand is not read again."""
        if not self.summary_file.exists():
            return {}
        summary = read_record(self.summary_file, REBUILD, dict, FORMAT)
        self._check("summary.json", record)
        if lacking := [key for key in _SUMMARY_FIELDS if key not in summary]:
            raise Damaged(self.summary_file, f"it has no {lacking[0]}", REBUILD)
        return summary

    def metrics(self) -> list[dict[str, Any]]:
        lines, bad = metrics.read(self.metrics_file)
        if bad:
            raise Damaged(self.metrics_file, f"line {bad[0]} cannot be read", REBUILD)
        return lines

    def plan(self) -> Plan:
        self._check("plan.json")
        return read_record(self.path / "plan.json", REBUILD, lambda plan: Plan.model_validate_json(json.dumps(plan)))

    def config(self, overrides: Mapping[str, Any] | None = None) -> Config:
        """As the run was trained, whatever has become of `config.yaml`."""
        recipe = self.record().recipe
        if recipe is None:
            if not (self.path / "config.yaml").is_file():
                raise Damaged(self.path / "config.yaml", None, REBUILD)
            return compose(self.path / "config.yaml", overrides)
        with tempfile.NamedTemporaryFile(suffix=".yaml") as file:
            relocate(tree := yaml.safe_load(recipe), self.path)
            Path(file.name).write_text(_as_yaml(tree), encoding="utf-8")
            return compose(file.name, overrides)

    def with_own_code(self, config: Config) -> Config:
        """With the run's copy of each file of rewards or tools that has been edited since."""
        reward = config.reward.replace(functions=self._as_trained(config.reward.functions, REWARDS))
        rollout = config.rollout.replace(tools=self._as_trained(config.rollout.tools, TOOLS))
        return config.replace(reward=reward, rollout=rollout)

    def _as_trained(self, entries: tuple[str, ...], key: str) -> tuple[str, ...]:
        record, found = self.record(), []
        for scorer, identity in zip(map(parse_scorer, entries), record.identity.get(key, ()), strict=True):
            files = []
            if scorer.kind == "file":
                files = [Path(scorer.source), *(self.path / place for place in record.kept.values())]
            for file in filter(Path.is_file, files):
                if identity == f"{scorer.name} in {source_digest(file)}":
                    scorer = scorer._replace(source=str(file))
                    break
            found.append(str(scorer))
        return tuple(found)

    def prompting(self) -> Prompting:
        return self.record().prompting or Prompting()

    def is_chat(self, base: ModelFiles) -> bool:
        return bool(self.record().is_chat)

    def check_base(self, base: ModelFiles, saved: SavedModel) -> None:
        """Raises Damaged unless these are the weights that the model was trained on."""
        check_digests(base, saved.base_files)

    def saved_model(self) -> SavedModel:
        saved, job = SavedModel.read(self.model), self.record().job
        if saved.job and job and saved.job != job:
            raise Damaged(self.model, "it is another job's model", REBUILD)
        return saved

    def held_out(self) -> list[Example]:
        """With the teacher's answers, if it wrote them."""
        self._check("held_out.npz")
        paths = (folder / "held_out.npz" for folder in (self.path / teacher_records.FOLDER, self.path))
        return next((held_out.read(path) for path in paths if path.exists()), [])

    def trained(self) -> Trained | None:
        """None for a run of 0.1, which did not keep it."""
        self._check("trained.npz")
        path = self.path / "trained.npz"
        return held_out.read_trained(path) if path.exists() else None

    def is_finished(self) -> bool:
        with suppress(Damaged):
            return self.summary().get("status") == "finished"
        return False

    def has_work(self) -> bool:
        has_steps = any("loss" in line for line in metrics.read(self.metrics_file)[0])
        return self.model.exists() or bool(checkpoints.listed(self.checkpoints)) or has_steps

    def _check(self, name: str, record: Record | None = None) -> None:
        files = (record or self._record_if_any()).files
        check_files(self.path, {name: files[name]} if name in files else {}, REBUILD)

    def _record_if_any(self) -> Record:
        with suppress(Damaged):
            return self.record()
        return Record(format=FORMAT, identity={})

    # Claiming.

    def refuse_if_foreign(self, identity: dict[str, Any], config: Config | None = None) -> None:
        """Reads only. A run that failed before its first step has nothing to lose, so another job may replace it."""
        try:
            stored = self.record().identity
        except Damaged as damage:
            if job_id(identity) in self._ids_found() or not (self.path.is_file() or any(self._contents())):
                return
            if checkpoints.listed(self.checkpoints) or (self.model / "finetune.json").exists():
                fix = "Nothing else shows whose run this is. Restore the file, or set output to a new folder."
                raise UsageError(damage.what, fix, damage.evidence) from None
            what = f"{self.path} exists and is not a run folder."
            raise UsageError(what, "Set output to a new or empty folder.") from None
        if self.has_work() and (differing := differences(stored, identity)):
            evidence = "\n".join(f"{key}: {there} there, {here} here" for key, (there, here) in differing.items())
            fix = "Set output to a new folder, or restore these settings to resume."
            lengths = differing.keys() & {"train.max_steps", "train.epochs"}
            is_only_longer = lengths and differing.keys() - lengths <= {"train.lr"}  # `auto` follows the length
            if self.is_finished() and is_only_longer:
                fix = self._how_to_go_on(config, identity["train.epochs"]) or fix
            raise UsageError(f"{self.path} holds another job.", fix, evidence)

    def _how_to_go_on(self, config: Config | None, epochs: float) -> str | None:
        """A finished run's rate has fallen to its end, so more steps are a new run that starts from its weights."""
        if config is None:
            return None
        done = self.summary()["steps"]
        if config.train.max_steps:
            key, more = "train.max_steps", float(config.train.max_steps - done)
        else:
            key, more = "train.epochs", epochs - done / (self.plan().steps_per_epoch or 1)
        changes = {"model.name": str(self.path), key: f"{more:.12g}", "output": str(self.next_free())}
        command = config.command(changes, without=("model.revision", "model.chat_template", "model.new_tokens"))
        return f"To go on from its weights, with a new schedule, run:\n{command}" if more > 0 else None

    def next_free(self) -> Path:
        """A folder beside this one, for the run that follows it."""
        paths = (Path(f"{self.path}-{number}") for number in itertools.count(2))
        return next(path for path in paths if not os.path.lexists(path))

    def id_for(self, job: Job) -> str:
        """For a folder that is not foreign."""
        stored = self._record_if_any().job
        return stored if stored and self.has_work() else job_id(job.identity)

    def unmarked_steps(self) -> list[int]:
        record = self._record_if_any()
        return (
            record.unmarked_steps if record.job or not record.identity else list(checkpoints.listed(self.checkpoints))
        )

    def locked(self) -> AbstractContextManager[object]:
        return exclusively(self.path / ".lock", self.path, "set output to another folder")

    def is_running(self) -> bool:
        return is_locked(self.path / ".lock")

    def _ids_found(self) -> Iterator[str | None]:
        with suppress(Damaged):
            yield SavedModel.read(self.model).job
        for checkpoint in checkpoints.listed(self.checkpoints).values():
            with suppress(Damaged):
                yield checkpoints.read_progress(checkpoint).job

    def _contents(self) -> Iterator[Path]:
        """Another node or the scheduler may have started logging before the first node arrives."""
        for entry in self.path.iterdir() if self.path.is_dir() else ():
            if entry.name == "launch" and entry.is_dir() and not (self.path / ".lock").exists():
                yield from (file for file in entry.iterdir() if "accelerate-node" not in file.name)
            elif entry.name not in ("logs", "launch", "lost+found") and not entry.name.startswith("."):
                yield entry

    # Writing, for the holder of the lock.

    def write_job(self, job: Job) -> list[str]:
        """Write the record and the job's own files. Returns a note for each file that was in the way."""
        old = self._record_if_any()
        recipe = _as_yaml(self._recipe(job.config))
        record = Record(
            format=FORMAT,
            identity=job.identity,
            job=job.id,
            recipe=recipe,
            folder=str(self.path.absolute()),
            kept=self._code_to_keep(job.config),
            files=old.files,
            unmarked_steps=self.unmarked_steps(),
            is_chat=job.is_chat,
            is_templated=job.is_templated,
            columns=list(job.columns),
            began_in_0_1=job.began_in_0_1,
            prompting=job.prompting,
            labels=job.labels,
            chat_template=job.chat_template,
        )
        trained, held = job.corpus.split()
        contents = {
            "config.yaml": recipe.encode(),
            "plan.json": job.plan.model_dump_json(indent=2).encode(),
            "held_out.npz": held_out.as_bytes(held),
            "trained.npz": held_out.trained_as_bytes(trained),
        }
        notes = []
        if old.job not in (None, job.id):  # it never reached a step, and the cache has its teacher's work too
            remove(self.path / teacher_records.FOLDER)
        if (self.path / "job.json").exists() and not old.identity:
            notes.append(self._set_aside("job.json"))
        notes += self.write(contents, record)
        for name, place in record.kept.items():  # after the record, which claims the folder
            _copy(_with_modules(Path(name)), (self.path / place).parent)
        return notes

    def write(self, contents: Mapping[str, bytes | None], record: Record | None = None) -> list[str]:
        """Replace files, or with None remove them. One that has changed since we wrote it is set aside."""
        record, notes = record or self.record(), []
        for name, content in contents.items():
            if name in record.files and (self.path / name).exists():
                with suppress(FileNotFoundError):
                    if _digest((self.path / name).read_bytes()) not in (record.files[name], _digest(content or b"")):
                        notes.append(self._set_aside(name))
            if content is None:
                remove(self.path / name)
        files = {name: found for name, found in record.files.items() if name not in contents}
        files |= {name: _digest(content) for name, content in contents.items() if content is not None}
        # The record comes first: a kill then leaves files that are rebuilt, and never a folder without an owner.
        write_record(self.path / "job.json", record.model_dump() | {"files": files})
        for name, content in contents.items():
            if content is not None:
                with atomic(self.path / name) as partial:
                    partial.write_bytes(content)
        return notes

    def rewind(self, checkpoint: Path | None) -> list[str]:
        """Forget whatever happened after this checkpoint, which is about to happen again."""
        for leftover in (*leftovers(self.path), *leftovers(self.checkpoints)):
            remove(leftover)
        lines, notes = metrics.as_of(self.metrics_file, checkpoint)
        notes += self.write({"summary.json": None, "metrics.jsonl": None})
        with atomic(self.metrics_file) as partial:  # it grows, so it has a digest only once the run has ended
            partial.write_bytes(metrics.as_bytes(lines))
        step = checkpoints.read_progress(checkpoint).step if checkpoint else 0
        sample_log.rewind(self.path, step)
        return notes

    def append_metrics(self, line: dict[str, Any]) -> None:
        with self.metrics_file.open("ab") as file:
            file.write(metrics.as_bytes([line]))

    def append_event(self, event: Event) -> None:
        """For whoever watches the run. A full disk must not hide the event that says so."""
        with suppress(OSError):
            self.logs.mkdir(exist_ok=True)
            with (self.logs / "events.jsonl").open("a", encoding="utf-8") as file:
                file.write(as_line(event))

    def append_label_losses(self, step: int, losses: list[float]) -> None:
        self.logs.mkdir(exist_ok=True)
        with (self.logs / _LABEL_LOSSES).open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps([step, [round(loss, 3) for loss in losses]])}")  # a kill may have cut a line

    def label_losses(self) -> dict[int, list[float]]:
        """For a classifier: the loss of each row of each step. A step that was taken again replaces the earlier."""
        by_step = {}
        with suppress(FileNotFoundError), (self.logs / _LABEL_LOSSES).open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):
                    step, losses = json.loads(line)
                    by_step[step] = list(map(float, losses))
        return by_step

    def sync_metrics(self) -> None:
        with self.metrics_file.open("a") as file:
            os.fsync(file.fileno())

    def _set_aside(self, name: str) -> str:
        return f"{name} is not as it was written, and is set aside as {set_aside(self.path / name, 'changed').name}."

    def _recipe(self, config: Config) -> dict[str, Any]:
        """Every key, so that a later release's defaults cannot change it, with paths that work from anywhere."""
        tree = config.as_recipe()
        del tree["output"]
        map_paths(tree, self._anchored)
        return tree

    def _anchored(self, name: str) -> str:
        path = expanded(name).absolute()
        if path.parent in (cache_folder("rows"), cache_folder("functions")):  # given from Python, with no other home
            _copy(_with_modules(path), self.path)
            return str(self.path / path.name)
        return str(path) if path.exists() or "*" in name else name

    def _code_to_keep(self, config: Config) -> dict[str, str]:
        scorers = map(parse_scorer, (*config.reward.functions, *config.eval.metrics, *config.rollout.tools))
        names = [config.model.chat_template, *(scorer.source for scorer in scorers if scorer.kind == "file")]
        kept = {}
        for path in (expanded(name).absolute() for name in names if name):
            if path.is_file() and path.parent != cache_folder("functions") and self.path not in path.parents:
                mark = digest([file_digest(file) for file in _with_modules(path)])[:8]
                kept[str(path)] = f"code/{mark}/{path.name}"
        return kept


def _with_modules(path: Path) -> list[Path]:
    return files_needed(path) if path.suffix == ".py" else [path]


def _copy(files: list[Path], folder: Path) -> None:
    """They lie in it as they lie around the first."""
    for file in files:
        with atomic(folder / file.relative_to(files[0].parent)) as partial:
            shutil.copyfile(file, partial)


def _as_yaml(tree: dict[str, Any]) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

"""The examples that `finetune eval` scores: the run's held-out ones, or those of a file."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from finetune.common.errors import ConfigError, DataError, UsageError
from finetune.common.files import digest
from finetune.common.findings import enforce
from finetune.common.hub import ModelFiles
from finetune.config.schema import Config, Rollout, Teacher
from finetune.data.corpus import PreparedData, prepare_data
from finetune.data.examples import Example
from finetune.data.rows.preferences import NoPreferences
from finetune.data.rows.unused import refuse_lacking_context
from finetune.data.sources import is_hub_id
from finetune.data.tokens.vision import image_paths
from finetune.inference.tuned import Tuned

_VERDICTS = ("chosen", "rejected", "label")
_COLUMNS = ("prompt", "response", "messages", "images", *_VERDICTS)


class EvalData(NamedTuple):
    config: Config
    examples: list[Example]
    notes: tuple[str, ...]
    name: str
    trained_on: int | None = None


def eval_config(tuned: Tuned, overrides: Mapping[str, Any]) -> Config:
    given = {key: value for key, value in overrides.items() if key != "model.name"}
    if foreign := [key for key in given if not key.startswith("data.") and key != "eval.metrics"]:
        fix = "Only data.* keys, eval.metrics and model.name apply."
        raise ConfigError(f"{foreign[0]} has no effect on an evaluation.", fix)
    settings: dict[str, Any] = {"model.chat_template": None, "model.new_tokens": ()}  # the saved tokenizer has both
    if tuned.config.traits.has_teacher:  # the teacher is not at hand, so the answers themselves are scored
        settings |= {"objective": "sft", "teacher": Teacher().model_dump(), "rollout": Rollout().model_dump()}
    settings["data.control_tokens"] = (*tuned.config.data.control_tokens, *tuned.config.model.new_tokens)
    if "data.image_size" in given:
        raise ConfigError(
            "data.image_size has no effect on an evaluation.", "Images are read as they were in training."
        )
    if "data.path" not in given:
        if keys := [key for key in given if key.startswith("data.")]:
            raise ConfigError(f"{keys[0]} does not apply to the held-out split.", "Add data.path=FILE.")
        return tuned.folder.config(settings | given)
    settings |= {"data.eval_path": None, "data.eval_fraction": 0, "eval.patience": None, "eval.keep_best": False}
    if given["data.path"] != tuned.config.data.path:  # how the training file was saved says nothing about this one
        settings |= dict.fromkeys(("data.encoding", "data.delimiter", "data.subset"))
    if not is_hub_id(str(given["data.path"])):  # of data that names its splits, the test set is the one to score
        settings["data.split"] = "test"
    if tuned.saved.is_chat and not (tuned.config.data.text or "data.text" in given):
        settings |= {"data.system": tuned.saved.system, "data.template_options": tuned.saved.template_options}
    return tuned.folder.config(settings | given)


def read_examples(tuned: Tuned, config: Config, overrides: Mapping[str, Any]) -> EvalData:
    if "data.path" not in overrides:
        return _held_out(tuned, config)
    try:
        return _of_file(tuned, config, overrides)
    except NoPreferences:
        if overrides.keys() & {f"data.{key}" for key in _VERDICTS}:
            raise
    config = config.replace(objective="sft", data=config.data.replace(**dict.fromkeys(_VERDICTS)))
    found = _of_file(tuned, config, overrides)
    note = "This file does not say which answers are good, so each is taken as the right one."
    return found._replace(notes=(*found.notes, note))


def _held_out(tuned: Tuned, config: Config) -> EvalData:
    if not (examples := tuned.folder.held_out()):
        raise UsageError("This run held no data out.", "Name a file to evaluate on: data.path=FILE.")
    if tuned.config.teacher.answers == "student":
        what = "This run held out only prompts, on which its verdict compares it with its teacher."
        raise UsageError(what, "Name a file with answers to evaluate on: data.path=FILE.")
    for path in (path for example in examples for path in image_paths(example.media)):
        if not Path(path).is_file():
            raise UsageError(f"A held-out image is no longer at {path}.", "Restore it, or add data.path=FILE.")
    if not tuned.saved.is_chat or any(each.question or each.reference for each in examples):
        is_taught = tuned.config.teacher.answers == "teacher"
        return EvalData(config, examples, ("The right answers are the teacher's.",) if is_taught else (), "held-out")
    # Release 0.1 kept only the tokens. By those each row is found again, wherever it now stands in its file.
    with suppress(UsageError):
        sides = _read(tuned, config).corpus.split()
        known = {each.key: each.reference for side in sides for each in side.with_references()}
        examples = [replace(each, reference=known.get(each.key)) for each in examples]
    note = "The data is gone or has changed, so answers are compared with the tokens that the run kept of it."
    return EvalData(config, examples, () if all(each.reference for each in examples) else (note,), "held-out")


def _of_file(tuned: Tuned, config: Config, overrides: Mapping[str, Any]) -> EvalData:
    try:
        data = _read_by_any_columns(tuned, config, overrides)
    except NoPreferences:
        raise
    except DataError as error:
        fix = f"{error.fix}\nScores need the right answers. For a file without them, use finetune predict."
        raise DataError(
            error.what, fix if " column" in error.what else error.fix, error.evidence, error.guard
        ) from None
    enforce(data.report.findings, config.guards.skip, DataError)
    refuse_lacking_context(tuned.folder.record().columns, config.data, data.columns, config.data.path)
    if tuned.saved.vision and tuned.saved.vision.is_in_every_row and not data.report.images:
        raise DataError(f"{config.data.path} has no images, and every row of training had one.", "Set data.images.")
    if data.report.kind == "chat" and not tuned.saved.is_chat:
        raise DataError("This model was trained on plain text, not on conversations.", "Add data.text=COLUMN.")
    name = f"{Path(config.data.path or '').stem.strip('*.')}-{digest(data.corpus.train[0].cache.name)[:6]}"
    examples, trained_on = list(data.corpus.everything().with_references()), _trained_on(tuned, data)
    notes = tuple(note for note in data.report.notes if "with the model" not in note)
    if trained_on:
        notes += (f"{trained_on:,} of these {len(examples):,} prompts were trained on, which flatters the scores.",)
    return EvalData(config, examples, notes, name, trained_on)


def _read_by_any_columns(tuned: Tuned, config: Config, overrides: Mapping[str, Any]) -> PreparedData:
    """Training's columns if the file has them, and else its own, unless training built its prompts from several."""
    try:
        return _read(tuned, config)
    except DataError:
        inherited = [key for key in _COLUMNS if getattr(config.data, key) and f"data.{key}" not in overrides]
        if inherited and not (config.data.prompt_template or "+" in (config.data.prompt or "")):
            with suppress(DataError):
                data = _read(tuned, config.replace(data=config.data.replace(**dict.fromkeys(inherited))))
                if (data.report.kind == "chat") == tuned.saved.is_chat:
                    return data
        raise


def _read(tuned: Tuned, config: Config) -> PreparedData:
    files = ModelFiles(str(tuned.folder.model), tuned.folder.model)
    tools = tuned.player.toolbox.schemas if tuned.player else []
    return prepare_data(config, files, tuned.plan.facts.context, vision=tuned.saved.vision, tools=tools)


def _trained_on(tuned: Tuned, data: PreparedData) -> int | None:
    prompts = data.corpus.everything().column("prompt")
    if trained := tuned.folder.trained():
        return int(np.isin(prompts, trained.prompts).sum())
    if data.content in tuned.folder.record().identity["data.path (content)"].split("+"):
        return min(len(prompts), tuned.plan.workload.examples or len(prompts))
    return None

"""The verbs that stop before any rank starts: `finetune data` and `finetune fetch`."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from finetune.common.errors import DataError, UsageError
from finetune.common.files import atomic, expanded
from finetune.common.findings import enforce
from finetune.common.hub import ModelFiles, fetch_weights
from finetune.config.schema import Config
from finetune.data.corpus import PreparedData
from finetune.data.examples import Example, Examples
from finetune.data.report import DataReport, show
from finetune.plan.hardware import detect
from finetune.prepare.model_source import facts_of, shrink
from finetune.prepare.pipeline import read_data
from finetune.prepare.teacher import find_teacher
from finetune.scoring.rewards import fetch_models, find_models


def preview(config: Config, dump: str | os.PathLike[str] | None, examples_shown: int) -> DataReport:
    config, _, data = _read(config)
    warnings = enforce(data.report.findings, config.guards.skip, DataError)
    examples = data.corpus.everything()
    if dump is not None:
        _dump(examples, expanded(dump))
    spread = np.unique(np.linspace(0, len(examples) - 1, examples_shown, dtype=int))
    shown = tuple(each for index in spread for each in show(examples[int(index)], data.setup.tokenizer))
    return data.report.replace(notes=(*config.notes, *data.report.notes), shown=shown, findings=tuple(warnings))


def fetch_all(config: Config) -> None:
    config, files, data = _read(config, with_tools=False)
    facts_of(files.folder, config.model)
    fetch_weights(files)
    fetch_models(find_models(config))
    if teacher := find_teacher(config, files, data):
        fetch_weights(teacher.model.files)


def _read(config: Config, with_tools: bool = True) -> tuple[Config, ModelFiles, PreparedData]:
    return read_data(shrink(config, detect())[0] if config.miniature else config, with_tools)


def _dump(examples: Examples, path: Path) -> None:
    if path.exists() and not (path.is_file() and _is_dump(path)):
        raise UsageError(f"{path} exists, and is not an earlier dump.", "Choose another name for --dump.")
    with atomic(path) as partial, partial.open("w") as file:
        for example in examples:
            file.write(json.dumps(_as_line(example)) + "\n")


def _as_line(example: Example) -> dict[str, Any]:
    if example.question:
        return {"input_ids": example.ids[:-1].tolist(), "row": example.question.row}
    first, *others = ({"input_ids": each.ids.tolist(), "labels": each.labels.tolist()} for each in example.sequences)
    if others:
        return {"chosen": first, "rejected": others[0]}
    return first if example.label is None else {**first, "label": example.label}


def _is_dump(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(14) in (b"", b'{"input_ids": ', b'{"chosen": {"i')

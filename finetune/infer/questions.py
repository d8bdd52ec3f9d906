"""A file's rows for `predict`: each with its columns as they were, and its prompt or the reason why it has none."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from finetune.config.compose import compose
from finetune.config.schema import Source
from finetune.data.read.records import Malformed, Record
from finetune.data.rows.columns import recognise
from finetune.data.rows.conversations import Conversation
from finetune.data.rows.fields import Fields
from finetune.data.rows.prompts import read_prompt
from finetune.data.rows.scan import bad_row, open_rows
from finetune.data.rows.shapes import Empty
from finetune.data.sources import find_files
from finetune.errors import ConfigError
from finetune.run.folder import RunFolder

_PROMPT_KEYS = ("text", "prompt", "prompt_template", "messages")
_FILE_KEYS = ("path", "encoding", "delimiter", "subset", "split")


class InputRow(NamedTuple):
    columns: dict[str, Any]
    prompt: Conversation | str
    """A string says why there is none."""


class Questions:
    def __init__(self, folder: RunFolder, overrides: Mapping[str, Any]) -> None:
        """The prompt's columns are those of training, unless `overrides` name any."""
        known = [f"data.{key}" for key in (*_PROMPT_KEYS, *_FILE_KEYS, "response", "system")]
        if foreign := [key for key in overrides if key not in (*known, "model.name")]:
            raise ConfigError(
                f"{foreign[0]} has no effect on predictions.", f"These apply: {', '.join(known)} and model.name."
            )
        if not overrides.get("data.path"):
            raise ConfigError("There is nothing to predict.", "Name the file: data.path=FILE.")
        data = folder.config().data
        trained = next((each for each in (data, *data.mix) if each.names_columns), data)
        given = {key: value for key, value in overrides.items() if key in known}
        if not any(f"data.{key}" in given for key in _PROMPT_KEYS):
            given |= {f"data.{key}": getattr(trained, key) for key in _PROMPT_KEYS}
        self._source: Source = compose(None, given).data
        self._answers = self._source.response or trained.response
        self.notes: dict[str, None] = {}
        self.files = find_files(self._source, self.notes.setdefault, "prompts")

    @property
    def settings(self) -> dict[str, Any]:
        return self._source.model_dump(include=set(Source.model_fields) - {"path"})

    def __iter__(self) -> Iterator[InputRow]:
        for path in self.files:
            try:
                yield from self._rows(path)
            except Malformed as problem:
                raise bad_row(path, problem, skippable=False) from None

    def _rows(self, path: Path) -> Iterator[InputRow]:
        def note(text: str) -> None:
            self.notes.setdefault(f"{path.name}: {text}")

        source = self._source
        sample, rows = open_rows(path, source, "prompts", note)
        if (
            self._answers
            and not (source.text or source.messages)
            and any(self._answers in Fields(row) for row in sample)
        ):
            source = source.replace(response=self._answers)  # so that it is not taken for a part of the prompt
        find_columns = partial(recognise, source=source, file=str(path), needs_answers=False)
        columns = find_columns(sample) if sample else None
        if columns:
            note(replace(columns, response=None).describe())
        for row in rows:
            if isinstance(row, Malformed):
                yield InputRow(row.cells, f"line {row.line}: {row.what}")
            elif isinstance(row, Record) and row.wraps is None:
                try:
                    columns = columns or find_columns([row.fields])
                    given = read_prompt(0, {}, Fields(copy.deepcopy(row.fields)), columns, source.system).given
                    yield InputRow(
                        row.fields,
                        Conversation([{"role": "user", "content": given}]) if isinstance(given, str) else given,
                    )
                except (Malformed, Empty) as problem:
                    yield InputRow(row.fields, problem.args[0])

"""A file's rows for `predict`: each with its columns as they were, and its prompt or the reason why it has none."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from finetune.common.display import count
from finetune.common.errors import ConfigError, DataError, listing
from finetune.config.compose import compose
from finetune.config.schema import Source
from finetune.data.read.records import Doubt, Malformed, Record, Row, Unread, canonical
from finetune.data.rows.columns import Columns, classified_column
from finetune.data.rows.conversations import Conversation
from finetune.data.rows.fields import Fields
from finetune.data.rows.images import MARKER, ImageSearch, images_in
from finetune.data.rows.preferences import recognise_for
from finetune.data.rows.prompts import read_prompt
from finetune.data.rows.scan import bad_row, ignored_columns, tables_of, without
from finetune.data.rows.shapes import PROMPT_COLUMNS, Empty, read_options
from finetune.data.rows.unused import refuse_lacking_context
from finetune.data.sources import find_files, is_hub_id
from finetune.data.tokens.vision import Vision
from finetune.run.folder import RunFolder

_PROMPT_KEYS = ("text", "prompt", "prompt_template", "messages")
_FILE_KEYS = ("path", "encoding", "delimiter", "subset", "split", "ignore", "images")


class InputRow(NamedTuple):
    columns: dict[str, Any]
    prompt: Conversation | str
    """A string says why there is none, and is empty for a blank row."""
    prefill: str = ""


class _Layout(NamedTuple):
    rows: Iterator[Row]
    columns: Columns | None
    hidden: frozenset[str]
    """Columns that would join the prompt by their names, though training had none of them."""


class Questions:
    def __init__(self, folder: RunFolder, overrides: Mapping[str, Any]) -> None:
        """The prompt's columns are those of training, unless `overrides` name any."""
        known = [f"data.{key}" for key in (*_PROMPT_KEYS, *_FILE_KEYS, "response", "system", "template_options")]
        if foreign := [key for key in overrides if key not in (*known, "model.name")]:
            raise ConfigError(
                f"{foreign[0]} has no effect on predictions.", f"These apply: {', '.join(known)} and model.name."
            )
        if not overrides.get("data.path"):
            raise ConfigError("There is nothing to predict.", "Name the file: data.path=FILE.")
        data = folder.config().data
        self._trained = trained = next((each for each in (data, *data.mix) if each.names_columns), data)
        given = {key: value for key, value in overrides.items() if key in known}
        self._given = self._source = compose(None, given).data
        self._known: frozenset[str] = frozenset()
        if not any(f"data.{key}" in given for key in _PROMPT_KEYS):
            self._source = compose(None, given | {f"data.{key}": getattr(trained, key) for key in _PROMPT_KEYS}).data
            self._known = frozenset(folder.record().columns)
            was_found_beside_labels = folder.config().traits.rows == "examples" and not data.mix
            if was_found_beside_labels and not self._source.names_columns:  # which this file need not have
                self._source = self._source.replace(prompt=classified_column(self._known))
        self._source = self._source.replace(ignore=self._given.ignore or trained.ignore)
        self._vision = folder.prompting().vision
        self._search: ImageSearch = "named" if self._vision else "none"
        self._skipped_guards = folder.config().guards.skip
        self.notes: dict[str, None] = {}
        if "data.split" not in given and not is_hub_id(self._source.path or ""):
            self._source = self._source.replace(split="all")
        self.files = find_files(self._source, self.notes.setdefault, "prompts").files

    def __iter__(self) -> Iterator[InputRow]:
        for path in self.files:
            try:
                yield from self._rows(path)
            except Malformed as problem:
                raise bad_row(path, problem, skippable=False) from None

    def _rows(self, path: Path) -> Iterator[InputRow]:
        notes: list[str] = []
        try:
            layout = self._layout(path, self._source, notes)
        except DataError:
            notes.clear()
            if not (layout_alone := self._self_evident(path, notes)):
                raise
            layout = layout_alone
        rows, columns, hidden = layout
        for row in _with_blanks(rows):
            if row is None:
                yield InputRow({}, "")
            elif isinstance(row, Malformed):
                yield InputRow(row.cells, f"line {row.line}: {row.what}")
            elif isinstance(row, Doubt) and "misread" not in self._skipped_guards:
                raise Malformed(row.what, row.fix, row.line)
            elif isinstance(row, Unread):
                raise Malformed(f"{count(row.rows, 'row')} cannot be read: {row.reason}", "Mend the file.", row.line)
            elif isinstance(row, Record) and row.wraps is None:
                try:
                    fields = Fields(copy.deepcopy(without(row.fields, hidden)))
                    columns = columns or recognise_for("prompts", [row.fields], self._source, path, self._search)
                    options = (self._source.template_options or {}) | read_options(fields)
                    given, question = read_prompt(0, {}, fields, columns, self._source.system)
                    if isinstance(given, str):
                        given = Conversation([{"role": "user", "content": given}])
                    if self._vision and self._vision.is_in_every_row and not images_in(given.messages):
                        raise Empty("the row has no image, and every row of training had one")
                    yield InputRow(row.fields, given._replace(options=options), question.prefill)
                except (Malformed, Empty) as problem:
                    yield InputRow(row.fields, problem.args[0])
        self.notes |= dict.fromkeys(f"{path.name}: {text}" for text in notes)

    def _layout(self, path: Path, source: Source, notes: list[str]) -> _Layout:
        sample, rows = _only_table(path, source, notes)
        ignored = ignored_columns(source)
        if not sample:
            return _Layout(rows, None, ignored)
        sample = [without(row, ignored) for row in sample]
        if (system := self._trained.system_column) and any(system in Fields(row) for row in sample):
            source = source.replace(system_column=system)
        images = (self._trained.images or "").split("+")
        if not source.images and all(any(name in Fields(row) for row in sample) for name in images):
            source = source.replace(images=self._trained.images)
        # Where the file has the answers too, they must not be taken for a part of the prompt.
        for key in ("chosen", "rejected") if source.text or source.messages else ("chosen", "rejected", "response"):
            if (name := getattr(source, key) or getattr(self._trained, key)) and any(name in Fields(r) for r in sample):
                source = source.replace(**{key: name})
        find_columns = partial(recognise_for, "prompts", source=source, path=path, search=self._search)
        present = {canonical(name) for row in sample for name in row}
        refuse_lacking_context(self._known, source, present, path)
        hidden, columns = frozenset((present & PROMPT_COLUMNS) - self._known if self._known else ()), None
        with suppress(DataError):
            found = find_columns([without(row, hidden) for row in sample]) if hidden else None
            if found and any(name.partition(".")[0] in self._known for name in found.named - {found.response}):
                columns = found
        if columns:
            notes.append(f"not put into the prompt, since training had none: {listing(sorted(hidden))}")
        else:
            hidden, columns = frozenset(), find_columns(sample)
        if columns.is_only_images and self._vision:
            columns = replace(columns, template=self._usual_prompt(path, self._vision))
        notes.append(columns.describe_prompt())
        return _Layout(rows, columns, hidden | ignored)

    def _usual_prompt(self, path: Path, vision: Vision) -> str | None:
        """For a file of images alone. None if those were the whole prompts in training too."""
        if vision.usual_prompt is None:
            fix = "Add a column of questions, or one for all: data.prompt_template='What is the total?'"
            raise DataError(f"{path} has only images, and in training they came with different questions.", fix)
        return vision.usual_prompt if vision.usual_prompt.replace(MARKER, "") else None

    def _self_evident(self, path: Path, notes: list[str]) -> _Layout | None:
        """A file that lacks training's columns will do if it holds only prompts, and training did not reword them."""
        if self._source.prompt_template or "+" in (self._source.prompt or ""):
            return None
        with suppress(DataError):
            layout = self._layout(path, self._given, notes)
            sample, _ = _only_table(path, self._given, notes)
            if layout.columns and (
                layout.columns.messages or layout.columns.images or all(len(row) == 1 for row in sample)
            ):
                return layout
        return None


def _only_table(path: Path, source: Source, notes: list[str]) -> tuple[list[dict[str, Any]], Iterator[Row]]:
    """Its first rows, and all of them. The answers go into one table, so the questions must come from one."""
    tables = tables_of(path, source, "prompts", notes.append)
    remarks: list[Row] = []
    for first in tables:
        if first.sample:
            break
        remarks += first.rows
    else:
        return [], iter(remarks)

    def rows() -> Iterator[Row]:
        yield from remarks
        yield from first.rows
        if second := next(tables, None):
            fix = f"Choose one with data.subset=NAME, such as {first.name} or {second.name}."
            raise Malformed("the file has several sheets or lists with data", fix)

    return first.sample, rows()


def _with_blanks(rows: Iterator[Row]) -> Iterator[Row | None]:
    """None for each blank row, so that the answers can be pasted back beside their rows."""
    for row in rows:
        yield from itertools.repeat(None, row.blanks_before if isinstance(row, Record | Malformed) else 0)
        yield row

"""A source's rows to items. It needs no tokenizer, so that a broken file is reported at once."""

from __future__ import annotations

import itertools
import pickle
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from finetune.common.errors import DataError, listing
from finetune.config.schema import Source
from finetune.config.traits import RowKind
from finetune.data.read.images import ImageSource
from finetune.data.read.records import Document, Doubt, Malformed, Note, Record, Row, Unread, canonical
from finetune.data.rows.columns import CHOSEN, REJECTED, Columns, has_response, known_names, named_paths
from finetune.data.rows.conversations import Conversation
from finetune.data.rows.fields import Fields, leftovers
from finetune.data.rows.formats import read_rows
from finetune.data.rows.images import ImageSearch, images_in
from finetune.data.rows.layouts import UNANNOTATED, expand
from finetune.data.rows.preferences import (
    Continuation,
    Preference,
    each_pair,
    for_labels,
    for_pairs,
    marked_as_bad,
    read_labelled,
    read_pair,
    recognise_for,
    truth,
    unused_label,
)
from finetune.data.rows.prompts import Prompt, by_line, plain_columns, read_prompt
from finetune.data.rows.shapes import Empty, Excluded, has_turns, read_example, read_options
from finetune.data.rows.splits import (
    HELD_OUT,
    SPLIT_COLUMNS,
    UNNAMED,
    slice_of,
    split_in,
    split_named,
    split_of_row,
    splits_to_read,
    without_slice,
)
from finetune.data.rows.tally import Place, Tally, record
from finetune.data.rows.unused import UnusedColumns

Content = str | Conversation | Preference | Prompt

_BATCH_ROWS = 1000
_BATCH_CHARACTERS = 1 << 20
_ROWS_FOR_COLUMNS = 100
_COLUMNS_KEPT = 300
# Checking an image takes about as long as tokenizing this many characters.
_IMAGE_CHARACTERS = 1 << 14


class SourceRow(NamedTuple):
    """A row as its file has it, for whoever scores an answer to it."""

    number: int
    pickled: bytes
    """That is the quickest copy, and the scan has one core where tokenizing has all."""
    has_turns: bool

    @property
    def columns(self) -> dict[str, Any]:
        return plain_columns(pickle.loads(self.pickled))


class Item(NamedTuple):
    place: Place
    content: Content | Document
    row: SourceRow | None = None

    @property
    def images(self) -> list[ImageSource]:
        content: Any = self.content
        parts = content.answers if isinstance(content, Preference) else [getattr(content, "given", content)]
        return [source for part in parts if isinstance(part, Conversation) for source in images_in(part.messages)]


class Leniency(NamedTuple):
    skips_bad_rows: bool
    skips_unread_text: bool
    """Whether a row is bad if one of its turns holds text in an unknown field. Otherwise a guard decides."""
    image_search: ImageSearch = "present"
    asks_text: bool = False
    """Whether a lone column of text holds questions to answer, and not text to continue, unless a key says so."""


class Table(NamedTuple):
    """A file, or one of its sheets or lists."""

    name: str | None
    sample: list[dict[str, Any]]
    """Enough of its first rows to tell the columns by."""
    rows: Iterator[Row]


def scanner_for(files: Sequence[Path], source: Source, leniency: Leniency, kind: RowKind = "examples") -> Scanner:
    """Where the rows to read depend on which there are, these are counted first."""
    is_sliced = without_slice(source.split) != source.split
    if split_in(source.split)[0] not in HELD_OUT and not is_sliced:
        return Scanner(source, kind, leniency, splits_to_read(source.split, ("train", *HELD_OUT, UNNAMED)))
    counter = Scanner(source, kind, leniency, splits=())
    deque(counter.batches(files), maxlen=0)
    present = counter.tally.splits
    splits = splits_to_read(source.split, present)
    rows = slice_of(source.split, sum(present[name] for name in splits)) if is_sliced else None
    return Scanner(source, kind, leniency, splits, rows)


def bad_row(path: Path, problem: Malformed, skippable: bool = True) -> DataError:
    place = f"{path}, line {problem.line}" if problem.line else str(path)
    alternative = " Or set data.on_bad_row=skip to skip and count such rows." if skippable else ""
    return DataError(f"{place}: {problem.what}.", problem.fix + alternative)


def skip_reason(problem: Malformed) -> str:
    return "malformed: " + re.sub(r" \(.*\)$", "", problem.what)[:100]


def tables_of(path: Path, source: Source, kind: RowKind, note: Note) -> Iterator[Table]:
    rows = expand(read_rows(path, source, note), source, known_names(source), note)
    rows = by_line(rows, note) if kind == "prompts" else rows
    name = None

    def table_of(row: Row) -> str | None:
        nonlocal name
        name = getattr(row, "table", None) or name  # what is said about a table stays with it
        return name

    for table, group in itertools.groupby(rows, table_of):
        head: list[Row] = []
        for row in group:
            head.append(row)
            if len(head) == _ROWS_FOR_COLUMNS or isinstance(row, Document):  # documents are large
                break
        sample = [row.fields for row in head if isinstance(row, Record) and _has_columns(row)]
        yield Table(table, sample, itertools.chain(head, group))  # noqa: B031


def has_answers(path: Path, source: Source) -> bool:
    """By the file's first rows. Where that is unclear it says yes, and reading them as examples then explains why."""
    if source.text:
        return True
    try:
        sample = next((table.sample for table in tables_of(path, source, "examples", lambda _: None)), [])
    except Malformed:
        return True
    sample = [without(row, ignored_columns(source)) for row in sample]
    if not sample:
        return False
    try:
        columns = recognise_for("examples", sample, source.replace(system=None), path, "present")
    except DataError:
        return bool(source.response) or has_response(sample)
    for row in sample:
        with suppress(Empty, Malformed):
            if isinstance(read_example(Fields(row), columns, None)[0], Conversation):
                return True
    return False


def ignored_columns(source: Source) -> frozenset[str]:
    """A column that a key names is read in any case."""
    named = {canonical(path.partition(".")[0]) for path in named_paths(source)}
    return frozenset(map(canonical, source.ignore)) - named


def without(row: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if canonical(name) not in names} if names else row


def _has_columns(row: Record) -> bool:
    return row.wraps is None and bool(row.fields) and UNANNOTATED not in row.fields


class Scanner:
    """One pass over a source. Every row that it meets is yielded, or counted in the tally."""

    def __init__(
        self, source: Source, kind: RowKind, leniency: Leniency, splits: Collection[str], rows: range | None = None
    ) -> None:
        """It reads these `splits`, and of their rows those in `rows`."""
        self.tally = Tally()
        self._source, self._kind, self._leniency = source, kind, leniency
        self._splits, self._wanted_rows, self._rows_met = splits, rows, 0
        self._ignored = ignored_columns(source)

    def batches(self, files: Sequence[Path]) -> Iterator[bytes]:
        """Pickled lists of items, for other processes to tokenize."""
        batch: list[Item] = []
        size = 0
        for item, characters in self.items(files):
            batch.append(item)
            size += characters
            if len(batch) >= _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                yield pickle.dumps(batch)
                batch, size = [], 0
        if batch:
            yield pickle.dumps(batch)
        present = self.tally.splits
        if self._splits and present and not present.keys() & self._splits:
            fix = f"To train on it all the same, add data.split={next(iter(present))}, or data.ignore with its column."
            raise DataError(f"All of {files[0]} calls itself {listing(list(present))} data.", fix)

    def items(self, files: Sequence[Path]) -> Iterator[tuple[Item, int]]:
        """Each with its size in characters."""
        for index, path in enumerate(files):
            notes: dict[str, None] = {}
            try:
                for table in tables_of(path, self._source, self._kind, notes.setdefault):
                    yield from self._table(table, index, path, notes.setdefault)
            except Malformed as problem:
                raise bad_row(path, problem, skippable=False) from None
            self.tally.file_notes += [(index, text) for text in notes]

    def _table(self, table: Table, index: int, path: Path, note: Note) -> Iterator[tuple[Item, int]]:
        tally, source = self.tally, self._source
        sample = [without(row, self._ignored) for row in table.sample]
        table_split = UNNAMED if source.subset else split_named(table.name)
        split_column = self._split_column(sample)
        columns, label, unused = None, None, None
        for row in table.rows:
            place = index, row.line
            if isinstance(row, Doubt):
                record(tally.doubts, f"{row.what}\n{row.fix}", place, row.lines)
                continue
            if isinstance(row, Unread):
                tally.rows += row.rows
                tally.drop(row.reason, place, rows=row.rows)
                continue
            if isinstance(row, Record) and row.wraps is not None:
                tally.leave_unused((name for name, _ in leftovers(row.fields)), place)
                continue
            split = table_split
            if split_column and isinstance(row, Record):
                split = split_of_row(row.fields, split_column) or split
            if not self._is_wanted(split):
                continue
            if isinstance(row, Document):
                yield Item(place, row), len(row.text)
                continue
            if isinstance(row, Malformed):
                tally.rows += 1
                self._skip(row, path, place)
                continue
            if row.is_hidden or UNANNOTATED in row.fields:
                tally.rows += 1
                tally.drop("hidden in the sheet" if row.is_hidden else "no annotation", place)
                continue
            if columns is None:
                where = f"{path} ({table.name})" if table.name else str(path)
                columns, label = self._recognise(sample or [row.fields], path, table.name)
                unused = UnusedColumns(columns, where)
                note(f"{table.name!r}: {columns.describe()}" if table.name else columns.describe())
            assert unused
            if label and truth(row.fields.get(label)) is False:
                what = f"{path} holds answers that are labelled as bad, and they would be learned."
                tally.other_objective = what, for_labels(label)
            for fields in each_pair(row.fields, columns) if self._kind == "pairs" else (row.fields,):
                tally.rows += 1
                try:
                    yield self._read(fields, columns, split_column, place, unused)
                except Malformed as problem:
                    self._skip(problem, path, place)
                except Empty as reason:
                    tally.drop(str(reason), place, isinstance(reason, Excluded))
        if unused:
            tally.lacking += unused.findings()

    def _split_column(self, sample: list[dict[str, Any]]) -> str | None:
        named = set(map(canonical, named_paths(self._source)))
        present = set(map(canonical, set().union(*sample)))
        for name in sorted(SPLIT_COLUMNS - named):
            column = name.partition(".")[0]
            if (name in present or column in present) and any(split_of_row(row, name) for row in sample):
                return name
        return None

    def _is_wanted(self, split: str) -> bool:
        tally = self.tally
        tally.splits[split] = tally.splits.get(split, 0) + 1
        if split in self._splits:
            self._rows_met += 1
            if self._wanted_rows is None or self._rows_met - 1 in self._wanted_rows:
                return True
            split = f"outside {self._source.split}"
        tally.other_splits[split] = tally.other_splits.get(split, 0) + 1
        return False

    def _recognise(self, sample: list[dict[str, Any]], path: Path, table: str | None) -> tuple[Columns, str | None]:
        """The columns, and one that labels answers as bad though they would all be learned."""
        content = [without(row, frozenset(filter(None, [self._split_column(sample)]))) for row in sample]
        search = self._leniency.image_search
        columns = recognise_for(self._kind, content if any(content) else sample, self._source, path, search, table)
        where = f"{path} ({table})" if table else str(path)
        if self._kind == "prompts" and self._leniency.asks_text and columns.text and not self._source.text:
            columns = replace(columns, text=None, prompts=(columns.text,))
        if self._kind != "examples":
            return columns, None
        if not columns.named & {*CHOSEN, *REJECTED} and (fix := for_pairs(sample, self._source, where)):
            self.tally.other_objective = f"{where} holds pairs of a chosen and a rejected answer.", fix
        return columns, unused_label(sample, columns)

    def _skip(self, problem: Malformed, path: Path, place: Place) -> None:
        if not self._leniency.skips_bad_rows:
            raise bad_row(path, Malformed(problem.what, problem.fix, place[1])) from None
        self.tally.drop(skip_reason(problem), place, is_accepted=True)

    def _read(
        self, row: dict[str, Any], columns: Columns, split_column: str | None, place: Place, unused: UnusedColumns
    ) -> tuple[Item, int]:
        """All that is left of the row is tallied, for an empty row too, since that may be the cause."""
        tally, kind = self.tally, self._kind
        pickled = pickle.dumps(row)  # reading uses the row up
        row = without(row, self._ignored)
        if len(tally.columns) < _COLUMNS_KEPT:
            tally.columns.update(map(canonical, row))
        fields = Fields(row)
        if split_column and split_column in fields:
            fields.text(split_column, "the split")
        own_options = {} if columns.text else read_options(fields)
        tally.has_options_column = tally.has_options_column or bool(own_options)
        original = SourceRow(tally.rows - 1, pickled, has_turns(fields, columns))
        if kind != "prompts" and (mark := marked_as_bad(fields, columns, kind)):
            raise Excluded(f"marked as not to be learned by {mark!r}")
        content: Content | Empty
        try:
            content = self._content(fields, columns, original, place)
        except Empty as reason:
            content = reason
        unread = fields.unread()
        if unread and not isinstance(content, Empty) and (asked := _prompt_and_answer(content)):
            unused.watch(*asked, original.columns, unread)
        # The reading of a preference may have stopped halfway, and a prompt's columns all go to whoever scores it.
        if kind == "prompts" or (isinstance(content, Empty) and (columns.rejected or columns.label)):
            self._leave_unread([path for path, is_text in unread.items() if is_text], unread, place)
        elif unread:
            self._leave_unread(list(unread), unread, place)
        if isinstance(content, Empty):
            if not isinstance(content, Excluded) and kind == "examples":
                lost = _characters_of_answers(original.columns, columns)
                tally.text += lost
                tally.lost_text += lost
            raise content
        options = (self._source.template_options or {}) | own_options
        tally.text += _answers_text(content)
        is_scored = kind != "prompts" and not columns.text
        item = Item(place, _with_options(content, options, tally), original if is_scored else None)
        return item, len(pickled) + _IMAGE_CHARACTERS * len(item.images)

    def _content(self, fields: Fields, columns: Columns, original: SourceRow, place: Place) -> Content:
        system = self._source.system
        if self._kind == "prompts":
            return read_prompt(original.number, original.columns, fields, columns, system)
        if columns.label:
            return read_labelled(fields, columns, system, self._kind)
        if columns.rejected:
            return read_pair(fields, columns, system)
        content, lost = read_example(fields, columns, system)
        if lost is not None:
            self.tally.lost_text += lost
            record(self.tally.remarks, "an empty turn's answer is not learned, and the others are", place)
        return content

    def _leave_unread(self, paths: list[str], is_text: dict[str, bool], place: Place) -> None:
        for path in paths:
            if is_text[path]:
                if self._leniency.skips_unread_text:
                    raise Malformed(f"a turn holds text in the unknown field {path}", "")
                record(self.tally.unread_text, path, place)
        self.tally.leave_unused(paths, place)


def _prompt_and_answer(content: Content) -> tuple[Conversation, str | None] | None:
    """The answer is None where a prompt is meant to have several, as among labelled ones."""
    if isinstance(content, Prompt):
        return (content.given, content.question.answer) if isinstance(content.given, Conversation) else None
    if isinstance(content, Preference):
        first = content.answers[0]
        if not isinstance(first, Conversation):
            return None
        return Conversation(first.messages[:-1]), first.messages[-1]["content"] if content.label is None else None
    if isinstance(content, Conversation):
        return Conversation(content.messages[:-1]), content.messages[-1]["content"]
    return None


def _characters_of_answers(row: dict[str, Any], columns: Columns) -> int:
    """Of a row that is left out."""
    fields = Fields(row)
    if columns.response and columns.response in fields:
        return len(str(fields.peek(columns.response) or "").strip())
    return 0


def _with_options(content: Any, options: dict[str, Any], tally: Tally) -> Any:
    """Each conversation in it gets the template's options, and the tally learns how it is prompted."""
    if isinstance(content, Prompt):
        return content._replace(given=_with_options(content.given, options, tally))
    if isinstance(content, Preference):
        return content._replace(answers=tuple(_with_options(each, options, tally) for each in content.answers))
    if isinstance(content, Conversation):
        content = content._replace(options=options) if options else content
        tally.note_prompt(content)
    return content


def _answers_text(content: Content | Continuation) -> int:
    """In characters."""
    if isinstance(content, Conversation):
        return sum([len(turn["content"]) for turn in content.messages if turn["role"] == "assistant"])
    if isinstance(content, Preference):
        return _answers_text(content.answers[0])
    if isinstance(content, Continuation):
        return len(content.answer)
    return len(content) if isinstance(content, str) else 0

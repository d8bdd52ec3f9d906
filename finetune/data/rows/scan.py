"""Read and validate a whole source before any tokenizer loads, so that a broken file is reported at once."""

from __future__ import annotations

import itertools
import pickle
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from finetune.config.schema import Source
from finetune.data.read.files import read_rows
from finetune.data.read.records import Document, Malformed, Record
from finetune.data.rows.conversations import Conversation
from finetune.data.rows.shapes import Empty, known_names, recognise
from finetune.data.rows.tally import Place, Tally, record
from finetune.errors import DataError

Item = tuple[Place, str | Conversation | Document]

_BATCH_ROWS = 1000
_BATCH_CHARACTERS = 1 << 20
_ROWS_FOR_COLUMNS = 100


def scan(files: Sequence[Path], source: Source, skip_bad_rows: bool, spool: IO[bytes]) -> tuple[Tally, int]:
    """Write batches of items to `spool`, and return the tally and the number of batches."""
    tally, batches, size = Tally(), 0, 0
    batch: list[Item] = []
    for index, path in enumerate(files):
        for item in _items(index, path, source, skip_bad_rows, tally):
            batch.append(item)
            size += _size(item[1])
            if len(batch) >= _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                pickle.dump(pickle.dumps(batch), spool)
                batch, batches, size = [], batches + 1, 0
    if batch:
        pickle.dump(pickle.dumps(batch), spool)
    spool.seek(0)
    return tally, batches + bool(batch)


def bad_row(path: Path, problem: Malformed, skippable: bool = True) -> DataError:
    place = f"{path}, line {problem.line}" if problem.line else str(path)
    alternative = " Or set data.on_bad_row=skip to skip and count such rows." if skippable else ""
    return DataError(f"{place}: {problem.what}.", problem.fix + alternative)


def skip_reason(problem: Malformed) -> str:
    return "malformed: " + re.sub(r" \(.*\)$", "", problem.what)[:100]


def _items(index: int, path: Path, source: Source, skip_bad_rows: bool, tally: Tally) -> Iterator[Item]:
    def note(text: str) -> None:
        if (index, text) not in tally.file_notes:
            tally.file_notes.append((index, text))

    def refuse_or_skip(problem: Malformed, line: int) -> None:
        if not skip_bad_rows:
            raise bad_row(path, Malformed(problem.what, problem.fix, line)) from None
        record(tally.dropped, skip_reason(problem), (index, line))

    try:
        rows = read_rows(path, source, known_names(source), note)
        head = list(itertools.islice(rows, _ROWS_FOR_COLUMNS))
        columns = list(dict.fromkeys(name for row in head if isinstance(row, Record) for name in row.fields))
        shape = recognise(columns, source, str(path)) if columns else None
        if shape:
            unused = shape.unused(columns)
            note(shape.describe() + (f"; not used: {', '.join(unused)}" if unused else ""))
        for row in itertools.chain(head, rows):
            if isinstance(row, Document):
                yield (index, row.line), row
                continue
            tally.rows += 1
            try:
                if isinstance(row, Malformed):
                    raise row
                shape = shape or recognise(list(row.fields), source, str(path))
                content = shape.read(row.fields)
            except Malformed as problem:
                refuse_or_skip(problem, row.line)
            except Empty as reason:
                record(tally.dropped, str(reason), (index, row.line))
            else:
                yield (index, row.line), content
    except Malformed as problem:
        raise bad_row(path, problem, skippable=False) from None


def _size(content: str | Conversation | Document) -> int:
    if isinstance(content, Conversation):
        return sum(len(message["content"]) for message in content.messages)
    return len(content if isinstance(content, str) else content.text)

"""Delimited text and workbooks: find the delimiter and the header, and keep every cell as typed."""

from __future__ import annotations

import csv
import datetime
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, TextIO

from finetune.data.read.decoding import lines
from finetune.data.read.records import MAX_RECORD, Malformed, Note, Record, Row, canonical, too_large

Cells = tuple[int, list[str]]
# How many of a row's cells are column names that we know, or were told to look for.
KnownNames = Callable[[list[str]], int]

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_TITLE_ROWS = 20
_UNNAMED = re.compile(r"(unnamed:_\d+)?")
_QUOTING = 'Put the cell in double quotes, and write a quote inside it as "".'


@dataclass(frozen=True)
class Layout:
    delimiter: str
    padded: bool
    named: int
    width: int
    regular: float
    """The share of sampled rows that are as wide as the header."""


def sniff(head: str, delimiter: str | None, known: KnownNames) -> Layout:
    declared = re.match(r'"?sep=(.)"?[\r\n]', head)
    candidates = delimiter or (declared[1] if declared else _DELIMITERS)
    layouts = [_try_layout(head, candidate, known) for candidate in candidates]
    ranked = sorted(layouts, key=_plausibility, reverse=True)
    if len(ranked) > 1 and ranked[1].width > 1 and _plausibility(ranked[0]) == _plausibility(ranked[1]):
        what = f"both {ranked[0].delimiter!r} and {ranked[1].delimiter!r} could be the delimiter"
        raise Malformed(what, f"Say which: data.delimiter={ranked[0].delimiter!r}.")
    return ranked[0]


def read_delimited(file: TextIO, layout: Layout, known: KnownNames, note: Note) -> Iterator[Row]:
    if layout.delimiter != "," and layout.width > 1:
        note(f"columns are separated by {layout.delimiter!r}; data.delimiter overrides it")
    return _records(_cells(lines(file), layout.delimiter, layout.padded), known, note)


def read_workbook(file: BinaryIO, sheet: str | None, known: KnownNames, note: Note) -> Iterator[Row]:
    import openpyxl

    book = openpyxl.load_workbook(file, read_only=True, data_only=True)

    def cells(name: str) -> Iterator[Cells]:
        book[name].reset_dimensions()  # some writers record a wrong extent, which would hide rows
        for number, row in enumerate(book[name].iter_rows(), 1):
            if any(texts := [_as_shown(cell) for cell in row]):
                yield number, texts

    heads = {page.title: list(itertools.islice(cells(page.title), _TITLE_ROWS)) for page in book.worksheets}
    filled = [name for name, head in heads.items() if head]
    named = [name for name in filled if any(known(row) for _, row in heads[name])]
    choices = [name for name in heads if name == sheet] if sheet else named or filled
    if len(choices) != 1:
        fix = f"Choose one with data.subset=NAME. It has: {', '.join(heads)}."
        raise Malformed("the workbook has several sheets with data" if choices else "no such sheet has data", fix)
    if len(filled) > 1:
        note(f"only the sheet {choices[0]!r} is read; data.subset chooses another")
    return _records(cells(choices[0]), known, note, ragged=True)


def _plausibility(layout: Layout) -> tuple[int, bool, float, int]:
    return layout.named, layout.width > 1 and layout.regular > 0.5, layout.regular, layout.width


def _try_layout(head: str, delimiter: str, known: KnownNames) -> Layout:
    sample: list[Cells | Malformed] = []
    try:
        sample.extend(itertools.islice(_cells(io.StringIO(head, newline=""), delimiter, False), _SAMPLE_ROWS))
    except Malformed as problem:  # the sample may end inside a quoted cell
        sample.append(problem)
    if (index := _header_index(sample, known)) is None:
        return Layout(delimiter, False, 0, 0, 0)
    header, *body = [[] if isinstance(row, Malformed) else row[1] for row in sample[index:]]
    width = _width(header)
    regular = sum(_width(row) <= width <= len(row) for row in body) / len(body) if body else 1
    padded = width > 1 and all(cell.startswith(" ") for cell in header[1:width])
    return Layout(delimiter, padded, known([cell.strip(' "') for cell in header]), width, regular)


def _cells(source: Iterable[str], delimiter: str, padded: bool) -> Iterator[Cells | Malformed]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD + 1))
    taken: list[str] = []
    size = 0

    def bounded() -> Iterator[str]:
        nonlocal size
        for text in source:
            size += len(text)
            if size > MAX_RECORD:
                raise too_large(line)
            taken[:] = [text]
            yield text

    reader = csv.reader(bounded(), delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        line, size = reader.line_num + 1, 0
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "end of data" in str(error):
                raise Malformed("a quote opens and never closes", _QUOTING, line) from None
            if reader.line_num > line:
                yield Malformed(f"a quote opens here and closes mid-cell on line {reader.line_num}", _QUOTING, line)
            elif delimiter == "\t":  # tab-separated files are commonly written with no quoting at all
                yield line, taken[0].rstrip("\r\n").split("\t")
            else:
                yield Malformed("text follows a closing quote", _QUOTING, line)
        else:
            if any(cell.strip(" \t\r\n\x1a") for cell in row):
                yield line, row


def _width(row: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)


def _header_index(sample: list[Cells | Malformed], known: KnownNames) -> int | None:
    rows = {index: row[1] for index, row in enumerate(sample) if not isinstance(row, Malformed)}
    if not rows:
        return None
    usual = Counter(map(_width, rows.values())).most_common(1)[0][0]
    top = [index for index in rows if index < _TITLE_ROWS] or list(rows)
    wide = [index for index in top if _width(rows[index]) >= usual]
    named = [index for index in top if known(rows[index]) >= (1 if index in wide or index == 0 else 2)]
    return next(iter([index for index in named if index in wide] or named or wide or top))


def _records(rows: Iterator[Cells | Malformed], known: KnownNames, note: Note, ragged: bool = False) -> Iterator[Row]:
    sample: list[Cells | Malformed] = []
    sample.extend(itertools.islice(rows, _SAMPLE_ROWS))
    index = _header_index(sample, known)
    first = None if index is None else sample[index]
    if index is None or first is None or isinstance(first, Malformed):
        yield from (row for row in sample if isinstance(row, Malformed))
        return
    header_line, header = first
    if index or not known(header):
        note(f"line {header_line} is taken as the header" + (", and what is above it as a title" if index else ""))
    width = _width(header)
    columns = {place: name.strip() for place, name in enumerate(header) if not _UNNAMED.fullmatch(canonical(name))}
    for name, times in Counter(map(canonical, columns.values())).items():
        if times > 1 and known([name]):
            raise Malformed(f"two columns are named {name!r}", "Rename one.", header_line)
    for row in itertools.chain(sample[index + 1 :], rows):
        if isinstance(row, Malformed):
            yield row
            continue
        line, cells = row
        if len(cells) > width and _width(cells) > width:
            yield Malformed(f"the row has {_width(cells)} cells and the header {width}", _QUOTING, line)
        elif cells == header:
            note("a repeat of the header among the rows is skipped")
        else:
            cells += [""] * (width - len(cells)) if ragged else []
            yield Record(line, {name: cells[place] for place, name in columns.items() if place < len(cells)})


def _as_shown(cell: Any) -> str:
    """A cell as the spreadsheet shows it, for the formats that people type: 007, 1.50, 12%, dates."""
    value = cell.value
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    pattern = re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%)?", cell.number_format or "")
    if pattern and isinstance(value, int | float):
        grouped, whole, decimals, percent = pattern.groups("")
        digits = len(whole) + bool(decimals) + len(decimals)
        return f"{value * (100 if percent else 1):0{digits}{',' if grouped else ''}.{len(decimals)}f}{percent}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)

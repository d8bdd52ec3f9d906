"""Delimited text, Markdown tables, Parquet and Arrow, with each cell kept as typed."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from finetune.common.errors import refuse_if_replaced
from finetune.data.read.records import MAX_RECORD, Doubt, Malformed, Note, Record, too_large

# Delimited text and Markdown tables to cells, each kept as typed.

Cells = tuple[int, list[str]]
"""A row, with its line."""

QUOTING = 'Put the cell in double quotes, and write a quote inside it as "".'
MARKDOWN_RULE = re.compile(r"^(?=.*[|+])[ |]*:?-+:?(?: *[|+] *:?-+:?)*[ |]*\r?$", re.M)


def sniff(header: str, delimiters: str) -> tuple[str, bool] | None:
    """The delimiter, and whether spaces follow it. `csv` sees only the header, since cells may hold anything."""
    try:
        dialect = csv.Sniffer().sniff(header[:1000].strip("\r\n"), delimiters)
    except csv.Error:
        return None
    return dialect.delimiter, dialect.skipinitialspace


def cells(source: Iterable[str], delimiter: str, padded: bool = False) -> Iterator[Cells | Malformed | Doubt]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD + 1))
    text, size = "", 0
    raw: list[str] = []  # the lines of the row that is being read

    def bounded() -> Iterator[str]:
        nonlocal text, size
        for text in source:
            if (size := size + len(text)) > MAX_RECORD:
                raise too_large(line)
            raw.append(text)
            yield text

    reader = csv.reader(bounded(), delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        line, size = reader.line_num + 1, 0
        raw.clear()
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "end of data" in str(error):
                raise Malformed("a quote opens and never closes", QUOTING, line) from None
            split = "".join(raw).rstrip("\r\n").split(delimiter)
            if reader.line_num > line:
                what = f"a quote opens here and closes mid-cell on line {reader.line_num}"
                yield Malformed(what, QUOTING, line, split)
            elif delimiter == "\t":  # tab-separated files are commonly written with no quoting at all
                yield line, text.rstrip("\r\n").split("\t")
            else:
                yield Malformed("text follows a closing quote", QUOTING, line, split)
        else:
            if reader.line_num > line and _may_be_rows(row, delimiter):
                what = (
                    "lines that look like rows are read as one cell, since a quote opens it and a later one closes it"
                )
                yield Doubt(line, reader.line_num - line, what, QUOTING)
            if any(cell.strip(" \t\r\n\x1a") for cell in row):
                yield line, row


def _may_be_rows(row: list[str], delimiter: str) -> bool:
    """In a file with no quoting, two stray quotes join the rows between them."""
    if len(row) < 2 or '"' in "".join(row):  # a doubled quote shows that the writer knew the rules
        return False
    lines = [line for line in delimiter.join(row).splitlines() if line]
    if delimiter == "\t":
        between, fewest = "\t", 2
    else:  # prose and numbers have commas of their own
        between, fewest = re.escape(delimiter) + r"(?! |\d{3}\b)", 3
    are_rows = [len(re.split(between, line)) == len(row) and not line[0].isspace() for line in lines]
    return len(lines) >= fewest and are_rows[0] and are_rows[-1] and sum(are_rows) >= 0.8 * len(lines)


def markdown_cells(source: Iterable[str], note: Note) -> Iterator[Cells]:
    for line, text in enumerate(source, 1):
        if re.fullmatch(r"#+ [^|]*", text):
            note("its headings are skipped")
        elif text.strip(" |\t\r\n") and not MARKDOWN_RULE.match(text):
            row = re.split(r"(?<!\\)\|", re.sub(r"^\||(?<!\\)\|$", "", text.strip()))
            yield line, [cell.strip().replace("\\|", "|") for cell in row]


# Parquet and Arrow files.


def read_arrow(file: BinaryIO, parquet: bool) -> Iterator[Record]:
    refuse_if_replaced("pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) if parquet else None
        if table:
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
            if row_bytes > MAX_RECORD:
                raise too_large()
            batches = table.iter_batches(min(MAX_RECORD // max(row_bytes, 1), 1024))  # rows may hold images
        else:
            batches = pyarrow.ipc.open_stream(file)
        yield from (Record(*row) for row in enumerate((row for batch in batches for row in batch.to_pylist()), 1))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise Malformed(f"the file is damaged ({error})", "Copy or export it again.") from None

"""One file to rows. The content decides the format."""

from __future__ import annotations

import gzip
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from finetune.config.schema import Source
from finetune.data.read import tables
from finetune.data.read.decoding import detect_encoding, open_bytes, open_text
from finetune.data.read.jsonfiles import looks_like_json, read_json_rows
from finetune.data.read.records import Document, Malformed, Note, Record, Row
from finetune.data.read.tables import KnownNames
from finetune.errors import refuse_if_replaced

_HEAD = 1 << 18
_STRETCH = 1 << 21


def read_rows(path: Path, source: Source, known: KnownNames, note: Note) -> Iterator[Row]:
    """`known` helps to find a table's header. Raises Malformed when the rest of the file cannot be read."""
    try:
        with open_bytes(path) as file:
            magic = file.read(4)
            file.seek(0)
            if magic in (b"PAR1", b"\xff\xff\xff\xff"):
                yield from _read_arrow(file, parquet=magic == b"PAR1")
            elif magic == b"PK\x03\x04":
                yield from _read_zip(file, source, known, note)
            elif magic == b"\xd0\xcf\x11\xe0":
                raise Malformed("this is an old or encrypted Excel file", "Save it as .xlsx or CSV.")
            else:
                yield from _read_text(path, source, known, note)
    except UnicodeError as error:
        raise Malformed(f"the text does not decode ({error})", "Set data.encoding, or save it as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error, zipfile.BadZipFile) as error:
        raise Malformed(f"the archive is damaged ({error})", "Copy or export the file again.") from None


def _read_text(path: Path, source: Source, known: KnownNames, note: Note) -> Iterator[Row]:
    with open_text(path, source.encoding or detect_encoding(path, note)) as file:
        head = file.read(_HEAD)
        file.seek(0)
        if looks_like_json(head) or any(line.startswith('{"') for line in head.splitlines()[1:2]):
            yield from read_json_rows(file, head, note)
            return
        layout = tables.sniff(head, source.delimiter, known)
        said_table = bool({".csv", ".tsv"} & {*map(str.lower, path.suffixes)} or source.delimiter)
        named = layout.named >= 2 or (layout.named == layout.width == 1 and known(head.split(None, 1)[:1]))
        regular = layout.width > 1 and layout.regular > 0.95 and head.count("\n") > 3
        if said_table or named or regular or source.names_columns:
            yield from map(_unix_line_ends, tables.read_delimited(file, layout, known, note))
        else:
            note("no header found, so it is read as plain text")
            yield from _read_plain(file)


def _unix_line_ends(row: Row) -> Row:
    """A line break inside a cell is the same break, whichever system saved the file."""
    if isinstance(row, Record) and any("\r" in cell for cell in row.fields.values()):
        return Record(row.line, {name: _unix(cell) for name, cell in row.fields.items()})
    return row


def _unix(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_plain(file: TextIO) -> Iterator[Document]:
    file.reconfigure(newline=None)  # type: ignore[attr-defined]
    line, text = 1, file.read(_STRETCH)
    while text:
        text += file.readline(_STRETCH)
        following = file.read(_STRETCH)
        if text.strip():
            yield Document(line, text, is_last=not following)
        line, text = line + text.count("\n"), following


def _read_zip(file: BinaryIO, source: Source, known: KnownNames, note: Note) -> Iterator[Row]:
    if "xl/workbook.xml" not in zipfile.ZipFile(file).namelist():
        raise Malformed("this is a zip archive but not an xlsx workbook", "Unpack it, or save it as .xlsx or CSV.")
    return map(_unix_line_ends, tables.read_workbook(file, source.subset, known, note))


def _read_arrow(file: BinaryIO, parquet: bool) -> Iterator[Record]:
    refuse_if_replaced("pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024) if parquet else pyarrow.ipc.open_stream(file)
        rows: Iterator[dict[str, Any]] = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Record(number, row)
    except (pyarrow.ArrowException, OSError) as error:
        raise Malformed(f"the file is damaged ({error})", "Copy or export it again.") from None

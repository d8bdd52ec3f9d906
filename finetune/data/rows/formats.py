"""What a file is, and so who reads it. The content decides, and the name only whether it may be plain text."""

from __future__ import annotations

import gzip
import io
import itertools
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from finetune.config.schema import Source
from finetune.data.read import tables
from finetune.data.read.decoding import guess_encoding, lines, open_bytes, open_text, read_plain, undecodable
from finetune.data.read.images import is_listing
from finetune.data.read.jsonfiles import read_json_rows
from finetune.data.read.records import MAX_RECORD, Doubt, Malformed, Note, Row
from finetune.data.read.tables import read_arrow
from finetune.data.read.workbooks import sheets_of
from finetune.data.rows import headers, layouts
from finetune.data.rows.columns import known_names
from finetune.data.rows.images import listing_rows

_HEAD = 1 << 18
_JSON = re.compile(r'\s*(\{\s*["\'}]|\[\s*([{\[]|"[^\n]*",?\s*["\]]|\]\s*$))|.*[\r\n]+\{"')
_FAILED_DOWNLOADS = {
    "a Git LFS or git-annex pointer": r"version https://git-lfs|\S*annex/objects/\S+\s*$",
    "a web page": r"(<!--.*?-->\s*)?<(!doctype html|html|head|\?xml|error>)",
    "a server's error message": r'(\{\s*"(error|detail|message": ?"not found)"[^{}]{,300}\}|'
    r"((error:? )?[45]\d\d\W+)?(\w+ )?(not found|forbidden|unauthorized|access (denied|to .* restricted)|"
    r"invalid (username|credentials)|too many requests|server error|bad gateway|found\. redirecting)[^\n]{,300})\s*$",
}


def format_named(path: Path) -> str | None:
    """The structured format, or Markdown, that a file's name claims."""
    found = re.search(r"\.(csv|tsv|json|jsonl|ndjson|parquet|arrow|xlsx|md)(\.gz)?$", path.name.lower())
    return found[1] if found else None


def read_rows(path: Path, source: Source, note: Note) -> Iterator[Row]:
    """Raises Malformed when the rest of the file cannot be read."""
    if is_listing(path):
        yield from listing_rows(path, note)
        return
    known = known_names(source)
    try:
        with open_bytes(path) as file:
            magic = file.read(4)
            file.seek(0)
            if magic in (b"PAR1", b"\xff\xff\xff\xff"):
                yield from read_arrow(file, parquet=magic == b"PAR1")
            elif magic == b"PK\x03\x04":
                yield from headers.workbook_records(sheets_of(file), source.subset, known, note)
            elif magic == b"\xd0\xcf\x11\xe0":
                raise Malformed("this is an old or encrypted Excel file", "Save it as .xlsx or CSV.")
            else:
                with open_text(path, encoding := source.encoding or guess_encoding(path, note)) as text:
                    yield from _read_text(text, format_named(path), source, known, note)
    except UnicodeError:
        raise undecodable(path, encoding) from None
    except (EOFError, gzip.BadGzipFile, zlib.error, zipfile.BadZipFile) as error:
        raise Malformed(f"the archive is damaged ({error})", "Copy or export the file again.") from None


def _read_text(file: TextIO, named: str | None, source: Source, known: headers.Known, note: Note) -> Iterator[Row]:
    # It ends with a whole line, and holds the first two even if they are long.
    head = file.read(_HEAD) + file.readline(MAX_RECORD) + file.readline(_HEAD)
    file.seek(0)
    start, is_structured = head.lstrip()[:4096], named not in (None, "md")
    for kind, pattern in _FAILED_DOWNLOADS.items():
        if (is_structured or "pointer" in kind) and re.match(pattern, start, re.I | re.S):
            fix = "Download it again: use the raw file's link, log in, or run `git lfs pull`."
            raise Malformed(f"this is {kind}, not data (it starts {start[:60]!r})", fix)
    read_json = partial(read_json_rows, file, head, partial(layouts.holds_rows, source, known))
    if named != "md" and _JSON.match(head):
        return read_json()

    head = head[: 2 * _HEAD]
    is_markdown = source.delimiter in (None, "|") and headers.has_markdown_header(head, known)
    delimiter, padded = ("|", False) if is_markdown else headers.dialect_of(head, source.delimiter, known)

    def split(text: Iterable[str]) -> Iterator[tables.Cells | Malformed | Doubt]:
        return tables.markdown_cells(text, note) if is_markdown else tables.cells(text, delimiter, padded)

    if is_markdown:
        is_prose = any(line.strip() and line[0] != "#" and not re.search("[|+]", line) for line in head.splitlines())
    else:
        sample = headers.table_in(split(io.StringIO(head, newline="")), known)
        is_prose = named == "md" or not sample or _is_prose(head, sample, padded, known)
    if named in ("csv", "tsv") or source.delimiter or source.names_columns or not is_prose:
        if delimiter in ";\t|" and not is_markdown:
            note(f"columns are separated by {delimiter!r}; data.delimiter overrides it")
        return headers.records(split(lines(file)), known, note, counts_blanks=not is_markdown)
    if is_structured and start:
        if "json" in (named or "") and start[0] in '"[{':
            return read_json()
        fix = "Download or export it again. If it is meant as plain text, name it .txt."
        raise Malformed(f"this is named .{named}, but holds text that starts {start[:60]!r}", fix)
    note("no header found, so it is read as plain text")
    return itertools.chain(_pairs_without_header(head) if named is None else (), read_plain(file))


def _pairs_without_header(head: str) -> Iterator[Doubt]:
    """Prose does not divide each of its lines alike."""
    filled = [line.strip() for line in head.splitlines() if line.strip()]
    for delimiter in "\t|":
        divided = Counter(line.count(delimiter) for line in filled if not line.startswith(delimiter))
        for dividers, rows in divided.most_common(1):
            if dividers and rows >= max(0.9 * len(filled), 2):
                what = f"lines with columns divided by {delimiter!r} have no header, and are read as plain text"
                yield Doubt(1, rows, what, "Add a first line that names the columns, such as question and answer.")


def _is_prose(head: str, sample: list[tables.Cells], padded: bool, known: headers.Known) -> bool:
    """Prose may hold commas, but it puts a space after them, and does not keep to one number a line."""
    (line, header), *body = sample
    regular = sum(len(row) == len(header) for _, row in body) / max(len(body), 1)
    if len(header) == 1:
        has_paragraphs = re.search(r"\n\s*\n\s*\S", head) and header[0].lower() != "text"
        return bool(line > 1 or not known(header) or has_paragraphs)
    if known(header) >= 2:
        return line > 1 and regular < 0.9
    return padded or regular <= 0.95 or len(body) < 3

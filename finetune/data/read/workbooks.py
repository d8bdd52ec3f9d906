"""An xlsx workbook: sheets of cells, each as the spreadsheet shows it."""

from __future__ import annotations

import datetime
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

from finetune.data.read.records import MAX_RECORD, Malformed, Note, too_large
from finetune.data.read.tables import Cells

# A formula whose result is an empty text has t="str", and so does not match.
_UNCALCULATED = re.compile(rb'<c r="([A-Z]+\d+)"(?: s="\d+"| t="n")*><f[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>')
_LONGEST_FORMULA = 1 << 16


class Typed(str):
    """How a number or a date is shown. Its own value is for writing it out again."""

    value: Any
    number_format: str

    def unrounded(self) -> str:
        if type(self.value) is not float:
            return str(self)
        percent = "%" * self.endswith("%")
        digits = f"{self.value * (100 if percent else 1):.15g}"
        return str(self) if float(digits) == float(self.replace(",", "").removesuffix("%")) else digits + percent


def sheets_of(file: BinaryIO, note: Note) -> dict[str, Callable[[], Iterator[Cells]]]:
    import openpyxl

    _check_parts(archive := zipfile.ZipFile(file))
    if cell := _uncalculated_cell(archive):
        note(
            f"formulas with no stored result read as empty (the first is in {cell}); open and save the workbook in a"
            " spreadsheet, or export the data as CSV if they are meant as text"
        )
    with _as_damage():
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    return {page.title: partial(_cells, page) for page in book.worksheets}


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (SyntaxError, LookupError, ValueError, TypeError, OSError) as error:  # whatever openpyxl trips over
        raise Malformed(f"the workbook is damaged ({error})", "Save it again, or export it as CSV.") from None


def _check_parts(archive: zipfile.ZipFile) -> None:
    """openpyxl holds a cell in memory several times over, so an oversized one must be found first."""
    if "xl/workbook.xml" not in archive.namelist():
        raise Malformed("this is a zip archive but not an xlsx workbook", "Unpack it, or save it as .xlsx or CSV.")
    for part in archive.infolist():
        if part.file_size > MAX_RECORD and re.search("worksheets|sharedStrings", part.filename):
            size = 0
            for block in iter(partial(archive.open(part).read, 1 << 20), b""):
                size = 0 if re.search(rb"</(\w+:)?(row|si)>", block) else size + len(block)
                if size > MAX_RECORD or part.file_size > max(500 * part.compress_size, 16 * MAX_RECORD):
                    raise too_large()


def _uncalculated_cell(archive: zipfile.ZipFile) -> str | None:
    """Programs such as pandas write formulas without results, and openpyxl gives those as it gives a blank cell."""
    for name in (name for name in archive.namelist() if "worksheets/" in name):
        text = b""
        for block in iter(partial(archive.open(name).read, 1 << 20), b""):
            if found := _UNCALCULATED.search(text := text[-_LONGEST_FORMULA:] + block):
                return found[1].decode()
    return None


def _cells(page: Any) -> Iterator[Cells]:
    page.reset_dimensions()  # some writers record a wrong extent, which would hide rows
    with _as_damage():
        for number, row in enumerate(page.iter_rows(), 1):
            if number > 1 << 20:
                raise ValueError("it numbers more rows than a sheet can have")
            if any(texts := [_read(cell) for cell in row]):
                yield number, texts


def _read(cell: Any) -> str:
    if cell.value is None or isinstance(cell.value, str):
        return (cell.value or "").replace("_x000D_", "\r")
    typed = Typed(_as_shown(cell))
    typed.value, typed.number_format = cell.value, cell.number_format or "General"
    return typed


def _as_shown(cell: Any) -> str:
    """A cell as the spreadsheet shows it, for the formats that people type: 007, 1.50, 12%, dates."""
    value = cell.value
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

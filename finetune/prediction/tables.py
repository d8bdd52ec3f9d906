"""Rows to a CSV, Excel or JSON Lines file. In the first two, no text becomes a formula."""

from __future__ import annotations

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from finetune.data.read.records import Malformed, Unreadable
from finetune.data.read.workbooks import Typed
from finetune.data.rows.fields import as_text
from finetune.data.rows.prompts import plain_columns

Rows = Iterable[dict[str, Any]]

EXCELS_ROWS, EXCELS_COLUMNS, _EXCELS_LONGEST_CELL = 2**20 - 1, 2**14, 32_767
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@＝＋－＠]")
# These begin as formulas do, and cannot run: a number, a telephone number with spaces, a handle, and a lone sign.
_INERT = re.compile(r"[-+]\d+([.,]\d+)?([eE][-+]?\d+)?|\+\d+ [\d(][\d ()-]*|@\w+|[-+@]")
_NOT_XML = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def write_csv(path: Path, columns: Sequence[str], rows: Rows) -> list[str]:
    """Each writer returns notes on what it had to change."""
    guarded = 0

    def cell(value: Any) -> str:
        nonlocal guarded
        text = _text(value)
        is_risky = bool(_FORMULA.match(text)) and not _INERT.fullmatch(text)
        guarded += is_risky
        return "'" * is_risky + text

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(cell, columns))
        writer.writerows([cell(row.get(name)) for name in columns] for row in rows)
    if not guarded:
        return []
    return [
        f"{guarded:,} cells that a spreadsheet would run as formulas now start with an apostrophe; .xlsx needs none."
    ]


def write_xlsx(path: Path, columns: Sequence[str], rows: Rows) -> list[str]:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book, cut = Workbook(write_only=True), 0
    sheet = book.create_sheet("predictions")

    def cell(value: Any) -> Any:
        nonlocal cut
        if isinstance(value, Typed):
            made = WriteOnlyCell(sheet, value.value)
            made.number_format = value.number_format
            return made
        number = plain_columns({"": value})[""]
        if type(number) in (int, float) and abs(number) < 1e15 and math.isfinite(number):  # Excel keeps 15 digits
            return number
        text = _NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", _text(value))
        cut += len(text) > _EXCELS_LONGEST_CELL
        made = WriteOnlyCell(sheet, text)
        made.data_type = "s"
        return made if text else None

    sheet.append(list(map(cell, columns)))
    for row in rows:
        sheet.append([cell(row.get(name)) for name in columns])
    book.save(path)
    return [f"{cut:,} cells are cut to Excel's {_EXCELS_LONGEST_CELL:,} characters; .jsonl is exact."] * bool(cut)


def write_jsonl(path: Path, _columns: Sequence[str], rows: Rows) -> list[str]:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(_text({name: _whole(value) for name, value in row.items()}) + "\n" for row in rows)
    return []


def _whole(value: Any) -> Any:
    if isinstance(value, Unreadable):
        return str(value)
    return value.unrounded() if isinstance(value, Typed) else value


def _text(value: Any) -> str:
    """A number stays as it was typed."""
    try:
        return as_text(_whole(value), "")
    except Malformed:  # bytes, or half of a surrogate pair
        return json.dumps(plain_columns({"": value})[""])


WRITERS: dict[str, Callable[[Path, Sequence[str], Rows], list[str]]] = {
    ".csv": write_csv,
    ".xlsx": write_xlsx,
    ".jsonl": write_jsonl,
}

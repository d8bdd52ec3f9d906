"""An xlsx workbook: sheets of cells, each as the spreadsheet shows it."""

from __future__ import annotations

import datetime
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import cached_property, partial
from typing import Any, BinaryIO, NamedTuple

from finetune.data.read.records import MAX_RECORD, Malformed, too_large, unreadable
from finetune.data.read.tables import Cells

# openpyxl tells none of these three in the mode that streams a sheet.
_HIDDEN_ROW = re.compile(rb'<(?:\w+:)?row(?=[^>]* hidden="(?:1|true)")[^>]* r="(\d+)"')
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')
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
        percent = "%" if "%" in self else ""
        digits = f"{self.value * (100 if percent else 1):.15g}"
        shown = re.search(r"\d+\.?\d*|\.\d+", self.replace(",", ""))
        return str(self) if shown and float(shown[0]) == abs(float(digits)) else digits + percent


class _Layout(NamedTuple):
    hidden_rows: set[int]
    merged: dict[tuple[int, int], int]
    """From the row and the column at which a merged cell starts, to its last row."""
    uncalculated: set[str]


class Sheet:
    def __init__(self, page: Any) -> None:
        self._page = page
        self.name: str = page.title
        self.is_hidden: bool = page.sheet_state != "visible"

    def hides(self, row: int) -> bool:
        return row in self._layout.hidden_rows

    def cells(self) -> Iterator[Cells]:
        """A cell that is merged over several rows stands in each of them."""
        self._page.reset_dimensions()  # some writers record a wrong extent, which would hide rows
        above: dict[int, tuple[int, str]] = {}  # by column: the last row of a merged cell, and its text
        with _as_damage():
            for number, row in enumerate(self._page.iter_rows(), 1):
                if number > 1 << 20:
                    raise ValueError("it numbers more rows than a sheet can have")
                texts = [self._read(cell) for cell in row]
                if not any(texts):
                    continue
                for column, (last, text) in above.items():
                    if number <= last:
                        texts += [""] * (column + 1 - len(texts))
                        texts[column] = text
                for column, text in enumerate(texts):
                    if (number, column) in self._layout.merged:
                        above[column] = self._layout.merged[number, column], text
                yield number, texts

    def _read(self, cell: Any) -> str:
        if cell.value is None:
            if getattr(cell, "coordinate", None) not in self._layout.uncalculated:
                return ""
            fix = "Open and save the workbook in a spreadsheet. If formulas are meant as text, export the data as CSV."
            return unreadable("=", f"a formula has no stored result (cell {cell.coordinate})", fix)
        if cell.data_type == "e":
            return unreadable(cell.value, f"a cell shows an error ({cell.value} in {cell.coordinate})", "Mend it.")
        if isinstance(cell.value, str):
            return cell.value.replace("_x000D_", "\r")
        typed = Typed(_as_shown(cell))
        typed.value, typed.number_format = cell.value, cell.number_format or "General"
        return typed

    @cached_property
    def _layout(self) -> _Layout:
        from openpyxl.utils import column_index_from_string

        layout, text = _Layout(set(), {}, set()), b""
        with self._page._get_source() as xml:
            for block in iter(partial(xml.read, 1 << 20), b""):
                text = text[-_LONGEST_FORMULA:] + block
                layout.hidden_rows.update(map(int, _HIDDEN_ROW.findall(text)))
                layout.uncalculated.update(cell.decode() for cell in _UNCALCULATED.findall(text))
                for column, first, last in _MERGED.findall(text):
                    layout.merged[int(first), column_index_from_string(column.decode()) - 1] = int(last)
        return layout


def sheets_of(file: BinaryIO) -> list[Sheet]:
    import openpyxl

    _check_parts(zipfile.ZipFile(file))
    with _as_damage():
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    return [Sheet(page) for page in book.worksheets]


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


def _as_shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return as_shown(value, cell.number_format or "General") if isinstance(value, int | float) else str(value)


# A number as a spreadsheet's format shows it: 007, 1.50, 12.5%, $1,200.00, (555) 010-0199.

_SECTION = re.compile(r'(?:"[^"]*"|\\.|[^;])+')
_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|General|.')
_DIGITS = ("0", "#", "?")


def as_shown(value: float, number_format: str) -> str:
    """Scientific notation, fractions, thousands and conditions give the whole value, which is the same number."""
    whole = f"{value:.15g}" if isinstance(value, float) else str(value)
    if number_format in ("General", "@"):
        return whole
    sections = _SECTION.findall(number_format)  # for positive numbers, negative ones and zero
    place = 0
    if value < 0:
        place = 1
    elif value == 0:
        place = 2
    sign = "-" if value < 0 and len(sections) < 2 else ""
    tokens = _TOKEN.findall(sections[place if place < len(sections) else 0])
    bare = "".join(token for token in tokens if len(token) == 1)
    if re.search(r"[eE][-+]|/[0#?\d]|,(?![0#?])|@", bare) or re.search(r"\[[<>=]", number_format):
        return whole
    if "General" in tokens:
        return sign + "".join(whole.lstrip("-") if token == "General" else _literal(token) for token in tokens)

    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = tokens[:point], tokens[point + 1 :]
    decimals = sum(token in _DIGITS for token in after)
    with localcontext(rounding=ROUND_HALF_UP):
        number = abs(Decimal(whole)) * 100 ** tokens.count("%")
        integer, _, fraction = f"{number:.{decimals}f}".partition(".")
    integer = integer.lstrip("0").zfill(before.count("0"))
    if "," in before and integer:
        integer = f"{int(integer):,}"
    fraction = fraction.rstrip("0").ljust(after.count("0"), "0")
    point_and_fraction = f".{fraction}" if fraction else ""
    return (sign + _filled(before, integer) + _filled(after, point_and_fraction)).strip()


def _filled(tokens: list[str], digits: str) -> str:
    """Each placeholder takes a digit from the right, and the first takes all that are left."""
    first = next((place for place, token in enumerate(tokens) if token in _DIGITS), None)
    shown: list[str] = []
    for place, token in reversed(list(enumerate(tokens))):
        if token in _DIGITS:
            cut = 0 if place == first else max(len(digits) - 1, 0)
            shown.append(digits[cut:])
            digits = digits[:cut]
        elif token != ",":
            shown.append(_literal(token))
    return "".join(reversed(shown))


def _literal(token: str) -> str:
    if token[0] == "[":  # a currency as [$€-407], or a colour
        return token[2:-1].partition("-")[0] if token[1] == "$" else ""
    if token[0] in "_*":  # padding
        return ""
    return token.strip('"') if token[0] == '"' else token[-1]

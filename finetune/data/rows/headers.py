"""Where a table begins: its sheet, its header and its delimiter, found by the column names that we know."""

from __future__ import annotations

import io
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from finetune.data.read import tables
from finetune.data.read.records import Doubt, Malformed, Note, Record, Row, Unread, by_name, canonical
from finetune.data.read.tables import Cells
from finetune.data.read.workbooks import Sheet

Known = Callable[[Iterable[str]], int]
"""How many of these are column names that we know, or were told to look for."""

_TITLE_ROWS = 20
_SAMPLE_ROWS = 200
_ONE_COLUMN = "\x1f"  # a delimiter that no cell holds


def dialect_of(head: str, delimiter: str | None, known: Known) -> tuple[str, bool]:
    """The delimiter, and whether spaces follow it."""
    lines, ranks = io.StringIO(head, newline="").readlines(), {}
    for each in delimiter or ",;\t|":
        for line, header in table_in(tables.cells(lines, each), known)[:1]:
            ranks[each] = known(cell.strip(' "') for cell in header), len(header) > 1, -line
    best = max(ranks.values(), default=None)
    fitting = "".join(each for each, rank in ranks.items() if rank == best)
    return (best and tables.sniff(lines[-best[2] - 1], fitting)) or (delimiter or _ONE_COLUMN, False)


def has_markdown_header(head: str, known: Known) -> bool:
    top = io.StringIO(head, newline=None).readlines()[:_TITLE_ROWS]
    return any(tables.MARKDOWN_RULE.match(rule) and known(line.split("|")) for line, rule in itertools.pairwise(top))


def workbook_records(sheets: list[Sheet], wanted: str | None, known: Known, note: Note) -> Iterator[Row]:
    """Those of the sheet that is wanted, and otherwise of every sheet that holds a table."""
    heads = {sheet: table_in(sheet.cells(), known) for sheet in sheets if wanted in (None, sheet.name)}
    filled = [sheet for sheet, head in heads.items() if head]
    if not filled:
        fix = f"Choose one with data.subset=NAME. It has: {', '.join(sheet.name for sheet in sheets)}."
        raise Malformed("no such sheet has data", fix)
    shown = [sheet for sheet in filled if not sheet.is_hidden] or filled
    chosen = [sheet for sheet in shown if known(heads[sheet][0][1])] or shown
    if len(chosen) > 1:  # one known name, as on a sheet of remarks, does not make a table beside those with more
        chosen = [sheet for sheet in chosen if known(heads[sheet][0][1]) > 1] or chosen
    for sheet in chosen:
        for row in records(sheet.cells(), known, note, ragged=True):
            if isinstance(row, Record):
                row = row._replace(table=sheet.name, is_hidden=sheet.hides(row.line))
            elif isinstance(row, Malformed):
                row.table = sheet.name
            yield row
    has_columns = any(_width(heads[sheet][0][1]) > 1 for sheet in chosen)
    for sheet in filled:
        if sheet in chosen:
            continue
        line, first = heads[sheet][0]
        rows = sum(1 for _ in sheet.cells())
        if has_columns and _width(first) == 1:
            note(f"the {rows:,} lines of the sheet {sheet.name!r} are no table, and are not read")
        else:
            cause = "is hidden" if sheet.is_hidden else "has no header like that of the others"
            yield Unread(line, rows, f"the sheet {sheet.name!r} {cause}; data.subset names one sheet to read")


def table_in(rows: Iterable[Cells | Malformed | Doubt], known: Known) -> list[Cells]:
    """The first sound rows, from the header on.

    The header is the first row of the usual width. A later one must prove itself, since a cell may hold any word.
    """
    sample: list[Cells] = []
    with suppress(Malformed):  # a sample may end inside a quoted cell
        sample.extend(row for row in itertools.islice(rows, _SAMPLE_ROWS) if not isinstance(row, Malformed | Doubt))
    widths = [_width(row) for _, row in sample]
    top = range(min(len(sample), _TITLE_ROWS))
    wide = [index for index in top if widths[index] >= Counter(widths).most_common(1)[0][0]]

    def follows_gap(index: int) -> bool:
        return 0 < index < len(sample) and sample[index][0] > sample[index - 1][0] + 1 + _breaks(sample[index - 1][1])

    def names_needed(index: int) -> int:
        stands_apart = index in wide and (widths[index] == 1 or (follows_gap(index) and not follows_gap(index + 1)))
        return 1 if index in (0, *wide[:1]) or stands_apart else 2

    named = [index for index in top if known(sample[index][1]) >= names_needed(index)]
    return sample[next(iter([index for index in named if index in wide] or named or wide), 0) :]


def records(
    rows: Iterator[Cells | Malformed | Doubt],
    known: Known,
    note: Note,
    ragged: bool = False,
    counts_blanks: bool = True,
) -> Iterator[Row]:
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    table = table_in(sample, known)
    header_line, header = table[0] if table else (0, [])
    start = sample.index(table[0]) if table else 0
    above, below = sample[:start], sample[start + bool(table) :]
    last_line = header_line + (0 if ragged else _breaks(header))
    if _width(header) == 1 and not known(header) and not _is_a_name(table):
        above, below, header, last_line = [], sample, ["text"], 0
    elif above or (header and not known(header)):
        note(f"line {header_line} is taken as the header" + (", and what is above it as a title" if above else ""))
    width, names = _width(header), [name.strip() or f"Unnamed: {place}" for place, name in enumerate(header)]
    for name, times in Counter(map(canonical, names)).items():
        if times > 1 and known([name]):
            raise Malformed(f"two columns are named {name!r}", "Rename one.", header_line)
    if lost := _rows_just_above(above, header_line, width):
        yield Unread(header_line - lost, lost, f"above the header, which is on line {header_line}")
    for row in itertools.chain(below, rows):
        if isinstance(row, Doubt):
            yield row
            continue
        line, cells = (row.line, row.split) if isinstance(row, Malformed) else row
        blanks = max(line - last_line - 1, 0) if counts_blanks else 0
        last_line = line if ragged else line + _breaks(cells)
        if not isinstance(row, Malformed) and len(cells) > width and _width(cells) > width:
            fix = "Give its column a name." if ragged else tables.QUOTING
            row = Malformed(f"the row has {_width(cells)} cells and the header {width}", fix, line, cells)
        if isinstance(row, Malformed):
            spare = [f"Unnamed: {place}" for place in range(width, len(cells))]
            row.cells, row.blanks_before = by_name(list(zip(names[:width] + spare, cells, strict=False))), blanks
            yield row
        elif cells == header:
            note("a repeat of the header among the rows is skipped")
        else:  # a line break inside a cell is the same break, whichever system saved the file
            texts = [re.sub(r"\r\n?", "\n", cell) if "\r" in cell else cell for cell in cells] + [""] * width * ragged
            yield Record(line, by_name(list(zip(names[:width], texts, strict=False))), blanks_before=blanks)


def _is_a_name(column: list[Cells]) -> bool:
    """Whether the first cell of a lone column names it. A name is far shorter than what stands under it."""
    first, *others = (cells[0].strip() for _, cells in column)
    usual = statistics.median([len(text.split()) for text in others] or [0])
    words = len(first.split())
    return bool(re.fullmatch(r"[\w ()-]{1,30}", first)) and usual >= (2 if words == 1 else 3 * words) and words <= 3


def _rows_just_above(above: list[Cells | Malformed | Doubt], header_line: int, width: int) -> int:
    """A title is narrower than its table, or stands apart from it. Sorting a sheet puts rows above the header."""
    rows, line = 0, header_line
    for row in reversed(above):
        if isinstance(row, Malformed | Doubt) or _width(row[1]) < max(width, 2) or row[0] + _breaks(row[1]) + 1 < line:
            break
        rows, line = rows + 1, row[0]
    return rows


def _breaks(cells: list[str]) -> int:
    """The further lines of its file that a row takes."""
    text = ",".join(cells)
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def _width(row: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)

"""Finding a table's header and delimiter, under any title lines."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from outrider.files.text import LONGEST_LINE
from outrider.files.wanted import Wanted

MOST_TITLE_LINES = 19
SAMPLE_LINES = 100

_DELIMITERS = ",;\t|"
_SAMPLE_CHARACTERS = 500_000  # the sample is parsed many times, so a huge cell must not be in it


class Row(NamedTuple):
    cells: list[str]
    delimiter: str
    start: int  # the number of lines above it
    end: int  # and above the next row, as a cell may hold line ends
    is_spaced: bool = False  # a space follows its commas or semicolons, and is no part of a cell

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.cells))

    @property
    def has_numbers(self) -> bool:
        """Tell whether a cell has no letter, as numbers and dates have none."""
        return any(not any(map(str.isalpha, cell)) for cell in self.filled)


def sample_of(lines: Iterable[str]) -> list[str]:
    """Return the top of a file, in which its header is looked for."""
    sample, room = [], _SAMPLE_CHARACTERS
    for line in itertools.islice(lines, SAMPLE_LINES):
        sample.append(line[:room])
        if (room := room - len(line)) <= 0:
            break
    return sample


def find_header(lines: list[str], wanted: Wanted, delimiters: str = _DELIMITERS) -> Row:
    """Return the row near the top that lacks the fewest wanted names.

    Among equals, such as when no row has any, the table's shape decides. So an error can list the
    real columns, and a title that happens to be a column's name is passed over.
    """
    by_shape = header_by_shape(lines, delimiters)

    def is_data(row: Row) -> bool:
        return row.start > by_shape.start and row.has_numbers and not by_shape.has_numbers

    def rank(row: Row) -> tuple[int, bool, int, int]:
        shape_agrees = row == by_shape and len(row.cells) > 1
        return len(wanted.missing(row.cells)), not shape_agrees, row.start, -len(row.cells)

    starts = range(min(len(lines), MOST_TITLE_LINES + 1))
    rows = [_row_at(lines, start, delimiter) for start in starts for delimiter in delimiters]
    named = [row for row in rows if len(wanted.missing(row.cells)) < len(wanted.missing([]))]
    if len(by_shape.cells) > 1:
        named = [row for row in named if not is_data(row)]
    return min(named, key=rank, default=by_shape)


def header_by_shape(lines: list[str], delimiters: str = _DELIMITERS) -> Row:
    """Find the delimiter that splits most rows alike, and the fullest of those that are words."""
    tables = [_rows_of_usual_width(lines, delimiter) for delimiter in reversed(delimiters)]
    table = max(tables, key=len)  # on a tie the comma comes last, as prose is full of them
    if not (rows := [row for row in table if row.filled[1:] and row.start <= MOST_TITLE_LINES]):
        return _header_of_one_column(lines)
    # The first cell does not count: above a column of row labels, it is often empty.
    return max(rows, key=lambda row: (not row.has_numbers, sum(map(bool, row.cells[1:]))))


def _rows_of_usual_width(lines: list[str], delimiter: str) -> list[Row]:
    """Return nothing, unless they are most of the rows from the first of them on."""
    rows, start = [], 0
    while start < len(lines):
        rows.append(_row_at(lines, start, delimiter))
        start = rows[-1].end
    rows = [row for row in rows if row.filled]
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    alike = [row for row in rows if len(row.cells) == usual]
    return alike if alike and 2 * len(alike) > len(rows) - rows.index(alike[0]) else []


def _header_of_one_column(lines: list[str]) -> Row:
    """Take the first line, or the one after a blank line near the top, which ends a title."""
    top = [bool(line.strip()) for line in lines[:5]]
    after_blank = (n for n in range(1, len(top)) if top[n] and not top[n - 1])
    return _row_at(lines, next(after_blank, 0), ",")


def _row_at(lines: list[str], start: int, delimiter: str) -> Row:
    csv.field_size_limit(LONGEST_LINE)
    rest = lines[start:]
    try:
        next(csv.reader(rest, delimiter=delimiter, strict=True), None)
    except csv.Error:
        if rest[0].startswith('"'):  # a title's stray quote must not swallow the lines below
            rest = rest[:1]
    is_spaced = delimiter in ",;" and f"{delimiter} " in re.sub('"[^"]*"', "", "".join(rest[:1]))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=is_spaced)
    cells = [" ".join(cell.split()) for cell in next(reader, [])]
    return Row(cells, delimiter, start, start + reader.line_num, is_spaced)

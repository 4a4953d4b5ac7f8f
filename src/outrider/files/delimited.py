"""Tables in text: CSV, TSV and their like."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from outrider.errors import OutriderError
from outrider.files.headers import Row, find_header, header_by_shape, sample_of
from outrider.files.record import Record
from outrider.files.text import LONGEST_LINE
from outrider.files.wanted import Wanted

Lines = Callable[[], Iterator[str]]  # reads a file from its start

_SELDOM_QUOTED = "\t|"  # with these delimiters, many programs never quote a cell
_NAME = re.compile(r"[^\W\d][\w.-]*( [\w.-]+){0,2}")
_ESCAPED = re.compile(r'"[^"]*(""[^"]*)+"')  # a quoted cell with doubled quotes in it
_WAY_OUT = "Save the table as CSV, .xlsx or JSONL."


class _Malformed(OutriderError):
    """The quotes of a table do not follow CSV's rules."""


def read_table(path: Path, lines: Lines, wanted: Wanted) -> Iterator[Record]:
    if not (sample := sample_of(lines())):
        return
    header = find_header(sample, wanted)
    wanted.check(path, header.cells)
    if len(header.cells) == 1 and path.suffix.lower() != ".csv":
        header = header._replace(delimiter="\t")
    is_literal = header.delimiter in _SELDOM_QUOTED and _quotes_are_text(path, lines, header)
    width = len(header.cells)
    for line, row in _rows(path, lines, header, is_literal):
        if width == 1 and any(row[1:]):  # with one column, a delimiter is part of the text
            row = [header.delimiter.join(row)]
        record = Record.of_cells(f"{path}, line {line}", header.cells, row)
        if any(cell.strip() for cell in row[width:]):
            advice = f"Put quotes around text with {header.delimiter!r} in it."
            yield record._replace(problem=f"has more cells than the header. {advice}")
        elif any(record.fields.values()):
            yield record


def is_table(path: Path, lines: Lines, wanted: Wanted) -> bool:
    """Tell a table from a prompt on each line, where the file's suffix does not."""
    if not (sample := sample_of(lines())):
        return False
    header = find_header(sample, wanted)
    is_named = not wanted.missing(header.cells)
    if len(header.cells) == 1:
        if is_named and any(line.strip() for line in sample[: header.start]):
            raise OutriderError(
                f"{path}, line {header.start + 1}, may be a table's header or a prompt. "
                "Delete the lines above it if it is a header, and otherwise write JSONL."
            )
        return is_named
    if is_named and wanted.missing(["prompt"]):  # lines of prompts have no other column
        return True
    # Prose has commas too, so one sign is not enough.
    has_rows = any(line.strip() for line in sample[header.end :])
    rows_are_alike = has_rows and header == header_by_shape(sample)
    has_names = all(map(_NAME.fullmatch, header.filled))
    if header.delimiter == "\t":
        is_numbered_list = header.cells[0][:1].isdigit()
        return is_named or (rows_are_alike and not is_numbered_list)
    if header.is_spaced:
        return has_names and is_named and rows_are_alike
    return is_named + rows_are_alike + has_names >= 2


def _rows(
    path: Path, lines: Lines, header: Row, is_literal: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row below the header, with the number of its first line."""
    rows = csv.reader(
        itertools.islice(lines(), header.end, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    csv.field_size_limit(LONGEST_LINE)
    line = header.end + 1
    try:
        for row in rows:
            yield line, row
            line = header.end + rows.line_num + 1
    except csv.Error as error:
        raise _Malformed(f"{path}, line {line}, is not CSV ({error}). Check its quotes.") from error


def _quotes_are_text(path: Path, lines: Lines, header: Row) -> bool:
    """Tell whether a quote at the start of a cell is part of its text, or opens a quoted cell.

    Spreadsheets quote cells in a TSV as they do in CSV. Databases and scripts seldom do. A file
    that breaks CSV's rules is of the second kind, if each of its lines is a whole row.
    """
    doubtful, doubles_quotes, width = None, False, len(header.cells)
    literal = (row for _, row in _rows(path, lines, header, True) if any(map(str.strip, row)))
    try:
        for line, row in _rows(path, lines, header, is_literal=False):
            if not doubtful and any(_holds_rows(cell, header) for cell in row):
                doubtful = line
            if len(row) < width == len(header.delimiter.join(row).split(header.delimiter)):
                raise OutriderError(
                    f'{path}, line {line}, has a cell that starts with ", and a later one that '
                    f"ends with it. They may be separate cells, or one. {_WAY_OUT}"
                )
            doubles_quotes = doubles_quotes or any('"' in cell and "\n" in cell for cell in row)
    except _Malformed:
        if all(len(row) >= width and not any(map(_ESCAPED.fullmatch, row)) for row in literal):
            return True
        raise
    # Quotes that are doubled inside a cell show that it is one, unless each line can be a row.
    if doubtful and (not doubles_quotes or all(1 < len(row) <= width for row in literal)):
        raise OutriderError(
            f'{path}, line {doubtful}, has a cell that starts with ", and a later line has one '
            "that ends with it. They may be separate rows, or one cell of several lines. "
            + _WAY_OUT
        )
    return False


def _holds_rows(cell: str, header: Row) -> bool:
    """Tell whether a quoted cell could be several rows. Tabs that indent a line do not count."""
    separator = rf"(\A|\S) *{re.escape(header.delimiter)}"
    return "\n" in cell and (
        len(header.cells) == 1 or (header.delimiter in cell and bool(re.search(separator, cell)))
    )

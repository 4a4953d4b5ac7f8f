"""Tables in Excel's workbooks. Each cell becomes text, as it does when a sheet is saved as CSV."""

import contextlib
import csv
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openpyxl

from outrider.errors import OutriderError, first_line, size_text
from outrider.files.failures import trying_to
from outrider.files.headers import SAMPLE_LINES, Row, find_header, sample_of
from outrider.files.record import Record
from outrider.files.wanted import Wanted, key_of

LARGEST_WORKBOOK = 1_000_000_000  # bytes, unpacked

_LITERALS = re.compile(r'"[^"]*"|[\\_*].')  # in a number's format: fixed text and padding
_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # how a control character is stored
_ZERO_PADDED = re.compile(r"0[0 -]*0")  # such as the formats of postal codes, 00000-0000


def read_workbook(path: Path, wanted: Wanted, sheet: str | None) -> Iterator[Record]:
    """Read the named sheet, or the visible one that has the wanted columns."""
    with _opened(path, data_only=True) as values, _opened(path, data_only=False) as formulas:
        headers = {
            title: header
            for title in _candidates(path, values, sheet)
            if (header := _header(path, values[title], wanted))
        }
        if not headers:
            return
        title = _choose(path, headers, wanted)
        header, place = headers[title], f"{path}, sheet {title}"
        rows = zip(_rows(path, values[title]), _rows(path, formulas[title]), strict=True)
        no_results = (None, 0) if _awaits_calculation(path) else (None,)
        for number, (cells, written) in enumerate(rows, 1):
            if number > header.end:
                _check_calculated(place, cells, written, no_results)
                names = header.cells + [""] * (len(cells) - len(header.cells))
                record = Record.of_cells(f"{place}, row {number}", names, list(map(_text, cells)))
                for name, cell in zip(names, cells, strict=False):
                    if cell.data_type == "e" and key_of(name) in wanted.keys:
                        record = record._replace(problem=f"has the error {cell.value} in {name}.")
                if any(record.fields.values()):
                    yield record


@contextlib.contextmanager
def _opened(path: Path, data_only: bool) -> Iterator[Any]:
    """With `data_only`, a cell with a formula holds its last result."""
    with _reading(path):
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > LARGEST_WORKBOOK:
                raise OutriderError(
                    f"{path} unpacks to more than {size_text(LARGEST_WORKBOOK)}. "
                    "Save it as CSV, which may have any size."
                )
        book = openpyxl.load_workbook(path, read_only=True, data_only=data_only, keep_links=False)
    with contextlib.closing(book):
        yield book


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        # openpyxl warns of the styles and charts that it leaves out.
        with trying_to("read", path), warnings.catch_warnings(action="ignore"):
            yield
    except OutriderError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise OutriderError(
            f"Cannot read {path} as a workbook ({first_line(error)}). "
            "Save it again as .xlsx, without a password."
        ) from error


def _rows(path: Path, sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut the table short
    rows = sheet.iter_rows()
    while True:
        with _reading(path):
            row = next(rows, None)
        if row is None:
            return
        yield row


def _candidates(path: Path, book: Any, name: str | None) -> list[str]:
    if name is None:
        return [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    titles = [sheet.title for sheet in book.worksheets]
    if named := [title for title in titles if key_of(title) == key_of(name)]:
        return named[:1]
    raise OutriderError(f"{path} has no sheet named {name}. Its sheets are: {', '.join(titles)}.")


def _header(path: Path, sheet: Any, wanted: Wanted) -> Row | None:
    """Write the top of the sheet as CSV, a line for each row, and look for the header there."""
    top = itertools.islice(_rows(path, sheet), SAMPLE_LINES)
    rows = [[" ".join(_text(cell).split()) for cell in row] for row in top]
    width = max((n for row in rows for n, cell in enumerate(row, 1) if cell), default=0)
    if not width:
        return None
    csv.writer(text := io.StringIO()).writerows((row + [""] * width)[:width] for row in rows)
    return find_header(sample_of(text.getvalue().splitlines()), wanted, delimiters=",")


def _choose(path: Path, headers: dict[str, Row], wanted: Wanted) -> str:
    fitting = [title for title, header in headers.items() if not wanted.missing(header.cells)]
    if fitting[1:]:
        raise OutriderError(
            f"{path} has such a table on several sheets: {', '.join(fitting)}. "
            "Hide all but one, or give `batch` the flag --sheet."
        )
    title = min(headers, key=lambda title: len(wanted.missing(headers[title].cells)))
    wanted.check(f"{path}, sheet {title},", headers[title].cells)
    return title


def _awaits_calculation(path: Path) -> bool:
    """A script that writes formulas stores 0 or nothing as their results, and sets this flag."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        parts = (name for name in archive.namelist() if name.endswith("workbook.xml"))
        return any(b'fullCalcOnLoad="1"' in archive.read(name) for name in parts)


def _check_calculated(
    place: str, cells: tuple[Any, ...], written: tuple[Any, ...], no_results: tuple[Any, ...]
) -> None:
    """Refuse a formula with no saved result. A result that is an empty text is a result."""
    for cell, source in zip(cells, written, strict=True):
        if source.data_type == "f" and cell.value in no_results and cell.data_type != "str":
            raise OutriderError(
                f"{place}, cell {cell.coordinate}, has a formula without its result. "
                "Open the file in a spreadsheet program, and save it."
            )


def _text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            text = _CONTROL.sub(lambda found: chr(int(found[1], 16)), value)
            return text.replace("\r\n", "\n").replace("\r", "\n")
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, cell.number_format or "")
        case datetime.datetime():
            return value.isoformat(" ").removesuffix(" 00:00:00")
        case datetime.timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            sign = "-" if value.total_seconds() < 0 else ""
            return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def _number(value: float, format: str) -> str:
    """Keep all 15 digits that a spreadsheet knows, and what the format adds to their meaning."""
    if "%" in _LITERALS.sub("", format):
        return f"{value * 100:.15g}%"
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"
    pattern = format.replace("\\", "")
    if not (digits.isdecimal() and _ZERO_PADDED.fullmatch(pattern)):
        return digits
    places = pattern.count("0")
    padded = digits.zfill(places)
    return padded[:-places] + pattern.replace("0", "{}").format(*padded[-places:])

"""Records from a file of any format that we read, saved in any ordinary way, one at a time."""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outrider.errors import OutriderError, first_line, needs_extra, size_text
from outrider.files.delimited import Lines, is_table, read_table
from outrider.files.record import Record
from outrider.files.text import LARGEST_TEXT, read_lines, read_text
from outrider.files.wanted import Wanted, key_of

_WORKBOOKS = (".xlsx", ".xlsm")
_IS_JSON = {".jsonl": True, ".ndjson": True, ".json": True, ".txt": False}
_OPENS_JSON = re.compile(r"\{|\[\s*\{")
# A bad first row of JSONL, and not the whole file:
_ARRAY_AMONG_LINES = re.compile(r"\[.*\]\n[\[{]")


def read_records(path: Path, wanted: Wanted, sheet: str | None = None) -> Iterator[Record]:
    """Read a file by its suffix. One with a header is refused if that lacks a `wanted` column."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
        raise OutriderError(f"{path} is in a format that is not read. Save it as .xlsx or CSV.")
    if suffix in (".gz", ".zip", ".bz2", ".xz", ".zst"):
        raise OutriderError(f"{path} is compressed. Unpack it first.")
    if suffix in _WORKBOOKS:
        from outrider.files.workbook import read_workbook  # openpyxl is slow to import

        return read_workbook(path, wanted, sheet)
    if sheet is not None:
        raise OutriderError(f"--sheet is for a workbook (.xlsx), and {path} is none.")
    if suffix == ".parquet":
        return _parquet(path, wanted)
    lines: Lines = functools.partial(read_lines, path)
    if not path.is_file():  # a pipe can be read only once
        lines = list(lines()).__iter__
    if suffix in (".csv", ".tsv"):
        return read_table(path, lines, wanted)
    return _json_or_text(path, lines, wanted)


def stored_types(path: Path) -> dict[str, Any]:
    """Return the Arrow type of each column of a Parquet file. Other formats store none."""
    if path.suffix.lower() != ".parquet":
        return {}
    import pyarrow.parquet

    return {  # Arrow cannot build every extension type again from Python's values
        key_of(column.name): column.type
        for column in pyarrow.parquet.read_schema(path)
        if not isinstance(column.type, pyarrow.BaseExtensionType)
    }


def _json_or_text(path: Path, lines: Lines, wanted: Wanted) -> Iterator[Record]:
    opening = "\n".join(line for _, line in itertools.islice(_filled(path, lines), 2))
    if _IS_JSON.get(path.suffix.lower(), _OPENS_JSON.match(opening)):
        if opening.startswith("[") and not _ARRAY_AMONG_LINES.match(opening):
            return _array(path, lines)
        return itertools.starmap(_object, _filled(path, lines))
    if is_table(path, lines, wanted):
        return read_table(path, lines, wanted)
    return (Record.of_object(place, {"prompt": line}) for place, line in _filled(path, lines))


def _filled(path: Path, lines: Lines) -> Iterator[tuple[str, str]]:
    """Yield each line that is not blank, with its place."""
    stripped = (line.strip().removeprefix("\ufeff") for line in lines())
    return ((f"{path}, line {number}", line) for number, line in enumerate(stripped, 1) if line)


def _object(place: str, line: str) -> Record:
    try:
        return Record.of_object(place, json.loads(line))
    except (ValueError, RecursionError) as error:
        problem = f"is not JSON ({_reason(error)}). Write one whole object on each line."
        return Record(place, {}, problem=problem)


def _array(path: Path, lines: Lines) -> Iterator[Record]:
    if path.stat().st_size > LARGEST_TEXT:
        raise OutriderError(
            f"{path} is a JSON array of more than {size_text(LARGEST_TEXT)}. "
            "Write one object on each line, and it may have any size."
        )
    try:
        rows = json.loads(read_text(path) if path.is_file() else "".join(lines()))
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}," if isinstance(error, json.JSONDecodeError) else ""
        raise OutriderError(f"{path}{line} is not JSON ({_reason(error)}).") from error
    for number, row in enumerate(rows, 1):
        yield Record.of_object(
            f"{path}, row {number}", {"prompt": row} if isinstance(row, str) else row
        )


def _reason(error: Exception) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)


def _parquet(path: Path, wanted: Wanted) -> Iterator[Record]:
    with needs_extra("parquet", "Reading Parquet"):
        import pyarrow.parquet
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            wanted.check(path, names := file.schema_arrow.names)
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if any(value not in (None, "") for value in row.values()):
                    yield Record.of_object(f"{path}, row {number}", row)._replace(names=names)
    except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        raise OutriderError(f"Cannot read {path} as Parquet: {first_line(error)}.") from error

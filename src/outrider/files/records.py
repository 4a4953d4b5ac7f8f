"""Records from JSON, CSV, Parquet or plain text, saved in any ordinary way, one at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from outrider.errors import OutriderError, first_line, needs_extra, size_text
from outrider.files.headers import SAMPLE_LINES, find_header
from outrider.files.text import LARGEST_TEXT, LONGEST_LINE, read_lines, read_text
from outrider.files.wanted import Wanted, key_of

_IS_JSON = {".jsonl": True, ".ndjson": True, ".json": True, ".txt": False}
_OPENS_JSON = re.compile(r"\{|\[\s*\{")
_ARRAY_AMONG_LINES = re.compile(
    r"\[.*\]\n[\[{]"
)  # a bad first row of JSONL, and not the whole file


class Record(NamedTuple):
    place: str  # the file and line, for messages
    fields: dict[str, Any]  # by `key_of` their names
    names: Sequence[str] = ()  # as the file spells them
    problem: str = ""  # if the record is malformed: a sentence that goes on from its place


def read_records(path: Path, wanted: Wanted) -> Iterator[Record]:
    """Read a file by its suffix. One with a header is refused if that lacks a `wanted` column."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise OutriderError(f"{path} is a spreadsheet's own file. Export it as CSV, in UTF-8.")
    if suffix == ".parquet":
        return _parquet(path, wanted)
    return _table(path, wanted) if suffix in (".csv", ".tsv") else _json_or_text(path)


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


def _json_or_text(path: Path) -> Iterator[Record]:
    stripped = (line.strip().removeprefix("\ufeff") for line in read_lines(path))
    lines = ((f"{path}, line {number}", line) for number, line in enumerate(stripped, 1) if line)
    top = list(itertools.islice(lines, 2))
    opening, rows = "\n".join(line for _, line in top), itertools.chain(top, lines)
    if not _IS_JSON.get(path.suffix.lower(), _OPENS_JSON.match(opening)):
        yield from (_record(place, {"prompt": line}) for place, line in rows)
    elif opening.startswith("[") and not _ARRAY_AMONG_LINES.match(opening):
        yield from _array(path)
    else:
        yield from itertools.starmap(_object, rows)


def _object(place: str, line: str) -> Record:
    try:
        return _record(place, json.loads(line))
    except (ValueError, RecursionError) as error:
        problem = f"is not JSON ({_reason(error)}). Write one whole object on each line."
        return Record(place, {}, problem=problem)


def _array(path: Path) -> Iterator[Record]:
    if path.stat().st_size > LARGEST_TEXT:
        raise OutriderError(
            f"{path} is a JSON array of more than {size_text(LARGEST_TEXT)}. "
            "Write one object on each line, and it may have any size."
        )
    try:
        rows = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}," if isinstance(error, json.JSONDecodeError) else ""
        raise OutriderError(f"{path}{line} is not JSON ({_reason(error)}).") from error
    for number, row in enumerate(rows, 1):
        yield _record(f"{path}, row {number}", {"prompt": row} if isinstance(row, str) else row)


def _reason(error: Exception) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)


def _record(place: str, row: object) -> Record:
    cells = row if isinstance(row, dict) else {}
    return Record(place, {key_of(name): value for name, value in cells.items()}, list(cells))


def _parquet(path: Path, wanted: Wanted) -> Iterator[Record]:
    with needs_extra("parquet", "Reading Parquet"):
        import pyarrow.parquet
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            wanted.check(path, names := file.schema_arrow.names)
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if any(value not in (None, "") for value in row.values()):
                    yield _record(f"{path}, row {number}", row)._replace(names=names)
    except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        raise OutriderError(f"Cannot read {path} as Parquet: {first_line(error)}.") from error


def _table(path: Path, wanted: Wanted) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_LINE)
    lines, line = read_lines(path), 1
    try:
        sample = list(itertools.islice(lines, SAMPLE_LINES))
        if not sample:
            return
        header = find_header(sample, wanted)
        wanted.check(path, header.cells)
        names = [name or f"column {number}" for number, name in enumerate(header.cells, 1)]
        below = itertools.chain(sample[header.end :], lines)
        rows, line = csv.reader(below, delimiter=header.delimiter, strict=True), header.end + 1
        for row in rows:
            place, line = f"{path}, line {line}", header.end + rows.line_num + 1
            if len(names) == 1 and any(row[1:]):  # one column shows no separator, so this is text
                row = [header.delimiter.join(row)]
            cells = [cell.strip() for cell in row] + [""] * (len(names) - len(row))
            # A column without a name exists only in the rows that fill it.
            present = [n for n, name in enumerate(header.cells) if name or cells[n]]
            fields = {key_of(names[n]): cells[n] for n in present}
            record = Record(place, fields, [names[n] for n in present])
            if any(cells[len(names) :]):
                advice = f"Put quotes around text with {header.delimiter!r} in it."
                yield record._replace(problem=f"has more cells than the header. {advice}")
            elif any(cells):
                yield record
    except csv.Error as error:
        raise OutriderError(
            f"{path}, line {line}, is not CSV ({error}). Check its quotes."
        ) from error

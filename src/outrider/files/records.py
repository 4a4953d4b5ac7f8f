"""Records from JSONL, CSV, Parquet or plain text, saved in any ordinary way, one at a time."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from outrider.errors import OutriderError, first_line, needs_extra
from outrider.files.text import LONGEST_LINE, read_lines

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20


class Record(NamedTuple):
    place: str  # the file and line, for messages
    fields: dict[str, Any]  # by name in lower case
    problem: str = ""  # if the record is malformed: a sentence that goes on from its place


def read_records(path: Path, wanted: set[str]) -> Iterator[Record]:
    """Read a file by its suffix. A table's header is the first row with a `wanted` name in it."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet(path, wanted)
    return _table(path, wanted) if suffix in (".csv", ".tsv") else _lines(path, suffix)


def _lines(path: Path, suffix: str) -> Iterator[Record]:
    is_json = {".jsonl": True, ".ndjson": True, ".json": True, ".txt": False}.get(suffix)
    for number, line in enumerate(read_lines(path), 1):
        if line := line.strip().removeprefix("\ufeff"):
            is_json = line.startswith("{") if is_json is None else is_json
            place = f"{path}, line {number}"
            yield _object(line, place) if is_json else Record(place, {"prompt": line})


def _object(line: str, place: str) -> Record:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
        return Record(place, {}, f"is not JSON ({reason}). Write one whole object on each line.")
    return Record(place, _keyed(record) if isinstance(record, dict) else {})


def _keyed(record: dict[str, Any]) -> dict[str, Any]:
    return {key_of(name): value for name, value in record.items()}


def _parquet(path: Path, wanted: set[str]) -> Iterator[Record]:
    with needs_extra("parquet", "Reading Parquet"):
        import pyarrow.parquet
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if not wanted & set(map(key_of, names := file.schema_arrow.names)):
                raise no_such_column(path, wanted, names)
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if any(value not in (None, "") for value in row.values()):
                    yield Record(f"{path}, row {number}", _keyed(row))
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise OutriderError(f"Cannot read {path} as Parquet: {first_line(error)}.") from error


def _table(path: Path, wanted: set[str]) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_LINE)
    lines = read_lines(path)
    first = list(itertools.islice(lines, _MOST_TITLE_ROWS))
    header, delimiter, skipped = _header(first, path, wanted)
    rows = csv.reader(itertools.chain(first[skipped:], lines), delimiter=delimiter, strict=True)
    line = skipped + 1
    try:
        for row in rows:
            place, line = f"{path}, line {line}", skipped + rows.line_num + 1
            fields = dict(zip(header, (cell.strip() for cell in row), strict=False))
            if "".join(row[len(header) :]).strip():
                advice = f"Put quotes around text with {delimiter!r} in it."
                yield Record(place, fields, f"has more cells than the header. {advice}")
            elif any(fields.values()):
                yield Record(place, fields)
    except csv.Error as error:
        raise OutriderError(
            f"{path}, line {line}, is not CSV ({error}). Check its quotes."
        ) from error


def _header(lines: list[str], path: Path, wanted: set[str]) -> tuple[list[str], str, int]:
    """Return the names, the delimiter and the header's line. Titles may stand above it."""
    widest: list[str] = []
    for number, line in enumerate(lines, 1):
        splits = {
            d: [key_of(c) for c in next(csv.reader([line], delimiter=d), [])] for d in _DELIMITERS
        }
        for delimiter, names in sorted(splits.items(), key=lambda split: -len(split[1])):
            if twice := [name for name in wanted if names.count(name) > 1]:
                raise OutriderError(f"{path} has two columns named {twice[0]}. Rename one.")
            if wanted & set(names):
                return names, delimiter, number
        widest = widest if widest[1:] else max(widest, *splits.values(), key=len)
    raise no_such_column(path, wanted, widest)


def no_such_column(path: Path, wanted: set[str], names: Iterable[str]) -> OutriderError:
    columns = ", ".join(filter(None, names))[:300] or "none"
    return OutriderError(
        f"{path} has no column named {' or '.join(sorted(wanted))}. Its columns are: {columns}. "
        "Pick one with --column."
    )


def key_of(name: str) -> str:
    return name.strip().lower()

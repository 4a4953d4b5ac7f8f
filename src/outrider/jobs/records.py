"""Records from JSONL, CSV or plain text, saved in any ordinary way."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from outrider.errors import OutriderError, first_line
from outrider.files import LARGEST_TEXT, read_text

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20


class Record(NamedTuple):
    place: str  # the file and line, for messages
    fields: dict[str, Any]  # by name in lower case


def read_records(path: Path, wanted: set[str]) -> Iterator[Record]:
    """Read a file by its suffix. A table's header is the first row with a `wanted` name in it."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        yield from _table(text, path, wanted)
        return
    is_json = suffix in (".jsonl", ".ndjson", ".json") or (
        suffix != ".txt" and text.lstrip().startswith("{")
    )
    # Not splitlines, which would also split at separators that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().removeprefix("\ufeff"):
            place = f"{path}, line {number}"
            yield Record(place, _object(line, place) if is_json else {"prompt": line})


def _object(line: str, place: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
        raise OutriderError(
            f"{place} is not JSON ({reason}). Write one whole object on each line."
        ) from error
    return {key_of(k): v for k, v in record.items()} if isinstance(record, dict) else {}


def _table(text: str, path: Path, wanted: set[str]) -> Iterator[Record]:
    csv.field_size_limit(LARGEST_TEXT)
    header, delimiter, skipped = _header(text, path, wanted)
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    line = 1
    try:
        for row in rows:
            place, first, line = f"{path}, line {line}", line, rows.line_num + 1
            if first <= skipped or not "".join(row).strip():
                continue
            if "".join(row[len(header) :]).strip():
                raise OutriderError(
                    f"{place} has more cells than the header. Put quotes around text with "
                    f"{delimiter!r} in it."
                )
            yield Record(place, dict(zip(header, (cell.strip() for cell in row), strict=False)))
    except csv.Error as error:
        raise OutriderError(
            f"{path}, line {line}, is not CSV ({error}). Check its quotes."
        ) from error


def _header(text: str, path: Path, wanted: set[str]) -> tuple[list[str], str, int]:
    """Return the names, the delimiter and the header's line. Titles may stand above it."""
    lines = text.split("\n", _MOST_TITLE_ROWS)[:_MOST_TITLE_ROWS]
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
    columns = ", ".join(filter(None, widest))[:300] or "none"
    raise OutriderError(
        f"{path} has no column named {' or '.join(sorted(wanted))}. Its columns are: {columns}. "
        "Pick one with --column."
    )


def key_of(name: str) -> str:
    return name.strip().lower()

"""Writing a job's table as JSONL, CSV or Parquet."""

import codecs
import csv
import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path
from types import NoneType
from typing import Any, BinaryIO

from outrider.batch.table import Column, LongInt, Table
from outrider.errors import OutriderError, needs_extra
from outrider.files.cells import as_json, as_text

Writer = Callable[[BinaryIO, Table], None]

_SIGNED_NUMBER = re.compile(r"[+-][\d.,]*\d([eE][+-]?\d+)?%?")
# A spreadsheet may also split at semicolons and tabs, unless they are in quotes.
_FORMULA_INSIDE = re.compile(r'[;\t][\s"]{0,99}[=+@-]')


def writer_for(path: Path) -> Writer:
    writers = {".jsonl": _jsonl, ".ndjson": _jsonl, ".csv": _csv, ".parquet": _parquet}
    if path.suffix.lower() not in writers:
        raise OutriderError(
            f"The output must end in .jsonl, .csv or .parquet, and {path} does not."
        )
    if path.suffix.lower() == ".parquet":
        with needs_extra("parquet", "Writing Parquet"):
            import pyarrow  # noqa: F401  (if it is missing, say so before the work)
    return writers[path.suffix.lower()]


def _jsonl(file: BinaryIO, table: Table) -> None:
    for row in table.rows():  # escaped to ASCII, so that no reader finds a line's end inside one
        cells = zip(table.columns, row, strict=True)
        line = {c.name: value if c.origin == "own" else as_json(value) for c, value in cells}
        file.write(json.dumps(line).encode() + b"\n")


def _csv(file: BinaryIO, table: Table) -> None:
    text = codecs.getwriter("utf-8")(file)
    plain, quoted = csv.writer(text), csv.writer(text, quoting=csv.QUOTE_ALL)
    header = [_inert(column.name) for column in table.columns]
    rows = (list(map(_csv_cell, table.columns, row)) for row in table.rows())
    for row in itertools.chain([header], rows):
        (quoted if any(map(_FORMULA_INSIDE.search, row)) else plain).writerow(row)


def _csv_cell(column: Column, value: object) -> str:
    text = _text(column, value)
    is_number = isinstance(value, int) if column.origin == "own" else _SIGNED_NUMBER.fullmatch(text)
    return text if is_number else _inert(text)


def _inert(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. A leading quote keeps it text."""
    risky = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky else cell


def _parquet(file: BinaryIO, table: Table) -> None:
    import pyarrow
    import pyarrow.parquet

    types, converters = zip(*map(_parquet_type, table.columns), strict=True)
    schema = pyarrow.schema(zip([column.name for column in table.columns], types, strict=True))
    rows = table.rows()
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while group := list(itertools.islice(rows, 2048)):
            arrays = [
                [None if row[n] is None else convert(row[n]) for row in group]
                for n, convert in enumerate(converters)
            ]
            writer.write_table(pyarrow.table(arrays, schema=schema))


def _parquet_type(column: Column) -> tuple[Any, Callable[[Any], Any]]:
    """Return a type that holds all of a column's values, and what converts one to it."""
    types = column.types - {NoneType}
    if column.stored_type is not None:
        return column.stored_type, lambda value: value
    if types == {bool}:
        return "bool", bool
    if types and types <= {int, LongInt}:
        return "int64", int
    if types in ({float}, {int, float}):
        return "float64", float
    return "string", lambda value: _text(column, value)


def _text(column: Column, value: object) -> str:
    """Our own lists, such as `logprobs`, are the same JSON in every format."""
    is_own_list = column.origin == "own" and isinstance(value, list)
    return json.dumps(value) if is_own_list else as_text(value)

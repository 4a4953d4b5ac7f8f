"""Writing answers as JSONL, CSV or Parquet."""

import codecs
import csv
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from outrider.batch.answering import Answer
from outrider.errors import OutriderError, needs_extra

Writer = Callable[[BinaryIO, Iterator[Answer], Sequence[str]], None]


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


def _jsonl(file: BinaryIO, answers: Iterator[Answer], columns: Sequence[str]) -> None:
    for answer in answers:  # escaped to ASCII, so that no reader finds a line's end inside one
        file.write(json.dumps({name: answer.get(name) for name in columns}).encode() + b"\n")


def _csv(file: BinaryIO, answers: Iterator[Answer], columns: Sequence[str]) -> None:
    table = csv.writer(codecs.getwriter("utf-8")(file))
    table.writerow(columns)
    table.writerows([_inert(_flat(answer, name)) for name in columns] for answer in answers)


def _inert(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula. A leading quote keeps it text."""
    risky = isinstance(cell, str) and (
        cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    )
    return f"'{cell}" if risky else cell


def _parquet(file: BinaryIO, answers: Iterator[Answer], columns: Sequence[str]) -> None:
    import pyarrow
    import pyarrow.parquet

    fields = [(name, "int64" if name.endswith("_tokens") else "string") for name in columns]
    schema = pyarrow.schema(fields)
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while group := list(itertools.islice(answers, 2048)):
            rows = [{n: _flat(a, n) for n in columns} | {"id": str(a["id"])} for a in group]
            writer.write_table(pyarrow.Table.from_pylist(rows, schema))


def _flat(answer: Answer, name: str) -> object:
    return json.dumps(value) if isinstance(value := answer.get(name), list) else value

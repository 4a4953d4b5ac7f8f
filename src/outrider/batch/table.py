"""The output as a table: each row's id, kept cells, fields and answer."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from outrider.batch.answering import COLUMNS, OPTIONAL_COLUMNS, Answer
from outrider.batch.kept import KeptCells
from outrider.batch.schema_fields import fields_in
from outrider.files.cells import encodable
from outrider.files.wanted import key_of

log = logging.getLogger("outrider.progress")

Origin = Literal["own", "input", "answer"]  # the last two are also the prefixes for a taken name


class LongInt:
    """Stands for the type of whole numbers that fit in 64 bits, but that a float would round."""


@dataclass
class Column:
    name: str
    origin: Origin
    key: str  # its name in the input, in the answer or in the schema
    types: set[type] = field(default_factory=set)  # of its values
    stored_type: Any = None  # the Arrow type that it has in a Parquet input


class Table:
    """It reads the answers once to learn its columns and counts, and again for the rows."""

    def __init__(
        self,
        answers: Callable[[], Iterator[Answer]],
        kept: KeptCells,
        fields: Mapping[str, set[type]],
        with_logprobs: bool,
    ) -> None:
        self._answers, self._kept, self._fields = answers, kept, fields
        added = [
            Column(name, "input", key, stored_type=kept.stored_types.get(key))
            for key, name in kept.names.items()
        ]
        added += [Column(encodable(n), "answer", n, set(types)) for n, types in fields.items()]
        _rename_taken(added)

        self.counts = {"rows": 0, "failed": 0, "cut_off": 0, "without_fields": 0}
        found = {*COLUMNS, *(["logprobs"] if with_logprobs else [])}
        for cells in self._cells():
            found |= cells["own"].keys()
            self._count(cells["own"])
            for column in added:
                column.types.add(_type_of(cells[column.origin].get(column.key)))
        names = [name for name in (*COLUMNS, *OPTIONAL_COLUMNS) if name in found]
        id, *others = (Column(n, "own", n, {int if n.endswith("_tokens") else str}) for n in names)
        self.columns = [id, *added, *others]

    def rows(self) -> Iterator[list[Any]]:
        for cells in self._cells():
            yield [cells[column.origin].get(column.key) for column in self.columns]

    def _cells(self) -> Iterator[dict[Origin, Mapping[str, Any]]]:
        kept = self._kept.rows()  # none, without --keep
        for answer in self._answers():
            fields = fields_in(answer["text"]) if self._fields else None
            yield {"own": answer, "input": next(kept, {}), "answer": fields or {}}

    def _count(self, answer: Mapping[str, Any]) -> None:
        self.counts["rows"] += 1
        self.counts["failed"] += answer["error"] is not None
        self.counts["cut_off"] += answer["finish_reason"] == "length"
        self.counts["without_fields"] += bool(self._fields) and fields_in(answer["text"]) is None


def _rename_taken(columns: Collection[Column]) -> None:
    """Put a prefix before a name that one of ours or an earlier column has, in any case."""
    taken = {*COLUMNS, *OPTIONAL_COLUMNS}
    given = {key_of(column.name) for column in columns}
    for column in columns:
        if key_of(asked := column.name) in taken:
            while key_of(column.name) in taken | given:
                column.name = f"{column.origin}_{column.name}"
            log.info("The %s's %s is the column %s.", column.origin, asked, column.name)
        taken.add(key_of(column.name))


def _type_of(value: object) -> type:
    """A whole number that needs more than 64 bits is exact only as text."""
    if not isinstance(value, int) or abs(value) <= 2**53:
        return type(value)
    return LongInt if -(2**63) <= value < 2**63 else str

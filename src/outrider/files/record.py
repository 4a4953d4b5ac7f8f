"""One row of a file, whatever its format."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from outrider.files.wanted import key_of


class Record(NamedTuple):
    place: str  # the file and line, for messages
    fields: dict[str, Any]  # by `key_of` their names
    names: Sequence[str] = ()  # as the file spells them
    problem: str = ""  # if the record is malformed: a sentence that goes on from its place

    @classmethod
    def of_object(cls, place: str, row: object) -> Self:
        cells = row if isinstance(row, dict) else {}
        return cls(place, {key_of(name): value for name, value in cells.items()}, list(cells))

    @classmethod
    def of_cells(cls, place: str, header: Sequence[str], row: Sequence[str]) -> Self:
        """A column without a name is called by its number, and exists only in rows that fill it."""
        cells = [cell.strip() for cell in row] + [""] * (len(header) - len(row))
        present = [
            (name or f"column {number}", cell)
            for number, (name, cell) in enumerate(zip(header, cells, strict=False), 1)
            if name or cell
        ]
        fields = {key_of(name): cell for name, cell in present}
        return cls(place, fields, [name for name, _ in present])

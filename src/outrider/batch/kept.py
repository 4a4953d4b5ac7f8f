"""The input's cells that go to the output."""

import itertools
import pickle
from collections.abc import Iterator
from typing import IO, Any

from outrider.batch.rows import EVERY_COLUMN, Input
from outrider.errors import OutriderError
from outrider.files.cells import encodable
from outrider.files.record import Record
from outrider.files.records import stored_types
from outrider.files.wanted import check_distinct, key_of

MOST_COLUMNS = 2_000


class KeptCells:
    """A copy that each run makes as it starts, so that the input may be edited meanwhile.

    Pickle keeps Parquet's dates and decimals as they are. It is safe here, as the copy is a file
    without a name that lasts only as long as this process.
    """

    def __init__(self, input: Input, file: IO[bytes], limit: int | None) -> None:
        self._input, self._file, self._count = input, file, 0
        self._asked = [key_of(name) for name in input.keep]
        self.names: dict[str, str] = {}  # by key, as the input spells them
        self.stored_types = stored_types(input.path) if input.keep else {}
        for record in itertools.islice(input.records(), limit) if input.keep else ():
            self._add(record)
        if EVERY_COLUMN not in self._asked:
            self.names = {key: self.names[key] for key in self._asked if key in self.names}

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield each row's cells by key."""
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)

    def _add(self, record: Record) -> None:
        keys = set(record.fields if EVERY_COLUMN in self._asked else self._asked)
        if self._input.id_key(record) == "id":  # the output has that column already
            keys.discard("id")
        check_distinct(record.place, record.names, keys)
        for name in record.names:
            if (key := key_of(name)) in keys:
                self.names.setdefault(key, encodable(name))
        if len(self.names) > MOST_COLUMNS:
            raise OutriderError(f"--keep takes up to {MOST_COLUMNS:,} columns. Name fewer.")
        try:
            pickle.dump({key: record.fields.get(key) for key in keys}, self._file)
        except RecursionError as error:
            raise OutriderError(f"{record.place} is nested too deeply to be kept.") from error
        self._count += 1

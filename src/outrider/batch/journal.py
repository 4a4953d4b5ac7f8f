"""A job's rows and answers while it runs, in SQLite, which survives being killed at any moment."""

import contextlib
import itertools
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from outrider import stored
from outrider.batch.answering import Answer, Rows
from outrider.batch.rows import InputRow
from outrider.errors import OutriderError, first_line
from outrider.files.writing import make_private

# Earlier versions have the same tables. In version 1 every stored row has an id of its own, and
# before version 3 an output always has all rows.
_VERSION = stored.BATCH_JOURNAL.version
_ALL = 2**63 - 1  # SQLite's largest number
_TABLES = """
    CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE IF NOT EXISTS rows (
        number INTEGER PRIMARY KEY, id TEXT UNIQUE, place TEXT, row TEXT, answer TEXT
    );
"""


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator["Journal"]:
        """Lock other processes out of the file. If no row gets an answer, it is removed again."""
        begun = True
        with contextlib.suppress(OSError):  # SQLite will say what is wrong
            path.touch(0o600, exist_ok=False)
        try:
            with contextlib.closing(sqlite3.connect(path, timeout=0)) as database:
                database.execute("PRAGMA locking_mode = EXCLUSIVE")
                (version,) = database.execute("PRAGMA user_version").fetchone()
                stored.BATCH_JOURNAL.check_version(path, version or _VERSION)  # a new file has 0
                if not version and database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    raise OutriderError(f"{path} is not a job's journal. Choose another output.")
                for file in (path, Path(f"{path}-wal")):  # release 0.1 left them readable by all
                    make_private(file)
                database.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                    f"BEGIN; PRAGMA user_version = {version or _VERSION}; {_TABLES} COMMIT;"
                )
                journal = cls(database)
                try:
                    yield journal
                finally:
                    begun = "output" in journal.facts or journal.counts()[0] > 0
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise OutriderError(f"Another process is running the job in {path}.") from error
            raise OutriderError(
                f"Cannot keep the job's progress in {path}: {first_line(error)}. "
                "Finished rows are kept: put that right, and run the job again."
            ) from error
        finally:
            if not begun:
                path.unlink(missing_ok=True)

    @property
    def facts(self) -> dict[str, Any]:
        return {n: json.loads(value) for n, value in self._database.execute("SELECT * FROM facts")}

    def note(self, facts: dict[str, Any]) -> None:
        with self._database:
            values = [(name, json.dumps(value)) for name, value in facts.items()]
            self._database.executemany("REPLACE INTO facts VALUES (?, ?)", values)

    def begin(self, rows: Iterable[tuple[str, InputRow]], facts: dict[str, Any]) -> None:
        with self._database as database:
            for place, row in rows:
                id = None if row.id is None else str(row.id)
                values = (id, ascii(place)[1:-1], json.dumps(row, default=str))
                try:
                    database.execute("INSERT INTO rows (id, place, row) VALUES (?, ?, ?)", values)
                except sqlite3.IntegrityError as error:
                    found = database.execute("SELECT place FROM rows WHERE id = ?", (id,))
                    raise OutriderError(
                        f"The id {str(id)[:80]!r} stands twice: in {found.fetchone()[0]} and in "
                        f"{place}. Give each row its own."
                    ) from error
            self._choose_ids()
            database.execute(f"PRAGMA user_version = {_VERSION}")
            self.note(facts)

    def _choose_ids(self) -> None:
        """A row without an id gets its number: 3, or "row-3" if the input gives 3 to another."""
        prefix = ""
        while self._database.execute("SELECT 1 FROM rows WHERE id IS NULL").fetchone():
            update = "UPDATE OR IGNORE rows SET id = ? || number WHERE id IS NULL"
            self._database.execute(update, (prefix,))
            prefix += "row-"

    def first_difference(self, rows: Iterable[tuple[str, InputRow]]) -> str | None:
        """Return the place of the first of `rows` that is not the stored one."""
        query = "SELECT number, place, row FROM rows ORDER BY number"
        with contextlib.closing(self._database.execute(query)) as earlier:
            for then, now in itertools.zip_longest(earlier, rows):
                if not (then and now):
                    return str(then[1] if then else now[0])
                if _gist(then[0], InputRow(*json.loads(then[2]))) != _gist(then[0], now[1]):
                    return str(now[0])
        return None

    def counts(self, limit: int | None = None) -> tuple[int, int]:
        """Count the answered rows, and all rows. Here and below, only the first `limit` count."""
        query = "SELECT count(answer), count(*) FROM rows WHERE number <= ?"
        done, total = self._database.execute(query, (limit or _ALL,)).fetchone()
        return done, total

    def pending(self, limit: int | None = None) -> Rows:
        query = (
            "SELECT number, id, row FROM rows WHERE answer IS NULL AND number > ? AND number <= ? "
            "ORDER BY number LIMIT 64"
        )
        number = 0
        while found := self._database.execute(query, (number, limit or _ALL)).fetchall():
            for number, id, text in found:
                row = InputRow(*json.loads(text))
                chosen = number if id == str(number) else id
                yield number, row._replace(id=chosen) if row.id is None else row

    def record(self, number: int, answer: Answer) -> None:
        with self._database as database:
            database.execute(
                "UPDATE rows SET answer = ? WHERE number = ?", (json.dumps(answer), number)
            )

    def answers(self, limit: int | None = None) -> Iterator[Answer]:
        query = "SELECT answer FROM rows WHERE number <= ? ORDER BY number"
        for (answer,) in self._database.execute(query, (limit or _ALL,)):
            yield json.loads(answer)

    def drop_rows(self) -> None:
        self._database.executescript("DELETE FROM rows; VACUUM;")


def _gist(number: int, row: InputRow) -> str:
    """Return a text with all that decides a row's answer. The wording of its error is left out."""
    id = number if row.id is None else row.id
    asked = None if row.error else (row.prompt, row.raw, row.options or None)
    return json.dumps((id, asked), default=str, sort_keys=True)

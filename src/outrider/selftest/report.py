"""The report. It is Markdown that reads well as it is, and holds no path and no user's name."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from outrider.errors import first_line
from outrider.tables import markdown


class Report:
    def __init__(self, show: Callable[[str], None]) -> None:
        """Each line is shown at once, so that a crash leaves those before it."""
        self.show, self.failures = show, 0
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @contextlib.contextmanager
    def section(self, title: str) -> Iterator[None]:
        """Whatever goes wrong in one is reported, and the others still run."""
        self.show(f"\n## {title}\n")
        try:
            yield
        except Exception as error:
            self.check(False, f"{type(error).__name__}: {first_line(error)}")

    def check(self, passed: bool, what: str) -> None:
        self.failures += not passed
        self.show(f"- {'ok' if passed else 'FAILED'}: {what}")

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        self.show(markdown(rows))

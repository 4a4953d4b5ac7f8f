"""Matching patterns in a text that arrives in pieces, with the same result however it is cut.

A reader is a generator. It pauses wherever the text so far cannot tell what comes next.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Found = regex.Match[str] | None
Write = Callable[[str], None]

BLANKS = r"\s{0,8}"  # bounded, so that little is ever held back


def loosely(text: str) -> str:
    """Return a pattern for this text that allows more or fewer blanks wherever it has some."""
    return BLANKS.join(map(regex.escape, regex.split(r"\s+", text)))


def with_gaps(text: str) -> str:
    """Put a blank wherever else a model may: before the text, and around its brackets."""
    return " " + regex.sub(r"(?<=[>{])(?=[<{\"\[])|(?<=[}\]])(?=<)", " ", text)


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # what has not been read yet
        self.ended = False
        self._length = 0  # of all text so far

    def add(self, text: str) -> None:
        self.text += text
        self._length += len(text)

    @property
    def position(self) -> int:
        """Count the characters that have been read."""
        return self._length - len(self.text)

    def take(self, pattern: str) -> Reading[Found]:
        """Read past the pattern, if the text begins with it."""
        while found := regex.match(pattern, self.text, partial=not self.ended):
            if self._is_final(found):
                self.text = self.text[found.end() :]
                break
            yield
        return found

    def until(self, pattern: str, write: Write) -> Reading[Found]:
        """Write the text before the pattern as it comes, and read past the pattern."""
        compiled = regex.compile(pattern)
        while True:
            found = compiled.search(self.text, partial=not self.ended)
            before = found.start() if found else len(self.text)
            write(self.text[:before])
            if found and self._is_final(found):
                self.text = self.text[found.end() :]
                return found
            self.text = self.text[before:]
            if self.ended:
                return None
            yield

    def _is_final(self, found: regex.Match[str]) -> bool:
        """A match that reaches the end of the text so far may yet grow."""
        return not found.partial and (self.ended or found.end() < len(self.text))

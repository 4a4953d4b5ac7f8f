"""What a drafter remembers, kept apart for each cache salt."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

MOST_SALTS = 16  # of each type; the least recently used is forgotten


class PromptSalt(str):
    """The salt of one prompt. These come and go quickly, and must not push out a person's."""


class Salted(Generic[T]):
    def __init__(self, make: Callable[[str | None], T]) -> None:
        self._make = make
        self._held: OrderedDict[str | None, T] = OrderedDict()

    def __getitem__(self, salt: str | None) -> T:
        if salt not in self._held:
            self._held[salt] = self._make(salt)
            if len(salts := [each for each in self._held if type(each) is type(salt)]) > MOST_SALTS:
                del self._held[salts[0]]
        self._held.move_to_end(salt)
        return self._held[salt]

    def get(self, salt: str | None) -> T | None:
        return self[salt] if salt in self._held else None

    def clear(self) -> None:
        self._held.clear()

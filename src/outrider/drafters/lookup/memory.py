"""Lookup's memory of earlier texts. Each has an owner, and no other owner's guesses draw on it."""

import functools
import hashlib
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from outrider.drafters.lookup.ngrams import BOUNDARY, Match, NgramIndex

UNSALTED = 0  # the owner of answers to requests without a salt
EVERYONE = 1  # the owner of observed text, which serves all requests
# Tokens. Writing to a large new hash table makes the system clear all its pages. That takes as
# long as several steps of a small model, which a first answer should not wait for.
_FIRST_CAPACITY = 8192


@functools.lru_cache(1024)
def owner_of(salt: str | None) -> int:
    if salt is None:
        return UNSALTED
    digest = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


class Remembered(NamedTuple):
    owner: int
    data: bytes  # its tokens, as little-endian int32

    @classmethod
    def of(cls, owner: int, tokens: Sequence[int]) -> "Remembered":
        return cls(owner, np.array(tokens, "<i4").tobytes())

    @property
    def tokens(self) -> list[int]:
        tokens: list[int] = np.frombuffer(self.data, "<i4").tolist()
        return tokens

    @property
    def size(self) -> int:
        """Count its tokens, and the boundary after them."""
        return len(self.data) // 4 + 1


class Memory:
    """Holds the last `capacity` tokens of all owners together."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.texts: deque[Remembered] = deque()  # oldest first; the index may lack that one's start
        self._size = 0  # of those texts
        self._index: NgramIndex | None = None  # made when it is first needed
        self._has_observed = False

    def add(self, texts: Iterable[Remembered], vocab_size: int | None = None) -> None:
        """Tokens beyond `vocab_size` are never guessed. Models pad one vocabulary differently."""
        for text in newest(texts, self.capacity):
            tokens = text.tokens[-self.capacity :]
            if vocab_size is not None:
                tokens = [token if 0 <= token < vocab_size else BOUNDARY for token in tokens]
            self._index_with_room(len(tokens) + 1).extend([*tokens, BOUNDARY], text.owner)
            self._has_observed |= text.owner == EVERYONE
            self.texts.append(text)
            self._size += text.size
            while self._size - self.texts[0].size >= self.capacity:
                self._size -= self.texts.popleft().size

    def matches(self, tail: tuple[int, ...], salt: str | None) -> list[Match]:
        if self._index is None:
            return []
        observed = self._index.matches(tail, EVERYONE) if self._has_observed else []
        return self._index.matches(tail, owner_of(salt)) + observed

    def clear(self) -> None:
        self.texts.clear()
        self._size, self._index, self._has_observed = 0, None, False

    def _index_with_room(self, tokens: int) -> NgramIndex:
        index = self._index or NgramIndex(min(self.capacity, _FIRST_CAPACITY), orders=(8, 4, 2))
        is_outgrown = index.capacity < min(self.capacity, index.total + tokens)
        self._index = index.enlarged(self.capacity) if is_outgrown else index
        return self._index


def newest(texts: Iterable[Remembered], capacity: int) -> list[Remembered]:
    """Return as many of the last texts as it takes to fill so many tokens."""
    kept = []
    for text in reversed(list(texts)):
        if capacity <= 0:
            break
        kept.append(text)
        capacity -= text.size
    return kept[::-1]

"""Where has the end of a text occurred before? Hash chains over a ring of tokens, as in LZ77."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

LONGEST_MATCH = 24
BOUNDARY = -1  # stands between two texts, and matches nothing
_CANDIDATES = 8  # the occurrences examined, newest first; this bounds the time of a search


class Match(NamedTuple):
    token: int  # what came next
    length: int


class NgramIndex:
    """Holds the last `capacity` tokens. Older ones are overwritten, and so evicted.

    Tokens may have different owners, and a search finds only one owner's.
    """

    def __init__(self, capacity: int, orders: Sequence[int]) -> None:
        self.total = 0  # tokens ever added; a token's place is the total before it
        self.capacity = capacity
        self._orders = sorted(orders, reverse=True)
        self._tokens = _zeros(capacity, np.int32)
        self._owners = _zeros(capacity, np.int64)
        self._recent: tuple[int, ...] = ()
        # For each order: the latest place after an n-gram with some hash, and from each place the
        # one before it. Place 0 follows no n-gram, so it ends a chain.
        self._latest = [_zeros(capacity, np.int64) for _ in orders]
        self._earlier = [_zeros(capacity, np.int64) for _ in orders]

    def extend(self, tokens: Iterable[int], owner: int = 0) -> None:
        capacity, recent, longest = self.capacity, self._recent, self._orders[0]
        chains = list(zip(self._orders, self._latest, self._earlier, strict=True))
        for token in tokens:
            slot = self.total % capacity
            self._tokens[slot], self._owners[slot] = token, owner
            for order, latest, earlier in chains:
                bucket = (hash(recent[-order:]) ^ owner) % capacity
                earlier[slot], latest[bucket] = latest[bucket], self.total
            recent = (*recent[1 - longest :], token)
            self.total += 1
        self._recent = recent

    def enlarged(self, capacity: int) -> "NgramIndex":
        """Return a copy with more room. No token may have been overwritten yet."""
        assert self.total <= self.capacity <= capacity
        larger = NgramIndex(capacity, self._orders)
        held = zip(self._owners[: self.total], self._tokens[: self.total], strict=True)
        for owner, run in itertools.groupby(held, key=operator.itemgetter(0)):
            larger.extend((token for _, token in run), owner)
        return larger

    def matches(self, tail: tuple[int, ...], owner: int = 0) -> list[Match]:
        """Find the latest occurrences of the longest indexed n-gram that ends `tail`."""
        capacity, tokens = self.capacity, self._tokens
        oldest = max(0, self.total - capacity)
        for order, latest, earlier in zip(self._orders, self._latest, self._earlier, strict=True):
            found, place = [], latest[(hash(tail[-order:]) ^ owner) % capacity]
            for _ in range(_CANDIDATES):
                if place <= oldest:
                    break
                length, most = 0, min(len(tail), place - oldest)
                while length < most and tokens[(place - 1 - length) % capacity] == tail[~length]:
                    length += 1
                slot = place % capacity
                if length >= order and tokens[slot] != BOUNDARY and self._owners[slot] == owner:
                    found.append(Match(tokens[slot], length))
                place = earlier[slot]
            if found:
                return found
        return []


def _zeros(size: int, kind: type[np.integer]) -> memoryview:
    """Untouched zeros take no memory, and a view indexes faster than an array does."""
    return np.zeros(size, kind).data

"""Pages of keys and values, under one memory budget for all of an engine's models."""

from collections import Counter, OrderedDict
from typing import NamedTuple, Protocol

import numpy as np

from outrider import _core

PAGE_SLOTS = _core.PAGE_SLOTS


class PageFormat(NamedTuple):
    shape: _core.PageShape
    kept: tuple[int, ...] = ()  # the layers whose inputs are kept beside the keys, for heads
    hidden_size: int = 0

    @property
    def bytes(self) -> int:
        return self.shape.bytes + 4 * PAGE_SLOTS * len(self.kept) * self.hidden_size


class Evictable(Protocol):
    page: "Page"

    def evict(self) -> None:
        """Let go of a cached page, and leave `Budget.cached`."""


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit  # bytes
        self.used = 0
        self.cached: OrderedDict[Evictable, None] = OrderedDict()  # least recently used first

    @property
    def idle(self) -> int:
        """The bytes that only the prefix cache holds."""
        entries = Counter(entry.page for entry in self.cached)
        return sum(page.size for page, count in entries.items() if page.holders == count)

    def make_room(self, size: int) -> bool:
        while self.used + size > self.limit and self.cached:
            next(iter(self.cached)).evict()
        return self.used + size <= self.limit


class Page:
    """Memory for PAGE_SLOTS tokens, counted by its holders: sequences and the prefix cache."""

    __slots__ = ("_budget", "holders", "memory", "size", "states")

    def __init__(self, format: PageFormat, budget: Budget) -> None:
        self.memory = _core.Page(format.shape)
        self.states = np.empty((PAGE_SLOTS, len(format.kept), format.hidden_size), np.float32)
        self.holders = 1
        self.size = format.bytes
        self._budget = budget
        budget.used += self.size

    def copy_from(self, other: "Page") -> None:
        self.memory.copy_from(other.memory)
        self.states[:] = other.states

    def hold(self) -> "Page":
        self.holders += 1
        return self

    def release(self) -> None:
        self.holders -= 1
        if self.holders == 0:
            self._budget.used -= self.size
            del self.memory, self.states

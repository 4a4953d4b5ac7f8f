"""Pages of keys and values, under one memory budget for all of an engine's models."""

from collections import OrderedDict
from typing import Protocol

from outrider import _core

PAGE_SLOTS = _core.PAGE_SLOTS


class Evictable(Protocol):
    def evict(self) -> None:
        """Let go of a cached page, and leave `Budget.cached`."""


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit  # bytes
        self.used = 0
        self.cached: OrderedDict[Evictable, None] = OrderedDict()  # least recently used first

    def make_room(self, size: int) -> bool:
        while self.used + size > self.limit and self.cached:
            next(iter(self.cached)).evict()
        return self.used + size <= self.limit

    def evict_all(self) -> None:
        self.make_room(self.limit + 1)


class Page:
    """Memory for PAGE_SLOTS tokens, counted by its holders: sequences and the prefix cache."""

    __slots__ = ("_budget", "_size", "holders", "memory")

    def __init__(self, shape: _core.PageShape, budget: Budget) -> None:
        self.memory = _core.Page(shape)
        self.holders = 1
        self._size = shape.bytes
        self._budget = budget
        budget.used += self._size

    def hold(self) -> "Page":
        self.holders += 1
        return self

    def release(self) -> None:
        self.holders -= 1
        if self.holders == 0:
            self._budget.used -= self._size
            del self.memory

"""One memory budget for the caches of all of an engine's models."""

import contextlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

_LEAST_KEPT = 16  # blocks that a bounded cache may keep; on torch, running sequences hold none


class Budget:
    """Counts blocks, and evicts the least recently used of those that no sequence holds."""

    def __init__(self, limit: int) -> None:
        self.limit = limit  # bytes
        self.used = 0
        self.idle = 0  # of those, held by a prefix tree alone
        self.bound_idle = False  # if set, `idle` stays within the most that sequences have held
        self._most_held = 0
        self.clock = 0  # counts the times that a block has become idle
        self._idle_blocks: OrderedDict[Block, int] = OrderedDict()  # with that time, oldest first
        self._spared_from: int | None = None
        self._newly_cached: list[Block] | None = None
        self._deferred: deque[Callable[[], None]] = deque()

    def make_room(self, size: int) -> bool:
        """Evict just enough for `size` more bytes. If that cannot be done, evict nothing."""
        self.collect()
        if size and self.used - self.idle + size > self.limit:
            return False
        if self._spared_from is not None and not self._has_older(self.used + size - self.limit):
            return False
        while self.used + size > self.limit and self._idle_blocks:
            self._evict_oldest()
        return True

    @contextlib.contextmanager
    def sparing(self, since: int) -> Iterator[None]:
        """In here, evict no block that has been used since this time of the `clock`."""
        before, self._spared_from = self._spared_from, since
        try:
            yield
        finally:
            self._spared_from = before

    def spares(self, used_at: int) -> bool:
        """Tell whether `sparing` now protects what became idle at this time."""
        return self._spared_from is not None and used_at >= self._spared_from

    def tick(self) -> int:
        """Return the time for something that has just become idle."""
        self.clock += 1
        return self.clock - 1

    @contextlib.contextmanager
    def noting_cached(self, blocks: "list[Block]") -> Iterator[None]:
        """Add to this list each block that a prefix tree takes in here."""
        before, self._newly_cached = self._newly_cached, blocks
        try:
            yield
        finally:
            self._newly_cached = before

    def defer(self, cleanup: Callable[[], None]) -> None:
        """Leave work for the engine's thread. Any thread may call this, even in a finalizer."""
        self._deferred.append(cleanup)

    def collect(self) -> None:
        while self._deferred:
            self._deferred.popleft()()

    def evict_all(self) -> None:
        self.collect()
        while self._idle_blocks:
            self._evict_oldest()

    def _has_older(self, size: int) -> bool:
        """Tell whether the blocks that need not be spared add up to this size."""
        for block, used_at in self._idle_blocks.items():
            if size <= 0 or used_at >= (self._spared_from or 0):
                break
            size -= block.size
        return size <= 0

    def _evict_oldest(self) -> None:
        next(iter(self._idle_blocks)).uncache()

    def _add_idle(self, block: "Block") -> None:
        self._most_held = max(self._most_held, self.used - self.idle, _LEAST_KEPT * block.size)
        self._idle_blocks[block] = self.tick()
        self.idle += block.size
        while self.bound_idle and self.idle > self._most_held:
            self._evict_oldest()

    def _remove_idle(self, block: "Block") -> None:
        del self._idle_blocks[block]
        self.idle -= block.size


class Block:
    """A page or a snapshot. It lasts while a sequence holds it or a prefix tree has it cached."""

    __slots__ = ("_budget", "_on_uncache", "cached_tokens", "holders", "size", "value")

    def __init__(self, value: Any, size: int, budget: Budget) -> None:
        """The count of holders starts at 1, so its maker must release it."""
        self.value, self.size, self.holders = value, size, 1
        self.cached_tokens = 0  # how many of its first tokens the prefix tree offers to others
        self._budget = budget
        self._on_uncache: Callable[[], None] | None = None
        budget.used += size

    def hold(self) -> "Block":
        if not self.holders:
            self._budget._remove_idle(self)
        self.holders += 1
        return self

    def release(self) -> None:
        self.holders -= 1
        if self.holders:
            return
        if self.cached_tokens:
            self._budget._add_idle(self)
        else:
            self._free()

    def cache(self, tokens: int, on_uncache: Callable[[], None]) -> None:
        """Note that a prefix tree has taken this block, which must be held."""
        self.uncache()  # the tree may have had it when fewer of its tokens were written
        self.cached_tokens, self._on_uncache = tokens, on_uncache
        if self._budget._newly_cached is not None:
            self._budget._newly_cached.append(self)

    def uncache(self) -> None:
        if self._on_uncache is None:
            return
        self._on_uncache()
        self.cached_tokens, self._on_uncache = 0, None
        if not self.holders:
            self._budget._remove_idle(self)
            self._free()

    def _free(self) -> None:
        self._budget.used -= self.size
        self.value = None

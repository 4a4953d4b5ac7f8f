"""The size of a context's cache.

llama.cpp allocates all cells when a context is made, and a model's whole context would often take
more memory than its weights. So the cache starts small and doubles. The budget counts it as one
block, which is idle, and so can be evicted, while no sequence runs.
"""

import bisect
import sys
from collections.abc import Callable

from outrider.cache.budget import Block, Budget
from outrider.runners.llama_cpp.memory import CELL_STEP, Layout, Memory, Size, whole_cells

# Ids cost nothing in plain attention. In other models each takes a window's cells, or a state.
_USUAL_IDS, _SLIDING_IDS, _RECURRENT_IDS = 64, 16, 4


class Allocation:
    def __init__(
        self,
        memory: Memory,
        layout: Layout,
        budget: Budget,
        share: float = 1.0,
        cells: range = range(1, sys.maxsize),
    ) -> None:
        """The budget pays for this `share` of the bytes. The number of cells stays in `cells`."""
        self.memory, self.layout, self.budget = memory, layout, budget
        self.on_eviction: Callable[[], None] = lambda: None
        self.usual_ids = _SLIDING_IDS if layout.window.tokens else _USUAL_IDS
        self.usual_ids = _RECURRENT_IDS if layout.recurrent_state else self.usual_ids
        self._share, self._cells = share, cells
        self._block: Block | None = None
        memory.free()

    def capacity(self, most: int) -> int:
        """Return the most tokens that one sequence could have, up to `most`."""
        steps = range(CELL_STEP, whole_cells(most) + 1, CELL_STEP)
        fitting = bisect.bisect_left(steps, True, key=lambda n: not self._may_fit(n, 1, 0))
        return min(most, fitting * CELL_STEP)

    def could_hold(self, cells: int, ids: int) -> bool:
        """Tell whether this would fit once all that is idle has been evicted."""
        held = self.budget.used - self.budget.idle - (self._block.size if self._block else 0)
        return self._may_fit(cells, ids, held)

    def resize(self, cells: int, ids: int) -> bool:
        """Make room for at least so many cells, and as far as memory allows for a power of two."""
        cells = max(cells, self._cells.start)
        roomy = whole_cells(1 << (cells - 1).bit_length())
        while not self.could_hold(roomy, ids) and roomy > whole_cells(cells):
            roomy = max(whole_cells(cells), (roomy + cells) // 2 // CELL_STEP * CELL_STEP)
        sizes = dict.fromkeys([Size(roomy, ids), Size(whole_cells(cells), ids)])
        return self.could_hold(cells, ids) and any(map(self._resize, sizes))

    def hold(self) -> None:
        if self._block and not self._block.holders:
            self._block.hold().uncache()

    def release(self) -> None:
        if self._block and self._block.holders:
            with self.budget.noting_cached([]):  # or reading ahead would take it for its own
                self._block.cache(1, self._evict)
            self._block.release()

    def free(self) -> None:
        self.release()
        if self._block:
            self._block.uncache()

    def _resize(self, size: Size) -> bool:
        before, wanted = self._block, self._bytes(size)
        if not self.budget.make_room(max(0, wanted - (before.size if before else 0))):
            return False
        if not self.memory.resize(size):
            return False
        self._block = Block(None, wanted, self.budget)
        if before:
            before.release()
        return True

    def _evict(self) -> None:
        if self._block and not self._block.holders:  # otherwise a sequence has just begun
            self._block = None
            self.on_eviction()
            self.memory.free()

    def _may_fit(self, cells: int, ids: int, beside: int) -> bool:
        size = Size(whole_cells(max(cells, self._cells.start)), ids)
        return size.cells in self._cells and beside + self._bytes(size) <= self.budget.limit

    def _bytes(self, size: Size) -> int:
        return int(self._share * self.layout.bytes_for(size))

"""A llama.cpp context, as far as the runner uses it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from outrider.sampling.logits import FloatArray, Row

MOST_ROWS, MOST_OUTPUTS = 512, 128  # of one call; the buffers for a pass grow with these
MOST_IDS = MOST_OUTPUTS - 1  # llama.cpp keeps a row of logits for each, and one more id pins cells
CELL_STEP = 256  # llama.cpp rounds the number of cells up to this

Snapshot = NDArray[np.uint8]
HiddenState = NDArray[np.float32]


class Size(NamedTuple):
    cells: int
    ids: int


class BatchRow(NamedTuple):
    token: int
    position: int
    ids: list[int]  # its cell carries all of these, and it attends to the cells of the first
    has_output: bool
    hidden_state: FloatArray | None = None  # which an MTP layer reads beside the token


class Decoded(NamedTuple):
    logits: list[Row]  # of the rows that have an output
    final_states: FloatArray | None  # (rows, hidden), if they are kept


class Memory(Protocol):
    size: Size  # (0, 0) while nothing is allocated
    keeps_states: bool

    @property
    def rollback(self) -> int:
        """The most tokens of the last pass that recurrent layers can take back."""

    def resize(self, size: Size) -> bool:
        """Move all content into a cache of this size. If memory is short, change nothing."""

    def free(self) -> None: ...

    def decode(self, rows: Sequence[BatchRow]) -> Decoded | None:
        """Run a pass, or return None if there are no cells for it."""

    def remove(self, id: int, start: int = 0) -> bool:
        """Take an id off its cells from this position on. Recurrent layers may refuse."""

    def copy(self, source: int, target: int, start: int, stop: int) -> None:
        """Give the cells of `source` at these positions the id `target` too. No data moves."""

    def pin(self, id: int, start: int, stop: int) -> None:
        """Keep a sliding window from reusing these cells until `unpin`, by a second id."""

    def unpin(self) -> None: ...

    def first_position(self, id: int) -> int:
        """Return the oldest position that a sliding window's cache still has."""

    def snapshot(self, id: int) -> Snapshot:
        """Copy what later tokens overwrite: the sliding windows and the recurrent state."""

    def restore(self, id: int, snapshot: Snapshot) -> bool: ...

    def stored_bytes(self, id: int) -> int:
        """Return the size of all that it holds for an id."""


@dataclass(frozen=True)
class Window:
    tokens: int = 0  # that a sliding layer sees; 0 if the model has none
    is_chunked: bool = False  # it starts afresh every so many tokens, as in Llama 4

    def first_visible(self, position: int) -> int:
        if self.is_chunked:
            return position - position % self.tokens
        return max(0, position - self.tokens + 1)


@dataclass(frozen=True)
class Layout:
    """What a model's cache is made of, in bytes."""

    cell: int  # in the layers that see all tokens
    window_cell: int  # in the sliding layers
    window: Window
    recurrent_state: int  # of one id, with the copies that a rollback needs; 0 if there is none

    @property
    def needs_snapshots(self) -> bool:
        return bool(self.recurrent_state or self.window.tokens)

    def bytes_for(self, size: Size) -> int:
        ids = size.ids + bool(self.window.tokens)  # with the one that pins
        window_cells = min(size.cells, whole_cells(self.window.tokens * ids + MOST_ROWS))
        attention = self.cell * size.cells + self.window_cell * window_cells
        return attention + self.recurrent_state * ids


def whole_cells(cells: int) -> int:
    return -(-cells // CELL_STEP) * CELL_STEP

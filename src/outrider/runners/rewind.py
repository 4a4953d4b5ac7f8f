"""Taking back wrong guesses from a model's memory, whether it can be cut or only restored."""

from collections.abc import Sequence
from typing import Any, Protocol

from outrider.errors import OutriderError
from outrider.speculation.planner.costs import Clock
from outrider.speculation.undo import Undo, UndoCost


class Memory(Protocol):
    """A model's state for one sequence. Only the methods that its kind of undo needs are called."""

    def remove(self, start: int, stop: int) -> None:
        """Drop these positions, which are the last ones."""

    def create_checkpoint(self) -> tuple[Any, int]:
        """Return a handle to a copy of the state, and its size in bytes."""

    def restore_checkpoint(self, handle: Any) -> int:
        """Go back to a copy, and return the bytes that were read."""

    def delete_checkpoint(self, handle: Any) -> None: ...


class Rewinder:
    """Knows which tokens a memory holds.

    A restored snapshot loses the right guesses along with the wrong ones. They are not replayed
    in a pass of their own: the next pass simply starts further back.
    """

    def __init__(self, memory: Memory, undo: Undo, clock: Clock) -> None:
        self.held: list[int] = []
        self._memory, self._undo, self._clock = memory, undo, clock
        self._snapshot: tuple[Any, int, int] | None = None  # handle, bytes and tokens
        self._furthest = 0  # right tokens that have been read once
        self._cost = UndoCost()

    def read(self, tokens: Sequence[int], guessing: bool) -> None:
        """Prepare for a pass over these tokens, some of which may have to be taken back."""
        if guessing and self._undo is Undo.CHECKPOINT and self._snapshot is None:
            start = self._clock()
            handle, size = self._memory.create_checkpoint()
            self._snapshot = (handle, size, len(self.held))
            self._cost += UndoCost(1, size, self._clock() - start)
        self._cost.replayed += min(len(tokens), max(0, self._furthest - len(self.held)))
        self.held += tokens

    def can_keep(self, length: int) -> bool:
        restorable = self._snapshot is not None and self._snapshot[2] <= length
        return length >= len(self.held) or self._undo is Undo.FULL or restorable

    def keep(self, length: int) -> None:
        """Make the memory hold at most its first `length` tokens."""
        if length >= len(self.held):
            return
        self._furthest = length
        if self._undo is Undo.FULL:
            self._memory.remove(length, len(self.held))
        else:
            assert self._snapshot is not None
            start, (handle, saved, length) = self._clock(), self._snapshot
            if (restored := self._memory.restore_checkpoint(handle)) != saved:
                raise OutriderError(
                    f"A checkpoint was saved with {saved} bytes but restored with {restored}, "
                    "so the model's state cannot be trusted. Start the sequence again."
                )
            self._cost.seconds += self._clock() - start
        del self.held[length:]

    def settle(self) -> UndoCost:
        """End a step: let go of its snapshot, and return what undoing has cost in it."""
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            self._memory.delete_checkpoint(snapshot[0])
        cost, self._cost = self._cost, UndoCost()
        return cost

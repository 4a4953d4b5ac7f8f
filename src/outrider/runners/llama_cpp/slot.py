"""One text in llama.cpp's cache, and going back in it."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from outrider.cache.budget import Block
from outrider.cache.kinds import PAGE_SLOTS
from outrider.runners.llama_cpp.memory import HiddenState, Layout, Memory, Snapshot
from outrider.speculation.undo import UndoCost


@dataclass(eq=False)
class Branch:
    """A sequence id, and what carries it: some of the committed tokens, and a line of nodes."""

    id: int
    held: int = 0  # committed tokens
    nodes: list[int] = field(default_factory=list)  # empty unless it holds all committed tokens

    @property
    def length(self) -> int:
        return self.held + len(self.nodes)


class Slot:
    """It belongs to a running sequence or, once that has ended, to the prefix cache."""

    def __init__(self, id: int, salt: Hashable, memory: Memory, layout: Layout) -> None:
        self.main = Branch(id)
        # Further ids for a tree. They keep the text between steps, as copying it takes long.
        self.spares: list[Branch] = []
        self.salt = salt
        self.tokens: list[int] = []  # committed
        self.offered = 0  # the first tokens, which later sequences may reuse
        self.answer_ends: set[int] = set()  # lengths at which a sequence has ended
        self.pages: list[object] = []  # one for each page of cells; slots share those of a prefix
        self.reserved = 0  # tokens for which there is known to be room
        self.snapshots: dict[int, Block] = {}  # by length; they are idle in the budget
        self.final_states: dict[int, HiddenState] = {}  # by position, for an MTP layer
        self.idle_since: int | None = None  # on the budget's clock
        # False after a pass of several other sequences, for which llama.cpp may move its state.
        self.may_roll_back = True
        self.undo_cost = UndoCost()
        self._before_guesses: tuple[int, Snapshot] | None = None  # with its length
        self._memory, self._layout = memory, layout

    def can_resume(self, length: int) -> bool:
        """Tell whether the cells alone are enough to go on after so many tokens."""
        if self._layout.recurrent_state:
            return self.idle_since is not None and length == self.main.held
        return self._has_window(self.main, length)

    def last_snapshot(self, length: int) -> int:
        """Return the length of the last snapshot up to this length, or 0."""
        kept = (n for n, block in self.snapshots.items() if block.value is not None)
        return max((n for n in kept if n <= length), default=0)

    def save_before_guesses(self) -> None:
        if self._before_guesses is None and self.main.length:
            start = time.perf_counter()
            self._before_guesses = self.main.length, (data := self._memory.snapshot(self.main.id))
            self.undo_cost += UndoCost(1, len(data), time.perf_counter() - start)

    def end_step(self) -> UndoCost:
        cost, self.undo_cost, self._before_guesses = self.undo_cost, UndoCost(), None
        return cost

    def cut(self, branch: Branch, length: int) -> None:
        """Make a branch hold at most this length. If it holds less then, a pass reads on."""
        if length >= branch.length:
            return
        is_cut = self.may_roll_back and self._memory.remove(branch.id, length)
        if not (is_cut and self._has_window(branch, length)):
            length = self.restore(branch, length if branch is self.main else 0)
        self._shorten(branch, length)

    def restore(self, branch: Branch, most: int) -> int:
        """Go back to the last snapshot up to this length, or else to no tokens. Return where."""
        start, length = time.perf_counter(), self.last_snapshot(most)
        data = self.snapshots[length].value if length else None
        if self._before_guesses and length <= self._before_guesses[0] <= most:
            length, data = self._before_guesses
        if data is None or not self._memory.restore(branch.id, data):
            length = 0
        self._memory.remove(branch.id, length)
        self.undo_cost.seconds += time.perf_counter() - start
        return length

    def copy(self, source: Branch, target: Branch, nodes: int) -> None:
        """Make one branch hold the same as another, up to so many of its nodes."""
        memory, stop = self._memory, source.held + nodes
        start = min(target.held, source.held)
        if self._layout.window.tokens and (
            memory.first_position(target.id) != memory.first_position(source.id)
        ):
            start = 0  # llama.cpp lets two ids share a row only if their windows are alike
        if start < target.length:
            memory.remove(target.id, start)
        memory.copy(source.id, target.id, start, stop)
        target.held, target.nodes = source.held, source.nodes[:nodes]
        if not self._has_window(target, stop):
            self.empty(target)

    def empty(self, branch: Branch) -> None:
        self._memory.remove(branch.id)
        self._shorten(branch, 0)

    def drop_spares(self) -> None:
        while self.spares:
            self._memory.remove(self.spares.pop().id)

    def trim_window(self) -> None:
        """Free the cells that the window has left. llama.cpp reuses none that has two ids."""
        self.drop_spares()
        main, memory = self.main, self._memory
        if main.length and not memory.restore(main.id, memory.snapshot(main.id)):
            self.empty(main)
            self.offered = 0

    def _shorten(self, branch: Branch, length: int) -> None:
        if branch is self.main and self._before_guesses and self._before_guesses[0] > length:
            self._before_guesses = None
        if branch is self.main and length < branch.held:
            # What is read from here on takes new cells, which no other slot shares.
            first, self.reserved = length // PAGE_SLOTS, length
            self.pages[first:] = [object() for _ in self.pages[first:]]
        branch.held = min(branch.held, length)
        del branch.nodes[length - branch.held :]

    def _has_window(self, branch: Branch, length: int) -> bool:
        window = self._layout.window
        if not window.tokens or not length or self._layout.recurrent_state:
            return True
        return 0 <= self._memory.first_position(branch.id) <= window.first_visible(length)

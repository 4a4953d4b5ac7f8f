"""One sequence's pages. Committed tokens fill the first slots, and nodes take the slots after."""

import sys
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from outrider import _core
from outrider.cache.budget import PAGE_SLOTS, Page
from outrider.cache.prefix_tree import PrefixCache
from outrider.runners.protocol import Feed
from outrider.sampling.logits import FloatArray


@dataclass(eq=False, slots=True)
class Slot:
    """Where a node is stored, and how far through the model it has come."""

    index: int  # after the committed tokens
    token: int
    stage: int = 0  # the next to be run
    vector: FloatArray | None = None  # the last stage's output; once scored, the head's input


class PagedState:
    owed = 0
    longest = sys.maxsize

    def __init__(self, tokens: Sequence[int], salt: Hashable, cache: PrefixCache) -> None:
        self._salt = salt
        self._cache = cache
        self._pages, cached = cache.match(tokens, salt)
        self.tokens = list(tokens[:cached])
        self.final_state: FloatArray | None = None
        self._parents: list[int] = []  # by slot
        self._nodes: list[Slot] = []  # those that have been scored, in order
        self._sketches: dict[tuple[Hashable, int, int], Slot] = {}  # by manner, parent and token

    def reserve(self, nodes: int) -> bool:
        format, budget = self._cache.format, self._cache.budget
        first = len(self.tokens) + len(self._parents)
        index = first // PAGE_SLOTS  # only this page can be both shared and written to
        if index < len(self._pages) and self._pages[index].holders > 1:
            has_room = budget.make_room(format.bytes)
            shared = self._pages[index]
            if shared.holders > 1:  # unless making room took it out of the cache
                if not has_room:
                    return False
                self._pages[index] = Page(format, budget)
                self._pages[index].copy_from(shared)
                shared.release()
        missing = -(-(first + nodes) // PAGE_SLOTS) - len(self._pages)
        if missing > 0 and not budget.make_room(missing * format.bytes):
            return False
        self._pages.extend(Page(format, budget) for _ in range(missing))
        return True

    def place(self, feed: Feed) -> list[Slot]:
        """Give each row a slot: the one in which an early exit has begun it, or a new one."""
        first = len(self._nodes)
        for token, node in zip(feed.tokens, feed.parents, strict=True):
            parent = self._nodes[node].index if node >= 0 else -1
            begun = self._sketches.pop((None, parent, token), None)
            self._nodes.append(begun or self._add(token, parent))
        return self._nodes[first:]

    def sketch(self, token: int, parent: Slot | None, manner: Hashable = None) -> Slot:
        """Return a slot in which the model can draft for itself, until the next commit.

        With no manner its layers must be run exactly, and the next pass goes on from them.
        """
        key = (manner, parent.index if parent else -1, token)
        if key not in self._sketches:
            self._sketches[key] = self._add(token, key[1])
        return self._sketches[key]

    def segment(self, slots: Sequence[Slot], outputs: int) -> _core.Segment:
        nodes, tokens = [slot.index for slot in slots], [slot.token for slot in slots]
        return _core.Segment(
            [self._memory()], len(self.tokens), self._parents, nodes, tokens, outputs
        )

    def keep(self, layer: int, inputs: Iterable[tuple[Slot, FloatArray]]) -> None:
        kept = self._cache.format.kept
        for slot, vector in inputs:
            if layer in kept:
                self._states_at(len(self.tokens) + slot.index)[kept.index(layer)] = vector

    def hidden_states(self, layers: Sequence[int], start: int, stop: int) -> FloatArray | None:
        kept = self._cache.format.kept
        if not set(layers) <= set(kept):
            return None
        columns = [kept.index(layer) for layer in layers]
        return np.stack([self._states_at(place)[columns] for place in range(start, stop)])

    def commit(self, path: Sequence[int]) -> None:
        first, slots = len(self.tokens), [self._nodes[node] for node in path]
        if slots and slots[-1].index != len(slots) - 1:  # otherwise the path already lies in place
            _core.gather_slots(self._memory(), [first + slot.index for slot in slots], first)
            for place, slot in enumerate(slots, first):
                self._states_at(place)[:] = self._states_at(first + slot.index)
        if slots:
            self.tokens += [slot.token for slot in slots]
            self.final_state = slots[-1].vector
        self._parents, self._nodes, self._sketches = [], [], {}

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            del self.tokens[length:]
            self.final_state = None
            while len(self._pages) > -(-length // PAGE_SLOTS):  # these may be shared
                self._pages.pop().release()

    def share(self) -> None:
        whole_pages = len(self.tokens) // PAGE_SLOTS  # the rest is still being written
        self._cache.insert(self.tokens[: whole_pages * PAGE_SLOTS], self._salt, self._pages)

    def close(self) -> None:
        self._cache.insert(self.tokens, self._salt, self._pages)
        for page in self._pages:
            page.release()
        self._pages, self.tokens = [], []

    def _add(self, token: int, parent: int) -> Slot:
        self._parents.append(parent)
        return Slot(len(self._parents) - 1, token)

    def _states_at(self, place: int) -> FloatArray:
        states: FloatArray = self._pages[place // PAGE_SLOTS].states[place % PAGE_SLOTS]
        return states  # (kept layers, hidden)

    def _memory(self) -> list[_core.Page]:
        return [page.memory for page in self._pages]

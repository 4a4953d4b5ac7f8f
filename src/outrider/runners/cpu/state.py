"""One sequence on our core: a page table for each kind of cache, and the nodes of its tree."""

import sys
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from outrider import _core
from outrider.cache.kinds import HiddenStates, PagedKind
from outrider.cache.page_table import PageTable
from outrider.cache.prefix_tree import PrefixTree
from outrider.sampling.logits import FloatArray
from outrider.speculation.runner import Feed


@dataclass(eq=False, slots=True)
class Slot:
    """Where a node is stored, and how far through the model it has come."""

    index: int  # after the committed tokens
    token: int
    stage: int = 0  # the next to be run
    vector: FloatArray | None = None  # the last stage's output; after the pass, the head's input


class PagedState:
    to_replay = 0
    longest = sys.maxsize

    def __init__(
        self,
        tokens: Sequence[int],
        salt: Hashable,
        kinds: Sequence[PagedKind],
        prefixes: PrefixTree,
    ) -> None:
        match = prefixes.match(tokens, salt, kinds)
        self.tokens = list(tokens[: match.length])
        self.final_state: FloatArray | None = None
        self._salt, self._budget = salt, prefixes.budget
        self._branch_points = match.branch_points
        self._tables = [PageTable(kind, match.blocks[kind], prefixes) for kind in kinds]
        last = kinds[-1]
        self._kept = last.layers if isinstance(last, HiddenStates) else ()
        self._attention_tables = self._tables[:-1] if self._kept else self._tables
        self._parents: list[int] = []  # by slot
        self._nodes: list[Slot] = []  # those that have been fed, in order
        # By variant, parent and token.
        self._draft_slots: dict[tuple[Hashable, int, int], Slot] = {}

    def reserve(self, nodes: int, at_once: int | None = None) -> bool:
        committed = len(self.tokens)
        first = committed + len(self._parents)
        wanted = [
            (table, first + table.kind.slots_to_reserve(nodes, at_once or nodes))
            for table in self._tables
        ]
        for uncache_last in (False, True):
            size = sum(
                table.bytes_to_grow(committed, slots, uncache_last) for table, slots in wanted
            )
            if self._budget.make_room(size):
                for table, slots in wanted:
                    table.grow(committed, slots, uncache_last)
                return True
        return False

    def place(self, feed: Feed) -> list[Slot]:
        """Give each row a slot: the one in which an early exit has begun it, or a new one."""
        first = len(self._nodes)
        for token, node in zip(feed.tokens, feed.parents, strict=True):
            parent = self._nodes[node].index if node >= 0 else -1
            begun = self._draft_slots.pop((None, parent, token), None)
            self._nodes.append(begun or self._add(token, parent))
        return self._nodes[first:]

    def draft_slot(self, token: int, parent: Slot | None, variant: Hashable = None) -> Slot:
        """Return a slot in which the model can draft for itself, until the next commit.

        `variant` names the way in which its layers are run, such as which are skipped. With None
        they must be run exactly, and the verify pass goes on from them.
        """
        key = (variant, parent.index if parent else -1, token)
        if key not in self._draft_slots:
            self._draft_slots[key] = self._add(token, key[1])
        return self._draft_slots[key]

    def segment(self, slots: Sequence[Slot], outputs: int) -> _core.Segment:
        nodes, tokens = [slot.index for slot in slots], [slot.token for slot in slots]
        tables = [table.pages() for table in self._attention_tables]
        return _core.Segment(tables, len(self.tokens), self._parents, nodes, tokens, outputs)

    def keep(self, layer: int, inputs: Iterable[tuple[Slot, FloatArray]]) -> None:
        for slot, vector in inputs:
            if layer in self._kept:
                self._tables[-1].slot(len(self.tokens) + slot.index)[self._kept.index(layer)] = (
                    vector
                )

    def hidden_states(self, layers: Sequence[int], start: int, stop: int) -> FloatArray | None:
        if not set(layers) <= set(self._kept):
            return None
        columns = [self._kept.index(layer) for layer in layers]
        return np.stack([self._tables[-1].slot(place)[columns] for place in range(start, stop)])

    def commit(self, path: Sequence[int]) -> None:
        if slots := [self._nodes[node] for node in path]:
            first = len(self.tokens)
            for table in self._tables:
                table.commit([first + slot.index for slot in slots], first)
            self.tokens += [slot.token for slot in slots]
            self.final_state = slots[-1].vector
        self._parents, self._nodes, self._draft_slots = [], [], {}

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            length = length if all(table.can_resume(length) for table in self._tables) else 0
            del self.tokens[length:]
            self.final_state = None
            for table in self._tables:
                table.truncate(length)

    def resume_points(self, length: int, likely: Iterable[int]) -> set[int]:
        likely = [*likely, *self._branch_points]
        return {
            point for table in self._tables for point in table.kind.resume_points(length, likely)
        }

    def share(self) -> None:
        for table in self._tables:
            table.share(self.tokens, self._salt)

    def close(self, share: bool = True) -> None:
        try:
            if share:
                self.share()
        finally:
            for table in self._tables:
                table.truncate(0)
            self.tokens = []

    def _add(self, token: int, parent: int) -> Slot:
        self._parents.append(parent)
        return Slot(len(self._parents) - 1, token)

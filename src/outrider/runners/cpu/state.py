"""One sequence on our core: a page table for each kind of cache, and the nodes of its tree."""

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outrider import _core
from outrider.cache.ends import ANYWHERE, Ends
from outrider.cache.kinds import HiddenStates, PagedKind, RecurrentLayers
from outrider.cache.page_table import PageTable
from outrider.cache.prefix_tree import PrefixTree
from outrider.cache.running_state import RunningState
from outrider.image_tokens import ImageToken, has_images, lag_after, placed
from outrider.sampling.logits import FloatArray
from outrider.speculation.runner import Feed

_PADDING = 0  # the token by which Gemma 4 looks up an image's per-layer embeddings


@dataclass(eq=False, slots=True)
class Slot:
    """Where a node is stored."""

    index: int  # after the committed tokens
    token: int
    stage: int = 0  # of the program, to run next; above 0 only in `PartialPasses`
    vector: FloatArray | None = None  # after a pass, what the head read; before, the residual


def salt_for(salt: Hashable, longest: int) -> Hashable:
    """Some models' RoPE has other factors in a longer text, so their keys are cached apart."""
    return (salt, longest) if longest < sys.maxsize else salt


class PagedState:
    to_replay = 0

    def __init__(
        self,
        tokens: Sequence[int],
        salt: Hashable,
        kinds: Sequence[PagedKind],
        prefixes: PrefixTree,
        recurrent: RecurrentLayers | None = None,
        ends: Ends = ANYWHERE,
        longest: int = sys.maxsize,
    ) -> None:
        self.longest = longest
        salt = salt_for(salt, longest)
        self._kinds = [*kinds, recurrent] if recurrent else kinds
        match = prefixes.match(tokens, salt, self._kinds, ends)
        self.tokens = list(tokens[: match.length])
        self.final_state: FloatArray | None = None
        # How far images have set positions back (`Span.lag`): after the tokens, then by slot.
        self._lags = [lag_after(self.tokens)]
        self._salt, self._ends, self._budget = salt, ends, prefixes.budget
        self._branch_points = match.branch_points
        self._tables = [PageTable(kind, match.blocks[kind], prefixes) for kind in kinds]
        self._recurrent = recurrent and RunningState(recurrent, match.blocks[recurrent], prefixes)
        last = kinds[-1] if kinds else None
        self.kept = last.layers if isinstance(last, HiddenStates) else ()
        self._attention_tables = self._tables[:-1] if self.kept else self._tables
        self._parents: list[int] = []  # by slot
        self._nodes: list[Slot] = []  # those that have been fed, in order

    def reserve(self, nodes: int, at_once: int | None = None, prompt_rows: int = 0) -> bool:
        committed = len(self.tokens)
        first = committed + len(self._parents)
        wanted = [
            (table, first + table.kind.slots_to_reserve(nodes, at_once or nodes))
            for table in self._tables
        ]
        records = record_bytes = 0
        if self._recurrent:
            earlier = len(self._parents) - self._recurrent.settled
            records = earlier + min(nodes - prompt_rows, at_once or nodes)
            record_bytes = self._recurrent.bytes_to_record(records)
        for uncache_last in (False, True):
            size = sum(
                table.bytes_to_grow(committed, slots, uncache_last) for table, slots in wanted
            )
            size += self._recurrent.bytes_to_write(uncache_last) if self._recurrent else 0
            if self._budget.make_room(size + record_bytes):
                if self._recurrent:
                    self._recurrent.make_writable(uncache_last)
                    self._recurrent.make_records(records)
                for table, slots in wanted:
                    table.grow(committed, slots, uncache_last)
                return True
        if at_once and self.kept:  # the text itself needs the room, so its drafters go without
            self._tables, hidden, self.kept = self._attention_tables, self._tables[-1], ()
            hidden.truncate(0)
            return self.reserve(nodes, at_once, prompt_rows)
        return False

    @property
    def slot_count(self) -> int:
        """Count the slots that have been taken since the last commit."""
        return len(self._parents)

    def place(self, feed: Feed, slot_for: Callable[[int, int], Slot] | None = None) -> list[Slot]:
        """Give each row a slot. `slot_for` takes the place of `add`."""
        first, add = len(self._nodes), slot_for or self.add
        if self._recurrent and not self._parents:
            self._recurrent.settled = _prompt_rows(feed)
        for token, node in zip(feed.tokens, feed.parents, strict=True):
            self._nodes.append(add(token, self._nodes[node].index if node >= 0 else -1))
        return self._nodes[first:]

    def add(self, token: int, parent: int) -> Slot:
        """Take a slot until the next commit. `parent` is a slot's index, or -1."""
        if self._recurrent and not self._parents:  # it may have been shared since `reserve`
            self._recurrent.make_writable(uncache=True)
        self._parents.append(parent)
        lag = self._lags[parent + 1]
        self._lags.append(placed(token, lag)[1] if isinstance(token, ImageToken) else lag)
        return Slot(len(self._parents) - 1, token)

    def drop_slots(self, first: int) -> None:
        """Free the slots from this index on. No feed's row may be among them."""
        del self._parents[first:], self._lags[first + 1 :]

    def segment(self, slots: Sequence[Slot], outputs: int) -> _core.Segment:
        nodes, tokens = [slot.index for slot in slots], [slot.token for slot in slots]
        tables = [table.listed() for table in self._attention_tables]
        running = self._recurrent
        state, settled = (running.value, running.settled) if running else (None, 0)
        return _core.Segment(
            tables, len(self.tokens), self._parents, nodes, tokens, outputs, state, settled
        )

    def segment_with_images(self, slots: Sequence[Slot], outputs: int) -> _core.Segment:
        """As `segment`, for the model that the images were encoded for."""
        tokens = [slot.token for slot in slots]
        if not (any(self._lags) or has_images(tokens)):
            return self.segment(slots, outputs)
        padded = [Slot(s.index, _PADDING) if isinstance(s.token, ImageToken) else s for s in slots]
        segment = self.segment(padded, outputs)
        lags = (self._lags[self._parents[slot.index] + 1] for slot in slots)
        segment.offsets = [placed(token, lag)[0] for token, lag in zip(tokens, lags, strict=True)]
        for row, token in enumerate(tokens):
            if isinstance(token, ImageToken):
                segment.add_image_row(row, token.following, token.vector)
        return segment

    def reading_segment(self, rows: int) -> _core.Segment | None:
        """Return rows that see what the last committed token did, and one key more in a window.

        They must store nothing. After a prefix was restored, the page of that key may be missing.
        """
        last = len(self.tokens) - 1
        if last < 0 or not all(table.can_resume(last - 1) for table in self._attention_tables):
            return None
        tables = [table.listed() for table in self._attention_tables]
        return _core.Segment(tables, last, [-1], [0] * rows, [0] * rows, rows)

    def keep(self, layer: int, inputs: Iterable[tuple[Slot, NDArray[np.uint16]]]) -> None:
        for slot, vector in inputs:
            if layer in self.kept:
                self._tables[-1].slot(len(self.tokens) + slot.index)[self.kept.index(layer)] = (
                    vector
                )

    def hidden_states(self, layers: Sequence[int], start: int, stop: int) -> FloatArray | None:
        if not set(layers) <= set(self.kept) or stop > len(self.tokens):
            return None
        columns = [self.kept.index(layer) for layer in layers]
        slots = (self._tables[-1].slot(place)[columns] for place in range(start, stop))
        return HiddenStates.floats(np.stack(list(slots)))

    def commit(self, path: Sequence[int]) -> None:
        slots = [self._nodes[node] for node in path]
        if self._recurrent:
            self._recurrent.commit([slot.index for slot in slots])
        if slots:
            first = len(self.tokens)
            for table in self._tables:
                table.commit([first + slot.index for slot in slots], first)
            self.tokens += [slot.token for slot in slots]
            self.final_state = slots[-1].vector
        self._lags = [self._lags[slots[-1].index + 1 if slots else 0]]
        self._parents, self._nodes = [], []

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            if self._recurrent:  # which cannot be rolled back
                self._recurrent.clear()
                length = 0
            length = length if all(table.can_resume(length) for table in self._tables) else 0
            del self.tokens[length:]
            self.final_state, self._lags = None, [lag_after(self.tokens)]
            for table in self._tables:
                table.truncate(length)

    def resume_points(self, length: int, likely: Iterable[int]) -> set[int]:
        likely = [*map(self._ends.round_down, likely), *self._branch_points]
        points = (point for kind in self._kinds for point in kind.resume_points(length, likely))
        return set(map(self._ends.round_down, points))

    def share(self) -> None:
        for table in self._tables:
            table.share(self.tokens, self._salt)
        if self._recurrent and len(self.tokens) in self._ends:
            self._recurrent.share(self.tokens, self._salt)

    def close(self, share: bool = True) -> None:
        try:
            if share:
                self.share()
        finally:
            if self._recurrent:  # first, as a snapshot is of no use once its pages are evicted
                self._recurrent.clear()
            for table in self._tables:
                table.truncate(0)
            self.tokens = []


def _prompt_rows(feed: Feed) -> int:
    """Count the rows that are sure to be committed: a chain with no logits, above all others."""
    count = len(feed.tokens) - feed.outputs
    is_chain = list(feed.parents[:count]) == list(range(-1, count - 1))
    return count if is_chain and all(parent >= count - 1 for parent in feed.parents[count:]) else 0

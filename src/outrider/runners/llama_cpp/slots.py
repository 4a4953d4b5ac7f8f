"""The prefix cache: which text each sequence id holds, and who gives way when cells run out.

A sequence that ends keeps its id and its cells. A later one that begins alike takes the slot over,
or shares the cells of the common prefix. Nothing is copied but the snapshot that a sliding or
recurrent model may need.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from outrider.cache.budget import Block, Budget
from outrider.cache.ends import Ends
from outrider.cache.kinds import PAGE_SLOTS, pages_for
from outrider.image_tokens import ImageToken
from outrider.runners.llama_cpp.allocation import Allocation
from outrider.runners.llama_cpp.memory import MOST_IDS, MOST_ROWS
from outrider.runners.llama_cpp.slot import Branch, Slot
from outrider.tokens import shared_length

_SHORT_TAIL = 64  # tokens that a slot may lose when it is taken over; at most a fifth of its text
# Attention may have to step over other texts' cells. So the cache grows for idle slots only up to
# this many cells, or this many times the longest text.
_IDLE_CELLS, _IDLE_TEXTS = 8192, 3


class Match(NamedTuple):
    length: int  # that can be reused
    seen: int  # that the slot shares with the text; more, if a snapshot is missing
    slot: Slot | None


class Slots:
    def __init__(self, allocation: Allocation, host_budget: Budget) -> None:
        """`host_budget` pays for the snapshots."""
        self.memory, self.layout = allocation.memory, allocation.layout
        self._allocation, self._budget = allocation, host_budget
        self._slots: list[Slot] = []  # the idle ones stand in the order in which they ended
        allocation.on_eviction = self.forget

    def match(self, tokens: Sequence[int], salt: Hashable, ends: Ends) -> Match:
        own = [slot for slot in self._slots if slot.salt == salt]
        answers = (a for a in ends.answers if any(_has_answer(s, a.length, tokens) for s in own))
        ends = dataclasses.replace(ends, answers=frozenset(answers))
        best, seen = Match(0, 0, None), 0
        for slot in own:
            shared = min(shared_length(slot.tokens, tokens), slot.offered, slot.main.held)
            shared = _outside_images(slot.tokens, shared)
            length = _outside_images(slot.tokens, ends.round_down(shared))
            seen = max(seen, length)
            if self.layout.needs_snapshots and shared == slot.main.held and slot.can_resume(shared):
                length = shared  # with the slot's whole text matched, there is nothing to probe
            elif not slot.can_resume(length):
                length = slot.last_snapshot(shared)
            if length > best.length or (length == best.length > 0 and _is_spent(slot, length)):
                best = Match(length, 0, slot)
        return best._replace(seen=seen)

    def open(self, match: Match, salt: Hashable) -> Slot | None:
        """Start a sequence on a match. Return None if no id can be had."""
        self._allocation.hold()
        source, length = match.slot, match.length
        may_take = source is not None and (self._may_evict(source) or _ends_at(source, length))
        takes_over = source and may_take and _is_spent(source, length)
        id = None if takes_over else self._id_for_sequence(source)
        if id is not None:
            self._slots.append(slot := Slot(id, salt, self.memory, self.layout))
            if source:
                self._fork(source, slot, length)
        elif source and may_take:
            slot, source.idle_since = source, None
            slot.cut(slot.main, length)
        else:
            self._release_if_idle()
            return None
        self.truncate(slot, slot.main.held)
        slot.end_step()
        return slot

    def reserve(self, slot: Slot, length: int) -> bool:
        if length <= slot.reserved:
            return True
        before = len(slot.pages)
        slot.pages += [object() for _ in range(before, pages_for(length))]
        if self._make_room():
            slot.reserved = len(slot.pages) * PAGE_SLOTS
            return True
        del slot.pages[before:]
        return False

    def add_spare(self, slot: Slot) -> Branch | None:
        """Find one more id for a tree. Up to half of all ids stay with the prefix cache."""
        if self.layout.recurrent_state:
            return None
        if self._free_id() is None and 2 * len(self._idle()) > self.memory.size.ids:
            self._evict_oldest()
        if (id := self._unused_id(slot)) is None:
            return None
        slot.spares.append(Branch(id))
        return slot.spares[-1]

    def truncate(self, slot: Slot, length: int) -> None:
        for branch in (*slot.spares, slot.main):
            slot.cut(branch, length)
        del slot.tokens[length:]
        # New tokens must not count as part of a page that another slot may share.
        slot.pages[length // PAGE_SLOTS :] = [object()] * (length % PAGE_SLOTS > 0)
        slot.reserved, slot.offered = length, min(slot.offered, length)
        slot.answer_ends = {end for end in slot.answer_ends if end <= length}
        slot.final_states = {n: state for n, state in slot.final_states.items() if n < length}
        self._drop_snapshots(slot, after=length)

    def keep_snapshot(self, slot: Slot) -> None:
        length = slot.main.held
        if slot.last_snapshot(length) < length:
            data = self.memory.snapshot(slot.main.id)
            if self._budget.make_room(len(data)):
                block = slot.snapshots[length] = Block(data, len(data), self._budget)
                block.cache(length, lambda: None)
                block.release()

    def close(self, slot: Slot, share: bool) -> None:
        self.memory.unpin()
        slot.drop_spares()
        if share:
            self.truncate(slot, slot.offered)
            self.truncate(slot, slot.main.held)
        if share and slot.tokens:
            self._slots.remove(slot)
            self._slots.append(slot)
            slot.idle_since = self._budget.tick()
        else:
            self._drop(slot)
        self._release_if_idle()

    def forbid_rollbacks(self) -> None:
        for slot in self._slots:
            slot.may_roll_back = False

    def trim_windows(self) -> None:
        self.memory.unpin()
        for slot in self._slots:
            slot.drop_spares()
        for slot in self._slots:
            slot.trim_window()

    def forget(self) -> None:
        for slot in self._idle():
            self._drop(slot)
        for slot in self._slots:
            slot.offered = 0
            self._drop_snapshots(slot, after=0)

    def _fork(self, source: Slot, slot: Slot, length: int) -> None:
        """Recurrent layers always start from a snapshot, as two ids cannot share a rollback."""
        has_state = source.can_resume(length)
        slot.snapshots = {n: block for n, block in source.snapshots.items() if n <= length}
        self.memory.copy(source.main.id, slot.main.id, 0, length)
        if self.layout.recurrent_state or not has_state:
            for each in self._slots:
                if not any(spare.nodes for spare in each.spares):
                    each.drop_spares()  # or the window's cache may have no cells for the snapshot
            length = slot.restore(slot.main, length)
        slot.main.held = slot.offered = length
        slot.tokens, slot.pages = source.tokens[:length], source.pages[: pages_for(length)]
        slot.final_states, slot.answer_ends = source.final_states, set(source.answer_ends)

    def _id_for_sequence(self, source: Slot | None) -> int | None:
        """Find an id without evicting the `source` of the sequence's prefix."""
        ids, cells = self.memory.size.ids, max(1, self._cells(self._slots))
        if (id := self._unused_id(None)) is not None:
            return id
        if ids < self._allocation.usual_ids:
            wanted = _halvings(self._allocation.usual_ids, ids + 1)
            if any(self._allocation.resize(cells, count) for count in wanted):
                return self._free_id()
        if not self._evict_oldest(source) and not self._idle() and ids < MOST_IDS:
            self._allocation.resize(cells, ids + 1)
        return self._free_id()

    def _make_room(self) -> bool:
        """Grow the cache, or else evict idle slots, or else do with fewer ids."""
        allocation, ids = self._allocation, self.memory.size.ids
        if self._cells(self._slots) <= self.memory.size.cells:
            return True
        running = [slot for slot in self._slots if slot.idle_since is None]
        if not allocation.could_hold(self._cells(running), len(running)):
            return False
        longest = max(len(slot.pages) for slot in self._slots) * PAGE_SLOTS
        most = 0 if self._budget.bound_idle else max(_IDLE_CELLS, _IDLE_TEXTS * longest)
        while (cells := self._cells(self._slots)) > self.memory.size.cells:
            if cells <= most and allocation.resize(cells, ids):
                return True
            if not self._evict_oldest():
                fewest = len(self._slots)
                return any(self._resize(cells, count) for count in _halvings(ids, fewest))
        return True

    def _resize(self, cells: int, ids: int) -> bool:
        if ids < self.memory.size.ids and self._allocation.could_hold(cells, ids):
            if self.layout.window.tokens:
                self.trim_windows()
            for slot in self._slots:
                slot.drop_spares()
            for slot in self._slots:
                if slot.main.id >= ids:
                    self._renumber(slot)
        return self._allocation.resize(cells, ids)

    def _renumber(self, slot: Slot) -> None:
        """Move a slot to the lowest free id."""
        old, new = slot.main.id, self._free_id()
        assert new is not None
        state = self.memory.snapshot(old) if self.layout.recurrent_state else None
        self.memory.copy(old, new, 0, slot.main.length)
        self.memory.remove(old)
        slot.main.id = new
        if state is not None and not self.memory.restore(new, state):
            slot.empty(slot.main)

    def _cells(self, slots: Iterable[Slot]) -> int:
        """Count the cells that these slots need. Each needs a whole window of its own."""
        lists = [slot.pages for slot in slots]
        window = self.layout.window.tokens and self.layout.window.tokens + MOST_ROWS
        windows = sum(min(window, PAGE_SLOTS * len(pages)) for pages in lists)
        return max(windows, PAGE_SLOTS * len(set(itertools.chain(*lists))))

    def _free_id(self) -> int | None:
        taken = {branch.id for slot in self._slots for branch in (slot.main, *slot.spares)}
        return next((id for id in range(self.memory.size.ids) if id not in taken), None)

    def _unused_id(self, asking: Slot | None) -> int | None:
        """Take a free id, or else a spare that another sequence is not using in this step."""
        if (id := self._free_id()) is not None:
            return id
        for slot in self._slots:
            for spare in slot.spares if slot is not asking else ():
                if not spare.nodes:
                    slot.spares.remove(spare)
                    self.memory.remove(spare.id)
                    return spare.id
        return None

    def _idle(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.idle_since is not None]

    def _may_evict(self, slot: Slot) -> bool:
        return slot.idle_since is not None and not self._budget.spares(slot.idle_since)

    def _evict_oldest(self, kept: Slot | None = None) -> bool:
        for slot in self._slots:
            if slot is not kept and self._may_evict(slot):
                self._drop(slot)
                return True
        return False

    def _drop(self, slot: Slot) -> None:
        slot.empty(slot.main)
        self._drop_snapshots(slot, after=0)
        self._slots.remove(slot)

    def _drop_snapshots(self, slot: Slot, after: int) -> None:
        for length in [length for length in slot.snapshots if length > after]:
            block = slot.snapshots.pop(length)
            if not any(other.snapshots.get(length) is block for other in self._slots):
                block.uncache()

    def _release_if_idle(self) -> None:
        if len(self._idle()) == len(self._slots):
            self._allocation.release()


def _outside_images(tokens: Sequence[int], length: int) -> int:
    """Move a length back to the start of a span that it would cut."""
    cut = tokens[length] if length < len(tokens) else None
    return length - cut.row if isinstance(cut, ImageToken) and cut.span.is_read_whole else length


def _ends_at(slot: Slot, length: int) -> bool:
    return slot.idle_since is not None and slot.main.held == length


def _is_spent(slot: Slot, length: int) -> bool:
    """Tell whether an idle slot holds next to nothing beyond this length."""
    tail = slot.main.held - length
    return slot.idle_since is not None and tail <= min(_SHORT_TAIL, length // 4)


def _has_answer(slot: Slot, length: int, tokens: Sequence[int]) -> bool:
    return length in slot.answer_ends and shared_length(slot.tokens, tokens) >= length


def _halvings(most: int, least: int) -> list[int]:
    return sorted({max(least, most >> n) for n in range(most.bit_length())}, reverse=True)

"""Passes through only some of the layers, with which a model drafts for itself.

A runner changes over to these when `self` is loaded, so no other engine pays for them.
A model's program is run in stages, which `Programs` describes.
"""

import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import cast

import numpy as np

from outrider.runners.abilities import Line
from outrider.runners.cpu.passes import CpuPasses
from outrider.runners.cpu.programs import Programs, Work
from outrider.runners.cpu.state import PagedState, Slot
from outrider.sampling.logits import FloatArray
from outrider.speculation.runner import Feed

# One sequence's rows that have been run in part: by skipped layers, parent and token.
_Begun = dict[tuple[tuple[int, ...], int, int], Slot]


class PartialPasses(CpuPasses):
    """A row that has skipped no layer is exact, so the verify pass goes on from where it left."""

    def __init__(self, programs: Programs) -> None:
        super().__init__(programs)
        self._by_state = weakref.WeakKeyDictionary[PagedState, _Begun]()

    def logits(
        self, lines: Sequence[Line], layers: int, skipped: tuple[int, ...] = ()
    ) -> list[FloatArray | None]:
        placed = [(cast(PagedState, line.state), self._slots(line, skipped)) for line in lines]
        # Ancestors that took an earlier exit are run too, as these layers attend to their keys.
        by_state: dict[PagedState, dict[Slot, None]] = {}
        for state, slots in placed:
            by_state.setdefault(state, {}).update(dict.fromkeys(slots))
        self.advance([(state, list(slots)) for state, slots in by_state.items()], layers, skipped)
        last = [(state, slots[-1:]) for state, slots in placed if slots]
        rows = iter(self.exit_logits(last) if last else ())
        return [next(rows) if slots else None for _, slots in placed]

    def advance(self, work: Work, layers: int, skipped: Collection[int] = ()) -> None:
        """Take each slot on from where it is, until it has been through the first `layers`."""
        # A layer whose keys other layers read is never skipped.
        skipped = set(skipped) - self.programs.model.caches.sources
        starts = {slot.stage for _, slots in work for slot in slots if slot.stage <= layers}
        for start, end in itertools.pairwise([*sorted(starts), layers + 1]):
            due = [(state, [s for s in slots if s.stage == start]) for state, slots in work]
            due = [(state, slots) for state, slots in due if slots]
            stages = [stage for stage in range(start, end) if stage - 1 not in skipped]
            residuals = self._read_buffer(due, stages, self.programs.ports.residual)
            for slot, vector in zip((s for _, slots in due for s in slots), residuals, strict=True):
                slot.stage, slot.vector = end, vector

    def exit_logits(self, work: Work) -> FloatArray:
        """Put each slot through the head as it is, and return (slots, vocab)."""
        return self._read_buffer(work, [self.programs.head_stage], self.programs.ports.logits)

    def _placed(self, feeds: Sequence[Feed]) -> tuple[Work, int]:
        """Bring all rows as far as an early exit has run any of them."""
        states = [cast(PagedState, feed.state) for feed in feeds]
        work = [
            (state, state.place(feed, self._taking_begun(state)))
            for state, feed in zip(states, feeds, strict=True)
        ]
        if start := max(slot.stage for _, slots in work for slot in slots):
            self.advance(work, start - 1)
        return work, start

    def _taking_begun(self, state: PagedState) -> Callable[[int, int], Slot]:
        begun = self._begun(state)
        return lambda token, parent: (
            begun.pop(((), parent, token), None) or state.add(token, parent)
        )

    def _slots(self, line: Line, skipped: tuple[int, ...]) -> list[Slot]:
        """Return a slot for each token of a line, or none if memory is short."""
        state, slots = cast(PagedState, line.state), list[Slot]()
        known = self._begun(state)
        for token in line.tokens:
            parent = slots[-1].index if slots else -1
            if (skipped, parent, token) not in known:
                if not state.reserve(2):  # the target's own root must still find room
                    return []
                known[skipped, parent, token] = state.add(token, parent)
            slots.append(known[skipped, parent, token])
        return slots

    def _begun(self, state: PagedState) -> _Begun:
        if not state.slot_count or state not in self._by_state:  # a commit frees all slots
            self._by_state[state] = {}
        return self._by_state[state]

    def _read_buffer(self, work: Work, stages: Sequence[int], buffer: int) -> FloatArray:
        """Run these stages, and return every slot's row of a buffer after the last."""
        groups = itertools.groupby(work, key=lambda each: each[0].longest)
        wanted = [(stages[-1], buffer)]
        return np.concatenate([self.programs.run([*g], stages, wanted)[0] for _, g in groups])

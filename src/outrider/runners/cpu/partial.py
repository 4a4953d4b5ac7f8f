"""Passes through only some of the layers, with which a model drafts for itself."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from outrider.runners.cpu.programs import Programs, Work
from outrider.sampling.logits import FloatArray


class PartialPasses:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs

    def advance(self, work: Work, layers: int, skipped: Collection[int] = ()) -> None:
        """Take each slot on from where it is, until it has been through the first `layers`."""
        # A layer whose keys other layers read is never skipped.
        skipped = set(skipped) - self._programs.model.caches.sources
        starts = {slot.stage for _, slots in work for slot in slots if slot.stage <= layers}
        for start, end in itertools.pairwise([*sorted(starts), layers + 1]):
            due = [(state, [s for s in slots if s.stage == start]) for state, slots in work]
            due = [(state, slots) for state, slots in due if slots]
            stages = [stage for stage in range(start, end) if stage - 1 not in skipped]
            residuals = self._read_buffer(due, stages, self._programs.ports.residual)
            for slot, vector in zip((s for _, slots in due for s in slots), residuals, strict=True):
                slot.stage, slot.vector = end, vector

    def exit_logits(self, work: Work) -> FloatArray:
        """Put each slot through the head as it is, and return (slots, vocab)."""
        return self._read_buffer(work, [self._programs.head_stage], self._programs.ports.logits)

    def catch_up(self, work: Work) -> int:
        """Bring all rows as far as an early exit has run any of them, and return the next stage."""
        if start := max(slot.stage for _, slots in work for slot in slots):
            self.advance(work, start - 1)
        return start

    def _read_buffer(self, work: Work, stages: Sequence[int], buffer: int) -> FloatArray:
        """Run these stages, and return every slot's row of a buffer after the last."""
        groups = itertools.groupby(work, key=lambda each: each[0].longest)
        wanted = [(stages[-1], buffer)]
        return np.concatenate([self._programs.run([*g], stages, wanted)[0] for _, g in groups])

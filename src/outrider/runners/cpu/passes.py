"""One pass of a model's program over the rows of several sequences."""

import itertools
from collections.abc import Sequence
from typing import cast

from outrider import _core
from outrider.runners.cpu.programs import Programs, Work
from outrider.runners.cpu.state import PagedState
from outrider.runners.protocol import in_passes_by_longest
from outrider.sampling.logits import FloatArray
from outrider.speculation.runner import Feed


class CpuPasses:
    def __init__(self, programs: Programs) -> None:
        self.programs = programs

    def forward(self, feeds: Sequence[Feed]) -> list[FloatArray]:
        if len(feeds) > 1 and sum(len(feed.tokens) for feed in feeds) > _core.MOST_ROWS:
            half = len(feeds) // 2
            return self.forward(feeds[:half]) + self.forward(feeds[half:])
        return in_passes_by_longest(feeds, self._pass)

    def _pass(self, feeds: Sequence[Feed]) -> list[FloatArray]:
        work, first_stage = self._placed(feeds)
        head, ports = self.programs.head_stage, self.programs.ports
        outputs, wanted = [f.outputs for f in feeds], [(head, ports.normed), (head, ports.logits)]
        final, logits = self.programs.run(work, range(first_stage, head + 1), wanted, outputs)
        shown = (
            slots[len(slots) - count :] for (_, slots), count in zip(work, outputs, strict=True)
        )
        for slot, vector in zip(itertools.chain(*shown), final, strict=True):
            slot.vector = vector
        ends = itertools.accumulate(outputs, initial=0)
        return [logits[first:end] for first, end in itertools.pairwise(ends)]

    def _placed(self, feeds: Sequence[Feed]) -> tuple[Work, int]:
        """Give each row a slot. Also return the stage of the program that they need first."""
        return [(state := cast(PagedState, feed.state), state.place(feed)) for feed in feeds], 0

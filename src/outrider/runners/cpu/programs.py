"""A model's operations as programs of the core, and running some of their stages."""

import sys
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from outrider import _core
from outrider.architectures.protocol import Architecture, Weights
from outrider.cache.kinds import HiddenStates
from outrider.runners.cpu.state import PagedState, Slot
from outrider.sampling.logits import FloatArray

Work = Sequence[tuple[PagedState, Sequence[Slot]]]  # the rows of a pass, by sequence


class Programs:
    """Stage 0 is the embedding, stage n is layer n - 1, and the last stage is the head.

    A model with LongRoPE has a second program, for texts within its original context. A sequence
    that outgrows it is read again by the first, as Phi-3's `generate` does.
    """

    def __init__(
        self, model: Architecture, weights: Weights, new_program: Callable[[], _core.Program]
    ) -> None:
        self.model, self.head_stage = model, model.attention.layers + 1
        self.by_longest_text: dict[int, _core.Program] = {}
        for longest, rules in filter(None, [model.for_short_texts(), (sys.maxsize, model.rules)]):
            program = self.by_longest_text[longest] = new_program()
            self.ports = model.build(program, weights, rules)  # which are the same in both

    def run(
        self,
        work: Work,
        stages: Sequence[int],
        wanted: list[tuple[int, int]],
        outputs: Sequence[int] | None = None,
    ) -> list[FloatArray]:
        """Return each wanted (stage, buffer), for the last `outputs` rows of each sequence.

        All the sequences must use the same program.
        """
        residual, given = self.ports.residual, []
        if stages[0]:  # the rows go on from where an earlier call left them
            vectors = [cast(FloatArray, slot.vector) for _, slots in work for slot in slots]
            given = [(residual, np.stack(vectors))]
        segments = [
            state.segment_with_images(slots, outputs[i] if outputs else len(slots))
            for i, (state, slots) in enumerate(work)
        ]
        # Learned drafters read some layers' inputs. That of layer n is the output of stage n.
        kept = sorted({layer for state, _ in work for layer in state.kept if layer in stages})
        taps = [(n, residual if n < self.head_stage - 1 else self.ports.normed) for n in kept]
        program = self.by_longest_text[work[0][0].longest]
        results = program.run(segments, stages, given, taps + wanted)
        for layer, inputs in zip(kept, results, strict=False):
            rows = iter(HiddenStates.stored(inputs))
            for state, slots in work:
                state.keep(layer, zip(slots, rows, strict=False))
        return results[len(kept) :]

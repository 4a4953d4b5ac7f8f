"""`self`: the target drafts for itself with some of its layers, in its own pages."""

import math
from collections.abc import Hashable, Sequence
from typing import cast

from outrider.drafters.model.skip_search import layers_to_skip
from outrider.drafters.protocol import Drafter, Target
from outrider.drafters.top_k import top_guesses
from outrider.errors import OutriderError, real_number, whole_number
from outrider.runners.abilities import RunsSomeLayers
from outrider.runners.cpu.programs import Work
from outrider.runners.cpu.state import PagedState, Slot
from outrider.sampling.logits import ArrayRow
from outrider.speculation.drafter import Ask, Guess

_Line = tuple[PagedState, list[Slot]]  # from the root to the node that is asked about


class SelfDraft(Drafter):
    """Skips layers or, if `exits` are given, leaves early.

    Args:
        skip: The layers to leave out, from 0. By default a short search finds and stores them.
        exits: Try the output head after this many layers, and after each further count. Checking a
            guess then goes on from the layers that were run for it.
        confidence: The probability of the top token at which an exit is taken.
    """

    name = "self"

    def __init__(
        self,
        *,
        skip: Sequence[int] | None = None,
        exits: Sequence[int] | None = None,
        confidence: float = 0.6,
    ) -> None:
        if skip is not None and exits is not None:
            raise OutriderError("self either skips layers or exits early. Give skip or exits.")
        self.skip, self.exits = _layers("skip", skip, 0), _layers("exits", exits, 1)
        self.confidence = real_number("self's confidence", confidence, 0, 1)
        self.name = str(self)

    def load(self, target: Target) -> None:
        self.prefetch_weights(target)

    def prefetch_weights(self, target: Target) -> None:
        """The search for layers takes seconds. Its result is stored, so a second call is quick."""
        host = target.host_for(self)
        if not isinstance(host.runner, RunsSomeLayers):
            raise OutriderError(
                "self needs the native backend. Load the model with backend=native."
            )
        self._model, self._state_of = host.runner, host.state_of
        last = self._model.layers - 1
        for layer in self.exits or ():
            whole_number(f"An exit layer of {target.name}", layer, 1, last)
        for layer in self.skip or ():
            whole_number(f"A layer of {target.name} to skip", layer, 0, last)
        if not self.exits:
            self.skipped = self.skip or layers_to_skip(self._model, target, host)

    def guess_many(self, asks: Sequence[Ask]) -> list[list[Guess]]:
        lines = {ask: line for ask in asks if (line := self._line(ask))}
        found = self._exit_early(lines, self.exits) if self.exits else self._skip_layers(lines)
        return [found.get(ask, []) for ask in asks]

    def _skip_layers(self, lines: dict[Ask, _Line]) -> dict[Ask, list[Guess]]:
        if not lines:
            return {}
        self._model.partial.advance(_all_slots(lines), self._model.layers, self.skipped)
        logits = self._model.partial.exit_logits(_last_slots(lines))
        return {ask: top_guesses(row, ask, None) for ask, row in zip(lines, logits, strict=True)}

    def _exit_early(self, lines: dict[Ask, _Line], exits: Sequence[int]) -> dict[Ask, list[Guess]]:
        found = {}
        for layers in exits:
            if not lines:
                break
            # Ancestors that left sooner come along, as their keys are needed in these layers.
            self._model.partial.advance(_all_slots(lines), layers)
            logits = self._model.partial.exit_logits(_last_slots(lines))
            for ask, row in zip(list(lines), map(ArrayRow, logits), strict=True):
                if math.exp(row.best(1)[0][1] - row.log_total()) >= self.confidence:
                    found[ask] = top_guesses(row, ask, None, f"layer {layers}")
                    del lines[ask]
        return found

    def _line(self, ask: Ask) -> _Line | None:
        state = cast(PagedState, self._state_of(ask.text))
        variant: Hashable = None if self.exits else self.skipped
        slots: list[Slot] = []
        for token in (ask.text.tokens[-1], *ask.path):
            if not state.reserve(2):  # the target's own root must still find room
                return None
            slots.append(state.draft_slot(token, slots[-1] if slots else None, variant))
        return state, slots


def _all_slots(lines: dict[Ask, _Line]) -> Work:
    by_state: dict[PagedState, dict[Slot, None]] = {}
    for state, slots in lines.values():
        by_state.setdefault(state, {}).update(dict.fromkeys(slots))
    return [(state, list(slots)) for state, slots in by_state.items()]


def _last_slots(lines: dict[Ask, _Line]) -> Work:
    return [(state, slots[-1:]) for state, slots in lines.values()]


def _layers(name: str, layers: Sequence[int] | None, low: int) -> tuple[int, ...] | None:
    if layers is None:
        return None
    if not isinstance(layers, Sequence) or not layers:
        raise OutriderError(f"self's {name} must be a list of layers, not {layers!r}.")
    return tuple(sorted({whole_number(f"A layer in self's {name}", n, low) for n in layers}))

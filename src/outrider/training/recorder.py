"""Catching the target's hidden states while it answers, so that no second pass is needed."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.architectures.drafters.eagle3 import default_layers
from outrider.cache.kinds import HiddenStates
from outrider.drafters.protocol import Drafter, Target
from outrider.speculation.drafter import Guess, Review, Text

UNANSWERED = -1


class Example(NamedTuple):
    """A conversation, with the target's states at every token but the last."""

    tokens: NDArray[np.int32]  # (length,)
    top: NDArray[np.int32]  # (length - 1,): the target's likeliest next token, or UNANSWERED
    states: Mapping[int, NDArray[np.uint16]]  # by layer: (length - 1, hidden), as bfloat16's bits


@dataclass
class _Notes:
    tokens: list[int] = field(default_factory=list)
    states: list[NDArray[np.uint16]] = field(default_factory=list)  # each (layers, hidden)
    top: dict[int, int] = field(default_factory=dict)  # by position


class Recorder(Drafter):
    """A drafter that never guesses, so each step has one token, whose states it records.

    Requests with one seed are the turns of one conversation: each goes on from the one before.
    """

    def __init__(self) -> None:
        self._notes: defaultdict[int, _Notes] = defaultdict(_Notes)

    def load(self, target: Target) -> None:
        self.host = target.host_for(self)
        count = self.host.runner_with_states.layers
        self.layers = sorted({*default_layers(count), count - 1, count})
        self.host.runner_with_states.keep_states(self.layers)

    def guess(self, text: Text, path: tuple[int, ...]) -> list[Guess]:
        return []

    def review(self, text: Text, review: Review) -> None:
        notes, state = self._notes[text.seed], self.host.state_of(text)
        states = state.hidden_states(self.layers, len(notes.states), len(state.tokens))
        if states is None:  # memory was short
            return
        notes.tokens = text.tokens
        notes.states += list(HiddenStates.stored(states))
        notes.top[len(state.tokens) - 1] = review[0][1].best(1)[0][0]

    def tokens(self, seed: int) -> list[int]:
        """Return the conversation so far, with the token that ended the last answer."""
        return list(self._notes[seed].tokens)

    def take(self, seed: int) -> Example | None:
        if not (notes := self._notes.pop(seed, _Notes())).states:
            return None
        length = len(notes.states)
        top = [notes.top.get(position, UNANSWERED) for position in range(length)]
        return Example(
            np.array(notes.tokens[: length + 1], np.int32),
            np.array(top, np.int32),
            dict(zip(self.layers, np.stack(notes.states, axis=1), strict=True)),
        )

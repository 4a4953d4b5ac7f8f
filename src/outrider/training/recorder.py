"""Catching the target's hidden states while it answers, so that no second pass is needed."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from outrider.drafters.learned.eagle import default_layers
from outrider.drafters.protocol import Drafter, Target
from outrider.speculation.drafter import Guess, Review, Text


class Example(NamedTuple):
    """A prompt and its answer. The states are bfloat16, stored as their bits."""

    tokens: NDArray[np.int32]  # (length,)
    states: NDArray[np.int16]  # (length - 1, 3 * hidden): the inputs of EAGLE-3's layers
    final: NDArray[np.int16]  # (answer, hidden): what the head read to pick each answer token
    top: NDArray[np.int32]  # (answer,): the target's likeliest token there


@dataclass
class _Notes:
    tokens: list[int]
    states: list[NDArray[Any]] = field(default_factory=list)
    final: list[NDArray[Any]] = field(default_factory=list)
    top: list[int] = field(default_factory=list)


class Recorder(Drafter):
    """Guesses nothing, and so sees every token in a step of its own. Seeds tell requests apart."""

    def __init__(self) -> None:
        self._notes: dict[int, _Notes] = {}

    def load(self, target: Target) -> None:
        self.host = target.host_for(self)
        self.layers = default_layers(self.host.runner.layers)
        self.host.runner.keep_states(self.layers)

    def guess(self, text: Text, path: tuple[int, ...]) -> list[Guess]:
        return []

    def review(self, text: Text, review: Review) -> None:
        notes, state = (
            self._notes.setdefault(text.seed, _Notes(text.tokens)),
            self.host.state_of(text),
        )
        states = state.hidden_states(self.layers, len(notes.states), len(state.tokens))
        assert states is not None and state.final_state is not None
        notes.states += list(_bits(states.reshape(len(states), -1)))
        notes.final.append(_bits(state.final_state))
        notes.top.append(review.rows[0][1].best(1)[0][0])

    def take(self, seed: int) -> Example | None:
        if (notes := self._notes.pop(seed, None)) is None:
            return None
        tokens, top = np.array(notes.tokens, np.int32), np.array(notes.top, np.int32)
        return Example(tokens, np.stack(notes.states), np.stack(notes.final), top)


def _bits(values: NDArray[np.float32]) -> NDArray[np.int16]:
    return values.astype(ml_dtypes.bfloat16).view(np.int16)

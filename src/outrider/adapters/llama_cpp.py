"""A `draft_model` for llama-cpp-python."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.engine.speculator import Speculator
from outrider.tokens import shared_length


class LlamaDraft:
    """Give it as `Llama(..., draft_model=LlamaDraft(speculator))`.

    llama-cpp-python shows it only the tokens so far. What was accepted follows from those.
    """

    def __init__(self, speculator: Speculator | None = None) -> None:
        self.speculator = speculator or Speculator()
        self._tokens: list[int] = []
        self._guesses: list[int] = []

    def __call__(self, input_ids: NDArray[np.intc], /, **_: Any) -> NDArray[np.intc]:
        tokens, known = input_ids.tolist(), len(self._tokens)
        new = tokens[known:]
        if (
            self.speculator.running
            and known
            and new
            and [*self._tokens, *self._guesses[: len(new) - 1]] == tokens[:-1]
        ):
            self.speculator.accept(shared_length(new[:-1], self._guesses))
        else:
            self.speculator.begin(tokens[:-1] or tokens)  # the last token is the answer's first
        self._tokens, self._guesses = tokens, self.speculator.draft(tokens)
        return np.array(self._guesses, np.intc)

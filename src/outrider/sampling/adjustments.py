"""The options that change logits by what a sequence has said, and that history itself."""

import sys
from collections import Counter, deque
from collections.abc import Collection, Sequence

import numpy as np

from outrider.sampling.options import Sampling


class Adjustments:
    """Steps 1 to 4 of docs/sampling.md. A `Row` applies them, wherever its logits are."""

    def __init__(
        self, options: Sampling, prompt: Sequence[int], end_tokens: Collection[int], min_tokens: int
    ) -> None:
        bias = options.logit_bias or {}
        self.biased = np.fromiter(bias, np.intp)
        self.bias = np.fromiter(bias.values(), np.float32)
        self.repetition = options.repetition_penalty or 1
        self.presence = options.presence_penalty or 0
        self.frequency = options.frequency_penalty or 0
        self.end_tokens, self.min_tokens = np.fromiter(end_tokens, np.intp), min_tokens
        self.window = options.repetition_window
        self._seen = set(prompt)  # and the tokens written
        self._recent = deque(prompt, min(self.window or 0, sys.maxsize))
        self.written: Counter[int] = Counter()
        self.length = 0  # of the answer so far

    @property
    def change_anything(self) -> bool:
        penalised = self.repetition != 1 or self.presence or self.frequency
        return bool(penalised or len(self.biased) or self.length < self.min_tokens)

    def repeated(self, further: Sequence[int] = ()) -> Collection[int]:
        """Return the tokens that `repetition` applies to, were these `further` ones written."""
        if self.window is None:
            return self._seen.union(further) if further else self._seen
        return set(deque([*self._recent, *further], self._recent.maxlen))

    def note(self, token: int) -> None:
        self._seen.add(token)
        self._recent.append(token)
        self.written[token] += 1
        self.length += 1

"""A model's weights, with an output head for only some of the tokens."""

from collections.abc import Sequence

import numpy as np

from outrider import _core
from outrider.architectures.protocol import Weights

_AT_ONCE = 1024  # rows that are held as floats


class CutHead:
    def __init__(self, weights: Weights, tokens: Sequence[int]) -> None:
        self.matrix, self.stack, self.vector = weights.matrix, weights.stack, weights.vector
        self._tokens = tokens

    def head(self, name: str) -> _core.Matrix:
        whole, tokens, q8 = self.matrix(name), self._tokens, _core.Format.q8
        parts = [
            _core.pack(q8, np.stack(list(map(whole.row, tokens[start : start + _AT_ONCE]))))
            for start in range(0, len(tokens), _AT_ONCE)
        ]
        return _core.Matrix(q8, len(tokens), len(whole.row(0)), np.concatenate(parts))

    def head_remainder(self, name: str) -> None:
        return None

"""One row of logits, wherever it is: in our memory as an array, or on a device."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from outrider import _core
from outrider.sampling.adjustments import Adjustments

FloatArray = NDArray[np.float32]
TokenArray = NDArray[np.intp]
Noise = tuple[float, int, int]  # temperature, seed and position


class Row(Protocol):
    """The arithmetic of sampling. On a device, only its few results cross to us."""

    def __len__(self) -> int: ...

    def take(self, tokens: TokenArray) -> FloatArray: ...

    def passed_on(self, tokens: TokenArray, substitutes: TokenArray) -> "Row":
        """Raise each substitute's logit to that of its token, if it is lower."""

    def adjusted(self, by: Adjustments) -> "Row":
        """`by` holds the history up to this row."""

    def only(self, allowed: NDArray[np.bool_]) -> "Row":
        """Give -inf to the tokens that are not allowed."""

    def cut(self, temperature: float, top_k: int, top_p: float, min_p: float) -> "Row":
        """Give -inf to the tokens that these options rule out. Ties stay or go together."""

    def best(
        self, count: int, noise: Noise = (0.0, 0, 0), ids: NDArray[np.int32] | None = None
    ) -> list[tuple[int, float]]:
        """Rank by logit + temperature * Gumbel noise, with ties to the lowest token.

        `ids` names the token whose noise each logit takes. Logits past its end are left out.
        """

    def log_total(self) -> float:
        """Return the logarithm of the sum of the logits' exponentials."""


class Logits(Protocol):
    """A backend's rows for one sequence: an array of (rows, vocab), or a list of its own rows."""

    def __getitem__(self, row: int, /) -> FloatArray | Row: ...

    def __iter__(self) -> Iterator[FloatArray | Row]: ...


def as_row(logits: FloatArray | Row, pool: _core.Pool | None = None) -> Row:
    return ArrayRow(logits, pool) if isinstance(logits, np.ndarray) else logits


class ArrayRow:
    def __init__(self, values: FloatArray, pool: _core.Pool | None = None) -> None:
        self.values = values  # (vocab,)
        self._pool = pool  # whose threads share the work

    def __len__(self) -> int:
        return len(self.values)

    def take(self, tokens: TokenArray) -> FloatArray:
        return self.values[tokens]

    def passed_on(self, tokens: TokenArray, substitutes: TokenArray) -> "ArrayRow":
        changed = self.values.copy()
        np.maximum.at(changed, substitutes, self.values[tokens])
        return ArrayRow(changed, self._pool)

    def adjusted(self, by: Adjustments) -> "ArrayRow":
        values = self.values.copy()
        values[by.biased] += by.bias
        if by.repetition != 1:
            scores = values[seen := np.fromiter(by.repeated(), np.intp)]
            values[seen] = np.where(scores < 0, scores * by.repetition, scores / by.repetition)
        if by.presence or by.frequency:
            counts = np.fromiter(by.written.values(), np.float32)
            values[np.fromiter(by.written, np.intp)] -= counts * by.frequency + by.presence
        if by.length < by.min_tokens:
            values[by.end_tokens] = -np.inf
        return ArrayRow(values, self._pool)

    def only(self, allowed: NDArray[np.bool_]) -> "ArrayRow":
        return ArrayRow(np.where(allowed, self.values, np.float32(-np.inf)), self._pool)

    def cut(self, temperature: float, top_k: int, top_p: float, min_p: float) -> "ArrayRow":
        if not top_k and top_p == 1 and not min_p:
            return self
        kept = _core.truncate(
            self.values, temperature, min(top_k, len(self)), top_p, min_p, self._pool
        )
        return ArrayRow(kept, self._pool)

    def best(
        self, count: int, noise: Noise = (0.0, 0, 0), ids: NDArray[np.int32] | None = None
    ) -> list[tuple[int, float]]:
        return _core.rank(
            self.values if ids is None else self.values[: len(ids)], count, *noise, ids, self._pool
        )

    def log_total(self) -> float:
        return _core.exponentiate(self.values, 1.0)[1]

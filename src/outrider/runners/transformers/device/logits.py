"""Logits that stay on a GPU, of which a pass reads back only a few numbers, and only once.

Waiting for the device costs more than the arithmetic of sampling does. So whatever is asked of one
row is computed for all rows of its tree. The same read also fetches what was asked of the last
pass, such as a drafter's top tokens, since it is likely to be asked again.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.runners.transformers.device import sampling
from outrider.runners.transformers.loading import OutOfDeviceMemory, memory_errors
from outrider.sampling.adjustments import Adjustments
from outrider.sampling.logits import FloatArray, Noise, TokenArray

_MOST_TOGETHER = 80  # rows; a longer pass would take too much memory for rows that nobody asks for

Query = Callable[[Tensor], Tensor]  # from the logits of some rows to a few numbers for each


class Reader:
    """Makes one runner's rows, and remembers what is asked of them from pass to pass."""

    def __init__(self) -> None:
        self.expected: dict[Hashable, Query] = {}
        self.asked: dict[Hashable, Query] = {}

    def start_pass(self) -> None:
        self.expected, self.asked = self.asked, {}

    def rows(self, values: Tensor, lines: Sequence[Sequence[int]]) -> list["DeviceRow"]:
        """`lines` has, for each row, the tokens from the top of its tree down to it."""
        rows = []
        for first in range(0, len(lines), _MOST_TOGETHER):
            part = slice(first, first + _MOST_TOGETHER)
            together = _Rows(values[part], lines[part], self)
            rows += [DeviceRow(together, row) for row in range(len(lines[part]))]
        return rows


class _Rows:
    def __init__(
        self,
        values: Tensor,  # (rows, vocab), float32
        lines: Sequence[Sequence[int]],
        reader: Reader,
        original: "_Rows | None" = None,  # the model's own logits, if these were made from those
    ) -> None:
        self.values, self.lines, self.reader = values, lines, reader
        self.is_own = original is None
        # Only the original's values and results are held, as a cycle would keep them in memory.
        self.own: Tensor = original.own if original else values
        self.results: dict[Hashable, Any] = {}
        self.own_results: dict[Hashable, Any] = original.own_results if original else self.results
        self._changed: dict[Hashable, _Rows] = {}

    def computed(self, compute: Callable[[], Tensor]) -> Tensor:
        """If the device is full, go on in the host's memory. The pass is too far on to retry."""
        with contextlib.suppress(OutOfDeviceMemory), memory_errors("sampling"):
            return compute()
        self.own = self.own.cpu()
        self.values = self.own if self.is_own else self.values.cpu()
        return compute()

    def changed(self, key: Hashable, change: Callable[[Tensor], Tensor]) -> "_Rows":
        if key not in self._changed:
            values = self.computed(lambda: change(self.values))
            self._changed[key] = _Rows(values, self.lines, self.reader, self)
        return self._changed[key]

    def read(self, key: Hashable, query: Query, recurs: bool = False) -> list[list[float]]:
        """Return the query's numbers for each row. It `recurs` if it suits any pass."""
        if recurs and self.is_own:
            self.reader.asked[key] = query
        if key not in self.results:
            others = {
                name: expected
                for name, expected in self.reader.expected.items()
                if name not in self.own_results and (name != key or not self.is_own)
            }
            widths: list[int] = []

            def together() -> Tensor:
                parts = [query(self.values), *(other(self.own) for other in others.values())]
                widths[:] = [part.shape[1] for part in parts]
                return torch.cat(parts, dim=1)

            rows = self.computed(together).tolist()
            ends = itertools.pairwise(itertools.accumulate(widths, initial=0))
            self.results[key], *rest = ([row[start:end] for row in rows] for start, end in ends)
            self.own_results.update(zip(others, rest, strict=True))
        found: list[list[float]] = self.results[key]
        return found


class DeviceRow:
    def __init__(self, rows: _Rows, row: int) -> None:
        self._rows, self._row = rows, row

    def __len__(self) -> int:
        return self._rows.values.shape[1]

    def take(self, tokens: TokenArray) -> FloatArray:
        known = self._rows.results.get(("logits", self._row), {})
        if known.keys() >= set(tokens.tolist()):
            return np.array([known[token] for token in tokens.tolist()], np.float32)
        return self._rows.values[self._row, self._moved(tokens)].cpu().numpy()

    def passed_on(self, tokens: TokenArray, substitutes: TokenArray) -> "DeviceRow":
        def raised(row: Tensor) -> Tensor:
            return row.scatter_reduce(0, self._moved(substitutes), row[self._moved(tokens)], "amax")

        return self._alone(raised)

    def only(self, allowed: NDArray[np.bool_]) -> "DeviceRow":
        """A grammar is on the host, and knows only this row's tokens. So each row costs a read."""
        return self._alone(lambda row: row.masked_fill(~self._moved(allowed), -torch.inf))

    def adjusted(self, by: Adjustments) -> "DeviceRow":
        """The rows below this one are adjusted too, as if the guesses on the way were accepted."""
        depth = len(self._rows.lines[self._row])

        def adjust(values: Tensor) -> Tensor:
            return sampling.adjusted(values, by, [line[depth:] for line in self._rows.lines])

        return DeviceRow(self._rows.changed(("adjusted", by, by.length - depth), adjust), self._row)

    def cut(self, temperature: float, top_k: int, top_p: float, min_p: float) -> "DeviceRow":
        if top_p == 1 and not min_p and not 0 < top_k < len(self):
            return self
        options = temperature, top_k, top_p, min_p
        kept = self._rows.changed(("cut", options), lambda values: sampling.cut(values, *options))
        return DeviceRow(kept, self._row)

    def best(
        self, count: int, noise: Noise = (0.0, 0, 0), ids: NDArray[np.int32] | None = None
    ) -> list[tuple[int, float]]:
        rows, (temperature, seed, position) = self._rows, noise
        if not temperature and ids is None and rows.is_own:
            found = rows.read(("top", count), functools.partial(_top, count), recurs=True)
        else:
            start = position - len(rows.lines[self._row]) if temperature else 0

            def noisy_top(values: Tensor) -> Tensor:
                scores = values if ids is None else values[:, : len(ids)]
                if temperature:
                    every = torch.arange(scores.shape[1], device=scores.device)
                    tokens = every if ids is None else self._moved(ids).long()
                    positions = [start + len(line) for line in rows.lines]
                    scores = scores + temperature * sampling.gumbel(seed, positions, tokens)
                return _top(count, scores, rows.own)

            key = ("noisy", count, temperature, seed, start, None if ids is None else ids.tobytes())
            found = rows.read(key, noisy_top)
        tokens, scores, own_logits = np.reshape(found[self._row], (3, -1)).tolist()
        # A pick's logprob needs its own logit.
        rows.own_results.setdefault(("logits", self._row), {})[tokens[0]] = own_logits[0]
        pairs = ((int(token), score) for token, score in zip(tokens, scores, strict=True))
        return sorted((p for p in pairs if p[1] > -np.inf), key=lambda p: (-p[1], p[0]))

    def log_total(self) -> float:
        return self._rows.read("total", _log_totals, recurs=True)[self._row][0]

    def _alone(self, change: Callable[[Tensor], Tensor]) -> "DeviceRow":
        values = self._rows.computed(lambda: change(self._rows.values[self._row]))
        return DeviceRow(_Rows(values[None], [()], Reader()), 0)

    def _moved(self, array: NDArray[np.generic]) -> Tensor:
        return sampling.moved(array, self._rows.values)


def _top(count: int, scores: Tensor, own: Tensor | None = None) -> Tensor:
    """Return the best tokens, their scores and the model's own logits. float32 holds any id."""
    best, tokens = sampling.top(scores, count)
    return torch.cat([tokens.float(), best, best if own is None else own.gather(1, tokens)], dim=1)


def _log_totals(values: Tensor) -> Tensor:
    return values.logsumexp(1, keepdim=True)

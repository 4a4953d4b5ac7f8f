"""Sampling's arithmetic on a GPU, so that logits stay there. `sampling/logits.py` is its twin.

Waiting for the device costs more than this arithmetic does. So whatever is asked of one row is
computed for all the rows of its pass, and the other rows' answers are there when they are asked.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.sampling.logits import FloatArray, Noise, TokenArray

T = TypeVar("T")

_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_NOISE_BITS = 40
_MOST_TOGETHER = 80  # rows; a longer pass would take too much memory for rows that nobody asks for


def device_rows(values: Tensor, depths: Sequence[int]) -> list["DeviceRow"]:
    """`depths` are the rows' positions in the text, counted from anywhere."""
    rows = []
    for first in range(0, len(depths), _MOST_TOGETHER):
        part = slice(first, first + _MOST_TOGETHER)
        together = _Rows(values[part], depths[part])
        rows += [DeviceRow(together, row) for row in range(len(depths[part]))]
    return rows


class _Rows:
    def __init__(self, values: Tensor, depths: Sequence[int]) -> None:
        self.values = values  # (rows, vocab), float32
        self.depths = depths
        self._results: dict[Hashable, Any] = {}

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._results:
            self._results[key] = compute()
        result: T = self._results[key]
        return result


class DeviceRow:
    def __init__(self, rows: _Rows, row: int) -> None:
        self._rows, self._row = rows, row

    def __len__(self) -> int:
        return self._rows.values.shape[1]

    def take(self, tokens: TokenArray) -> FloatArray:
        return self._alone()[0, self._moved(tokens)].cpu().numpy()

    def edited(self, tokens: TokenArray, values: FloatArray) -> "DeviceRow":
        changed = self._alone().index_copy(1, self._moved(tokens), self._moved(values)[None])
        return DeviceRow(_Rows(changed, [0]), 0)

    def only(self, allowed: NDArray[np.bool_]) -> "DeviceRow":
        return DeviceRow(
            _Rows(self._alone().masked_fill(~self._moved(allowed), -torch.inf), [0]), 0
        )

    def cut(self, temperature: float, top_k: int, top_p: float, min_p: float) -> "DeviceRow":
        if top_p == 1 and not min_p and not 0 < top_k < len(self):
            return self
        rows, options = self._rows, (temperature, top_k, top_p, min_p)
        kept = rows.once(("cut", options), lambda: _Rows(_cut(rows.values, *options), rows.depths))
        return DeviceRow(kept, self._row)

    def best(
        self, count: int, noise: Noise = (0.0, 0, 0), ids: NDArray[np.int32] | None = None
    ) -> list[tuple[int, float]]:
        rows, (temperature, seed, position) = self._rows, noise
        start = position - rows.depths[self._row] if temperature else 0

        def ranked() -> list[list[list[float]]]:
            scores = rows.values if ids is None else rows.values[:, : len(ids)]
            scores = scores.masked_fill(scores.isnan(), -torch.inf)
            if temperature:
                own = torch.arange(scores.shape[1], device=scores.device)
                streams = np.array([_stream(seed, start + depth) for depth in rows.depths])
                tokens = own if ids is None else self._moved(ids).long()
                scores = scores + temperature * _gumbel(self._moved(streams), tokens)
            # Of equal scores `max` takes the first, which `topk` does not promise.
            most = min(count, scores.shape[1])
            top = scores.max(dim=1, keepdim=True) if count == 1 else scores.topk(most)
            return torch.stack([top.indices.double(), top.values.double()], dim=2).tolist()

        key = ("best", count, temperature, seed, start, None if ids is None else ids.tobytes())
        pairs = ((int(token), score) for token, score in rows.once(key, ranked)[self._row])
        return sorted((p for p in pairs if p[1] > -np.inf), key=lambda p: (-p[1], p[0]))

    def log_total(self) -> float:
        totals: list[float] = self._rows.once(
            "total", lambda: self._rows.values.logsumexp(1).tolist()
        )
        return totals[self._row]

    def _alone(self) -> Tensor:
        return self._rows.values[self._row : self._row + 1]

    def _moved(self, array: NDArray[np.generic]) -> Tensor:
        return torch.tensor(array).to(self._rows.values.device, non_blocking=True)


def _cut(values: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    ordered = values.sort(descending=True).values
    floor = ordered[:, min(top_k or values.shape[1], values.shape[1]) - 1, None]
    ordered = ordered.masked_fill(ordered < floor, -torch.inf)
    weights = ((ordered - ordered[:, :1]) / max(temperature, 1e-30)).exp()
    kept = weights >= min_p
    if top_p < 1:
        kept &= weights.cumsum(1) - weights < top_p * weights.sum(1, keepdim=True)
    last = (kept.sum(1, keepdim=True) - 1).clamp(min=0)
    return values.masked_fill(values < torch.maximum(floor, ordered.gather(1, last)), -torch.inf)


def _stream(seed: int, position: int) -> int:
    def mix(x: int) -> int:
        x %= 2**64
        x = (x ^ x >> 30) * _FIRST % 2**64
        x = (x ^ x >> 27) * _SECOND % 2**64
        return x ^ x >> 31

    return _signed(mix(mix(seed + _GOLDEN) + position * _GOLDEN))


def _gumbel(streams: Tensor, tokens: Tensor) -> Tensor:
    """The noise of `csrc/ops/ranking.cpp`, in signed integers that wrap, and in float32."""
    bits = _shifted(_mix(tokens * _signed(_GOLDEN) + streams[:, None]), 64 - _NOISE_BITS)
    # The noise is large where the uniform number nears 1, so its distance from 1 is what is kept.
    gap = (((1 << _NOISE_BITS) - bits).float() - 0.5) / (1 << _NOISE_BITS)
    return -(-(-gap.clamp(max=1 - 2**-24)).log1p()).log()


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shifted(x, 30)) * _signed(_FIRST)
    x = (x ^ _shifted(x, 27)) * _signed(_SECOND)
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << 64 - bits) - 1)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63

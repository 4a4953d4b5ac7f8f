"""Sampling's arithmetic on a GPU, so that logits stay there. `sampling/logits.py` is its twin."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.sampling.logits import FloatArray, Noise, TokenArray

_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_NOISE_BITS = 40


class DeviceRow:
    def __init__(self, values: Tensor) -> None:
        self.values = values  # (vocab,), float32

    def __len__(self) -> int:
        return len(self.values)

    def take(self, tokens: TokenArray) -> FloatArray:
        return self.values[self._moved(tokens)].cpu().numpy()

    def edited(self, tokens: TokenArray, values: FloatArray) -> "DeviceRow":
        return DeviceRow(self.values.index_put((self._moved(tokens),), self._moved(values)))

    def only(self, allowed: NDArray[np.bool_]) -> "DeviceRow":
        return self._without(~self._moved(allowed))

    def cut(self, temperature: float, top_k: int, top_p: float, min_p: float) -> "DeviceRow":
        if top_p == 1 and not min_p and not 0 < top_k < len(self):
            return self
        floor = self.values.topk(min(top_k or len(self), len(self))).values[-1]
        ordered = self._without(self.values < floor).values.sort(descending=True).values
        weights = ((ordered - ordered[0]) / max(temperature, 1e-30)).exp()
        kept = weights >= min_p
        if top_p < 1:
            kept &= weights.cumsum(0) - weights < top_p * weights.sum()
        floor = torch.maximum(floor, ordered[(kept.sum() - 1).clamp(min=0)])
        return self._without(self.values < floor)

    def best(
        self, count: int, noise: Noise = (0.0, 0, 0), ids: NDArray[np.int32] | None = None
    ) -> list[tuple[int, float]]:
        temperature, seed, position = noise
        scores = self.values if ids is None else self.values[: len(ids)]
        scores = scores.masked_fill(scores.isnan(), -torch.inf)
        if temperature:
            own = torch.arange(len(scores), device=scores.device)
            tokens = own if ids is None else self._moved(ids).long()
            scores = scores + temperature * _gumbel(seed, position, tokens)
        # Of equal scores `max` takes the first, which `topk` does not promise.
        top = (
            scores.max(dim=0, keepdim=True) if count == 1 else scores.topk(min(count, len(scores)))
        )
        pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        return sorted((p for p in pairs if p[1] > -np.inf), key=lambda p: (-p[1], p[0]))

    def log_total(self) -> float:
        return float(self.values.logsumexp(0))

    def _without(self, tokens: Tensor) -> "DeviceRow":
        return DeviceRow(self.values.masked_fill(tokens, -torch.inf))

    def _moved(self, array: NDArray[np.generic]) -> Tensor:
        return torch.tensor(array, device=self.values.device)


def _gumbel(seed: int, position: int, tokens: Tensor) -> Tensor:
    """The noise of `csrc/ops/ranking.cpp`, in signed integers that wrap, and in float32."""
    stream = _mix(_mix(torch.tensor(_signed(seed + _GOLDEN))) + _signed(position * _GOLDEN))
    bits = _shifted(_mix(tokens * _signed(_GOLDEN) + int(stream)), 64 - _NOISE_BITS)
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

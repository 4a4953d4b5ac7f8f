"""The arithmetic of sampling, for all rows of a pass at once. `sampling/logits.py` is its twin.

Nothing here waits for the device. Logits are (rows, vocab), in float32.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from outrider.sampling.adjustments import Adjustments

_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_NOISE_BITS = 40


def moved(array: ArrayLike, to: Tensor) -> Tensor:
    """Only CUDA takes its copy before it returns. MPS may read the array after it is freed."""
    return torch.tensor(np.asarray(array)).to(to.device, non_blocking=to.is_cuda)


def adjusted(logits: Tensor, by: Adjustments, further: Sequence[Sequence[int]]) -> Tensor:
    """`further` has, for each row, the guesses that would join the history before it is sampled."""
    values = logits.clone()
    if len(by.biased):
        values[:, moved(by.biased, values)] += moved(by.bias, values)
    if by.repetition != 1 or by.presence or by.frequency:
        counts = _counts(by, further, values)
        if by.repetition != 1:
            seen = _repeated(by, further, counts)
            scaled = torch.where(values < 0, values * by.repetition, values / by.repetition)
            values = torch.where(seen, scaled, values)
        values -= (counts * by.frequency + by.presence) * (counts > 0)
    if by.length < by.min_tokens:
        ends = moved(by.end_tokens, values)
        too_short = moved([[by.length + len(tokens) < by.min_tokens] for tokens in further], values)
        values[:, ends] = values[:, ends].masked_fill(too_short, -torch.inf)
    return values


def _repeated(by: Adjustments, further: Sequence[Sequence[int]], counts: Tensor) -> Tensor:
    """Tell, for each row and token, whether the repetition penalty applies."""
    if by.window is None:
        return (counts > 0).index_fill_(1, moved(np.fromiter(by.repeated(), np.intp), counts), True)
    width = counts.shape[1]
    places = [row * width + t for row, tokens in enumerate(further) for t in by.repeated(tokens)]
    seen = torch.zeros_like(counts, dtype=torch.bool)
    seen.view(-1).index_fill_(0, moved(np.array(places, np.intp), counts), True)
    return seen


def _counts(by: Adjustments, further: Sequence[Sequence[int]], like: Tensor) -> Tensor:
    """Return how often each row's answer holds each token."""
    counts = torch.zeros_like(like)
    written = moved(np.fromiter(by.written, np.intp), like)
    counts[:, written] = moved(np.fromiter(by.written.values(), np.float32), like)
    width = like.shape[1]
    places = [row * width + token for row, tokens in enumerate(further) for token in tokens]
    ones = like.new_ones(len(places))
    counts.view(-1).index_add_(0, moved(np.array(places, np.intp), like), ones)
    return counts


def cut(values: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    ordered = values.sort(descending=True).values
    floor = ordered[:, min(top_k or values.shape[1], values.shape[1]) - 1, None]
    ordered = ordered.masked_fill(ordered < floor, -torch.inf)
    weights = ((ordered - ordered[:, :1]) / max(temperature, 1e-30)).exp()
    kept = weights >= min_p
    if top_p < 1:
        kept &= weights.cumsum(1) - weights < top_p * weights.sum(1, keepdim=True)
    last = (kept.sum(1, keepdim=True) - 1).clamp(min=0)
    return values.masked_fill(values < torch.maximum(floor, ordered.gather(1, last)), -torch.inf)


def gumbel(seed: int, positions: Sequence[int], tokens: Tensor) -> Tensor:
    """The noise of `csrc/ops/ranking.cpp`, in signed integers that wrap, and in float32."""
    streams = moved([_stream(seed, position) for position in positions], tokens)
    bits = _shifted(_mix(tokens * _signed(_GOLDEN) + streams[:, None]), 64 - _NOISE_BITS)
    # The noise is large where the uniform number nears 1, so its distance from 1 is what is kept.
    gap = (((1 << _NOISE_BITS) - bits).float() - 0.5) / (1 << _NOISE_BITS)
    return -(-(-gap.clamp(max=1 - 2**-24)).log1p()).log()


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each row's best scores, and their places."""
    scores = scores.masked_fill(scores.isnan(), -torch.inf)
    if count == 1:  # of equal scores `max` takes the first, which `topk` does not promise
        return scores.max(dim=1, keepdim=True)
    return scores.topk(min(count, scores.shape[1]))


def _stream(seed: int, position: int) -> int:
    def mix(x: int) -> int:
        x %= 2**64
        x = (x ^ x >> 30) * _FIRST % 2**64
        x = (x ^ x >> 27) * _SECOND % 2**64
        return x ^ x >> 31

    return _signed(mix(mix(seed + _GOLDEN) + position * _GOLDEN))


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shifted(x, 30)) * _signed(_FIRST)
    x = (x ^ _shifted(x, 27)) * _signed(_SECOND)
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << 64 - bits) - 1)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63

"""Picking a token: a pure function of the logits, the history, the seed and the position.

The pick is argmax(logits / temperature + Gumbel noise), which is an exact sample. The noise comes
from a hash of (seed, position, token), so no guess, neighbour or thread can change it.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outrider import _core
from outrider.decoding.sampling import Sampling
from outrider.errors import OutriderError

FloatArray = NDArray[np.float32]


@dataclass(frozen=True)
class Logprob:
    """The target's own log-probability of a token, before any option has touched the logits."""

    token: int
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position, best first


class Sampler:
    """Picks one sequence's tokens in order, and keeps the history that penalties need."""

    def __init__(
        self, options: Sampling, seed: int, prompt: Sequence[int], end_tokens: Collection[int]
    ) -> None:
        self._options = options
        self._seed = seed
        self._start = self._position = len(prompt)
        self._end_tokens = list(end_tokens)
        self._seen = set(prompt)
        self._written: Counter[int] = Counter()
        bias = options.logit_bias or {}
        self._biased = np.fromiter(bias, np.intp)
        self._bias = np.fromiter(bias.values(), np.float32)

    def pick(self, logits: FloatArray) -> int:
        temperature = self._options.temperature or 0.0
        best = _core.rank(self.process(logits), 1, temperature, self._seed, self._position)
        if not best:
            raise OutriderError("No token can follow: all are forbidden, or the logits are NaN.")
        token = best[0][0]
        self._position += 1
        self._seen.add(token)
        self._written[token] += 1
        return token

    def process(self, logits: FloatArray) -> FloatArray:
        """Apply every option but the temperature. A token that is ruled out gets -inf."""
        options, logits = self._options, logits.copy()  # (vocab,)
        logits[self._biased] += self._bias
        if (penalty := options.repetition_penalty or 1) != 1:
            seen = np.fromiter(self._seen, np.intp)
            scores = logits[seen]
            logits[seen] = np.where(scores < 0, scores * penalty, scores / penalty)
        if options.presence_penalty or options.frequency_penalty:
            counts = np.fromiter(self._written.values(), np.float32)
            costs = counts * (options.frequency_penalty or 0) + (options.presence_penalty or 0)
            logits[np.fromiter(self._written, np.intp)] -= costs
        if self._position - self._start < (options.min_tokens or 0):
            logits[self._end_tokens] = -np.inf
        if options.temperature and (floor := _floor(logits, options)) > -np.inf:
            np.putmask(logits, logits < floor, -np.inf)
        return logits


def _floor(logits: FloatArray, options: Sampling) -> float:
    """Return the lowest logit that top-k, top-p and min-p keep. Ties stay or go together."""
    floor, top_p = -np.inf, 1.0 if options.top_p is None else options.top_p
    if options.top_k and options.top_k < len(logits):
        floor = float(np.partition(logits, -options.top_k)[-options.top_k])
        logits = logits[logits >= floor]
    if (top_p == 1 and not options.min_p) or not len(logits):
        return floor
    scale = 1 / max(options.temperature or 0, 1e-30)
    weights, _ = _core.exponentiate(logits, scale)  # the likeliest token weighs 1
    if top_p < 1:
        # Whole numbers add up to the same total in any order, and so on any machine.
        units = (weights * 2.0**38).astype(np.int64)
        total = int(units.sum())
        # All the tokens below this weight together miss the nucleus, so they need no sorting.
        heavy = np.flatnonzero(units >= (1 - top_p) * total / len(units) / 2)
        heavy = heavy[np.argsort(-logits[heavy])]
        last = int(np.searchsorted(np.cumsum(units[heavy]), top_p * total))
        floor = float(logits[heavy[min(last, len(heavy) - 1)]])
    if options.min_p:
        floor = max(floor, float(logits[weights >= options.min_p].min(initial=logits.max())))
    return floor


def logprob_of(logits: FloatArray, token: int, alternatives: int) -> Logprob:
    _, log_total = _core.exponentiate(logits, 1.0)
    best = _core.rank(logits, alternatives) if alternatives else []
    top = tuple(Logprob(other, logit - log_total) for other, logit in best)
    return Logprob(token, float(logits[token]) - log_total, top)

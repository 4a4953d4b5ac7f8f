"""Picking a token: a pure function of the logits, the history, the seed and the position.

The pick is argmax(logits / temperature + Gumbel noise), which is an exact sample. The noise comes
from a hash of (seed, position, token), so no guess, neighbour or thread can change it.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from outrider import _core
from outrider.errors import OutriderError
from outrider.sampling.logits import FloatArray, Row, as_row
from outrider.sampling.options import Sampling


class Grammar(Protocol):
    """The form that an answer is held to. A path is guessed tokens after the committed ones."""

    def allowed(self, path: tuple[int, ...]) -> NDArray[np.bool_]:
        """Tell, for each token, whether it may follow."""

    def forced(self, path: tuple[int, ...]) -> int | None:
        """Return the usual first token of any text that must follow."""

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True)
class Logprob:
    """The target's own log-probability of a token, before any option has touched the logits."""

    token: int
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position, best first


class Sampler:
    """Picks one sequence's tokens in order, and keeps the history that penalties need."""

    def __init__(
        self,
        options: Sampling,
        seed: int,
        prompt: Sequence[int],
        end_tokens: Collection[int],
        grammar: Grammar | None = None,
        pool: _core.Pool | None = None,
    ) -> None:
        self._pool = pool
        self._options = options
        self._seed = seed
        self._start = self._position = len(prompt)
        self._end_tokens = np.fromiter(end_tokens, np.intp)
        self._grammar = grammar
        self._seen = set(prompt)
        self._written: Counter[int] = Counter()
        bias = options.logit_bias or {}
        self._biased = np.fromiter(bias, np.intp)
        self._bias = np.fromiter(bias.values(), np.float32)

    def pick(self, logits: FloatArray | Row) -> int:
        noise = (self._options.temperature or 0.0, self._seed, self._position)
        best = self.process(as_row(logits, self._pool)).best(1, noise)
        if not best:
            raise OutriderError("No token can follow: all are forbidden, or the logits are NaN.")
        token = best[0][0]
        self._position += 1
        self._seen.add(token)
        self._written[token] += 1
        if self._grammar:
            self._grammar.advance(token)
        return token

    def process(self, row: Row) -> Row:
        """Apply every option but the temperature. A token that is ruled out gets -inf."""
        options = self._options
        if options.logit_bias:
            row = row.edited(self._biased, row.take(self._biased) + self._bias)
        if (penalty := options.repetition_penalty or 1) != 1:
            seen = np.fromiter(self._seen, np.intp)
            scores = row.take(seen)
            row = row.edited(seen, np.where(scores < 0, scores * penalty, scores / penalty))
        if options.presence_penalty or options.frequency_penalty:
            written = np.fromiter(self._written, np.intp)
            counts = np.fromiter(self._written.values(), np.float32)
            costs = counts * (options.frequency_penalty or 0) + (options.presence_penalty or 0)
            row = row.edited(written, row.take(written) - costs)
        if self._position - self._start < (options.min_tokens or 0) and self._can_go_on():
            row = row.edited(self._end_tokens, np.full(len(self._end_tokens), -np.inf, np.float32))
        if self._grammar:
            row = row.only(self._grammar.allowed(()))
        if options.temperature:
            top_p = 1.0 if options.top_p is None else options.top_p
            row = row.cut(options.temperature, options.top_k or 0, top_p, options.min_p or 0.0)
        return row

    def _can_go_on(self) -> bool:
        """A complete answer ends, however few tokens it has, if its format allows nothing more."""
        if self._grammar is None:
            return True
        allowed = self._grammar.allowed(())
        return bool(allowed.sum() > allowed[self._end_tokens].sum())


def logprob_of(logits: FloatArray | Row, token: int, alternatives: int) -> Logprob:
    row = as_row(logits)
    log_total = row.log_total()
    best = row.best(alternatives) if alternatives else []
    top = tuple(Logprob(other, logit - log_total) for other, logit in best)
    return Logprob(token, float(row.take(np.array([token]))[0]) - log_total, top)

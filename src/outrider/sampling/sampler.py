"""Picking a token: a pure function of the logits, the history, the seed and the position.

The pick is argmax(logits / temperature + Gumbel noise), which is an exact sample. The noise comes
from a hash of (seed, position, token), so no guess, neighbour or thread can change it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from outrider import _core
from outrider.errors import OutriderError
from outrider.sampling.adjustments import Adjustments
from outrider.sampling.logits import FloatArray, Row, TokenArray, as_row
from outrider.sampling.options import Sampling


class Grammar(Protocol):
    """The form that an answer is held to. A path is guessed tokens after the committed ones."""

    def allowed(self, path: tuple[int, ...]) -> NDArray[np.bool_]:
        """Tell, for each token, whether it may follow."""

    def substitutes(self) -> tuple[TokenArray, TokenArray] | None:
        """Return any tokens that may not come next but have an allowed equivalent, and those."""

    def forced(self, path: tuple[int, ...]) -> int | None:
        """Return the usual first token of any text that must follow."""

    def advance(self, token: int) -> None: ...


class Steering(Protocol):
    """Sees each pick, and may ask for another token. It is heeded where the grammar allows that."""

    def instead_of(self, token: int) -> int: ...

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
        steering: Steering | None = None,
    ) -> None:
        self._pool, self._steering = pool, steering
        self.options, self.end_tokens = options, end_tokens
        self._seed = seed
        self._start = len(prompt)
        self._grammar = grammar
        # Under a grammar, `_allowed` holds the answer to its least length.
        min_tokens = 0 if grammar else options.min_tokens or 0
        self._adjustments = Adjustments(options, prompt, end_tokens, min_tokens)

    def pick(self, logits: FloatArray | Row) -> int:
        position = self._start + self._adjustments.length
        noise = (self.options.temperature or 0.0, self._seed, position)
        best = self.process(as_row(logits, self._pool)).best(1, noise)
        if not best:
            raise OutriderError("No token can follow: all are forbidden, or the logits are NaN.")
        token = best[0][0]
        if self._steering:
            wanted = self._steering.instead_of(token)
            token = token if self._grammar and not self._grammar.allowed(())[wanted] else wanted
            self._steering.advance(token)
        self._adjustments.note(token)
        if self._grammar:
            self._grammar.advance(token)
        return token

    def process(self, row: Row) -> Row:
        """Apply every option but the temperature. A token that is ruled out gets -inf."""
        options = self.options
        if self._grammar and (substitutes := self._grammar.substitutes()):
            row = row.passed_on(*substitutes)
        if self._adjustments.change_anything:
            row = row.adjusted(self._adjustments)
        if self._grammar:
            row = row.only(self._allowed(self._grammar))
        if options.temperature:
            top_p = 1.0 if options.top_p is None else options.top_p
            row = row.cut(options.temperature, options.top_k or 0, top_p, options.min_p or 0.0)
        return row

    def _allowed(self, grammar: Grammar) -> NDArray[np.bool_]:
        """A complete answer ends, however few tokens it has, if its format allows nothing more."""
        allowed = grammar.allowed(())
        if self._adjustments.length >= (self.options.min_tokens or 0):
            return allowed
        going_on = allowed.copy()
        going_on[self._adjustments.end_tokens] = False
        return going_on if going_on.any() else allowed


def logprob_of(logits: FloatArray | Row, token: int, alternatives: int) -> Logprob:
    row = as_row(logits)
    log_total = row.log_total()
    best = row.best(alternatives) if alternatives else []
    top = tuple(Logprob(other, logit - log_total) for other, logit in best)
    return Logprob(token, float(row.take(np.array([token]))[0]) - log_total, top)

"""From a drafter's logits to its guesses."""

import math

import numpy as np
from numpy.typing import NDArray

from outrider.sampling.logits import FloatArray, Row, as_row
from outrider.speculation.drafter import Ask, Guess

_WIDTH = 4  # guesses after one node
_SHARPNESS = 1.4  # the target's pick is a drafter's top token more often than the drafter says


def ranked(
    logits: FloatArray | Row | None, ask: Ask, ids: NDArray[np.int32] | None, ahead: int = 0
) -> list[Guess]:
    """Rank the logits under the noise that the target will add to the tokens in `ids`.

    The guesses are places among the logits. A negative id is a token that the target lacks.
    """
    if logits is None:
        return []
    text, row = ask.text, as_row(logits)
    if text.grammar and not ahead:
        allowed = text.grammar.allowed(ask.path)
        if ids is not None:
            known = np.where(ids < 0, True, allowed[np.maximum(ids, 0)])
            allowed = np.pad(known, (0, len(row) - len(ids)))
        row = row.only(allowed)
    position = len(text.tokens) + len(ask.path) + ahead
    best = row.best(8, (text.temperature, text.seed, position), ids)
    weights = [math.exp((value - best[0][1]) * _SHARPNESS) for _, value in best]
    total = sum(weights)
    shares = [Guess(place, w / total) for (place, _), w in zip(best, weights, strict=True)]
    return [guess for guess in shares[:_WIDTH] if guess.confidence > 0.02]


def top_guesses(
    logits: FloatArray | Row | None, ask: Ask, ids: NDArray[np.int32] | None, source: str = ""
) -> list[Guess]:
    """Guess from logits for the target's tokens `ids`, or for all of them."""
    return [
        Guess(place if ids is None else int(ids[place]), share, source)
        for place, share, _ in ranked(logits, ask, ids)
    ]

"""`recycle`: guess what the target ranked highest the last time that it read this token.

A pass computes a whole distribution for every row, rejected or not, and decoding uses one token of
it. The rest is kept here (Luo et al., arXiv 2408.08696).
"""

import math

from outrider.drafters.protocol import Drafter, Target
from outrider.drafters.salted import Salted
from outrider.errors import whole_number
from outrider.speculation.drafter import Guess, Review, Text

_KEPT = 0.5  # the weight of what was known of a token, when the target reads it again
_DOUBT = 0.6  # one token is little context, and one sighting little evidence


class Recycle(Drafter):
    """Keeps the top successors of every token that the target has read.

    Args:
        successors: How many to keep for each token, from 1 to 8.
    """

    name = "recycle"

    def __init__(self, *, successors: int = 4) -> None:
        self.successors = whole_number("recycle's successors", successors, 1, 8)
        self._tables: Salted[dict[int, dict[int, float]]] = Salted(lambda _: {})

    def load(self, target: Target) -> None:
        target.host_for(self)  # another engine does not show its logits

    def guess(self, text: Text, path: tuple[int, ...]) -> list[Guess]:
        known = self._tables[text.salt].get((path or text.tokens)[-1], {})
        return [Guess(token, weight * (1 - _KEPT) * _DOUBT) for token, weight in known.items()]

    def review(self, text: Text, review: Review) -> None:
        table = self._tables[text.salt]
        for token, row in reversed(review):  # the likelier rows have the last word
            best = row.best(self.successors)
            odds = {successor: math.exp(logit - best[0][1]) for successor, logit in best}
            total = sum(odds.values())
            weights = {other: _KEPT * weight for other, weight in table.get(token, {}).items()}
            for successor, odd in odds.items():
                weights[successor] = weights.get(successor, 0.0) + odd / total
            table[token] = dict(sorted(weights.items(), key=lambda w: -w[1])[: self.successors])

    def is_from_memory(self, source: str) -> bool:
        return True

    def forget(self) -> None:
        self._tables.clear()

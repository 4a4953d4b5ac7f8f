"""Which guesses get a row: those that are worth its time, or else a fixed number."""

import heapq
import itertools
from collections.abc import Sequence
from operator import attrgetter
from typing import Protocol

from outrider.speculation.planner.costs import smoothed_steps
from outrider.speculation.tree import Node, Tree


class Prices(Protocol):
    @property
    def rate(self) -> float:
        """The tokens that one second is worth."""

    def bars(self, trees: Sequence[Tree]) -> list[float]:
        """Return, for each tree, the reach above which one more guess would get a row."""

    def choose(self, trees: Sequence[Tree]) -> set[Node]: ...


class MeasuredPrices:
    """All sequences bid for the rows of one pass, and each row costs `rate` times its time."""

    def __init__(self, rate: float, seconds: list[float], branching: bool) -> None:
        self._branching = branching
        self.rate = rate
        self._totals = [rate * (cost - seconds[0]) for cost in seconds]  # by number of guesses
        self._steps = smoothed_steps(self._totals)

    def bars(self, trees: Sequence[Tree]) -> list[float]:
        taken, weakest = 0, 1.0
        for node in _likeliest(trees, len(self._steps), self._branching):
            if node.reach <= self._steps[taken]:
                break
            taken, weakest = taken + 1, node.reach
        # The other trees are bidding too, so a new guess can expect a later, dearer row.
        added = self._steps[min(taken + len(trees) // 2, len(self._steps) - 1)]
        return [min(added, weakest)] * len(trees)  # it may add a row, or take the weakest one's

    def choose(self, trees: Sequence[Tree]) -> set[Node]:
        # The curve has steps, so whole sizes are compared.
        nodes = _likeliest(trees, len(self._steps), self._branching)
        gains = itertools.accumulate((node.reach for node in nodes), initial=0.0)
        surplus = [gain - price for gain, price in zip(gains, self._totals, strict=False)]
        return set(nodes[: surplus.index(max(surplus))])


class FixedCount:
    """Each tree gets up to `count` guesses, whatever they cost."""

    rate = 0.0

    def __init__(self, count: int, branching: bool) -> None:
        self._branching = branching
        self._count = count

    def bars(self, trees: Sequence[Tree]) -> list[float]:
        chosen = [_likeliest([tree], self._count, self._branching) for tree in trees]
        return [nodes[-1].reach if len(nodes) == self._count else 0.0 for nodes in chosen]

    def choose(self, trees: Sequence[Tree]) -> set[Node]:
        return {node for tree in trees for node in _likeliest([tree], self._count, self._branching)}


def _likeliest(trees: Sequence[Tree], count: int, branching: bool) -> list[Node]:
    """A child's reach is below its parent's, so these always form trees."""
    guesses = [node for tree in trees for node in tree.candidates(branching)]
    return heapq.nlargest(count, guesses, key=attrgetter("reach"))

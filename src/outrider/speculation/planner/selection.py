"""Choosing the tree's size: which guesses get a row in the verify pass."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Protocol

from outrider.speculation.planner.averages import ascending
from outrider.speculation.tree import Node, Tree

# Given the tokens that each number of guesses loses against the best number, it may pick another.
SizeTrial = Callable[[list[float]], int | None]


class Selection(Protocol):
    rate: float  # the tokens that one second is worth
    most: int  # guesses that one tree could get
    surplus: float  # the tokens that the last choice should gain, less the price of its rows

    def row_price(self, number: int) -> float:
        """Return the least reach that repays the row of a pass's guess with this number, from 0."""

    def thresholds(self, trees: Sequence[Tree]) -> list[float]:
        """Return, for each tree, the reach above which one more guess would get a row."""

    def choose(self, trees: Sequence[Tree]) -> set[Node]: ...


class ByCost:
    """The likeliest guesses of all sequences, as many as most exceed the price of their rows."""

    def __init__(
        self, rate: float, seconds: list[float], branching: bool, trial: SizeTrial | None = None
    ) -> None:
        """`seconds` is the pass's time with 0, 1, 2 and more guesses."""
        self.rate, self.most = rate, len(seconds) - 1
        self._branching, self._trial, self.surplus = branching, trial, 0.0
        self._prices = [rate * (cost - seconds[0]) for cost in seconds]
        self._row_prices = marginal_costs(self._prices)

    def row_price(self, number: int) -> float:
        return self._row_prices[min(number, self.most - 1)]

    def thresholds(self, trees: Sequence[Tree]) -> list[float]:
        taken, weakest = 0, 1.0
        for node in _likeliest(trees, self.most, self._branching):
            if node.reach <= self._row_prices[taken]:
                break
            taken, weakest = taken + 1, node.reach
        # The other trees are growing too, so a new guess can expect a later, dearer row.
        added = self.row_price(taken + len(trees) // 2)
        full = taken == self.most
        return [weakest if full else min(added, weakest)] * len(trees)  # or it replaces the weakest

    def choose(self, trees: Sequence[Tree]) -> set[Node]:
        # The curve has steps, so whole sizes are compared.
        nodes = _likeliest(trees, self.most, self._branching)
        gains = itertools.accumulate((node.reach for node in nodes), initial=0.0)
        surplus = [gain - price for gain, price in zip(gains, self._prices, strict=False)]
        best = self.surplus = max(surplus)
        tried = self._trial([best - each for each in surplus]) if self._trial and nodes else None
        return set(nodes[: surplus.index(best) if tried is None else tried])


class FixedCount:
    """Each tree gets up to `most` guesses, whatever they cost."""

    def __init__(self, most: int, branching: bool) -> None:
        self.rate, self.most, self.surplus = 0.0, most, 0.0
        self._branching = branching

    def row_price(self, number: int) -> float:
        return 0.0

    def thresholds(self, trees: Sequence[Tree]) -> list[float]:
        chosen = [_likeliest([tree], self.most, self._branching) for tree in trees]
        return [nodes[-1].reach if len(nodes) == self.most else 0.0 for nodes in chosen]

    def choose(self, trees: Sequence[Tree]) -> set[Node]:
        return {node for tree in trees for node in _likeliest([tree], self.most, self._branching)}


def _likeliest(trees: Sequence[Tree], count: int, branching: bool) -> list[Node]:
    """A child's reach is below its parent's, so these always form trees."""
    guesses = [node for tree in trees for node in tree.candidates(branching)]
    return heapq.nlargest(count, guesses, key=attrgetter("reach"))


def marginal_costs(costs: list[float]) -> list[float]:
    """Return what each further row adds, with a jump in cost spread over the rows that it admits.

    These are the slopes of the curve's lower convex hull, so they never fall.
    """
    return ascending((after - before, 1) for before, after in itertools.pairwise(costs))

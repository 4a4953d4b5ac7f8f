"""Two ways of averaging noisy observations."""

from collections.abc import Iterable
from dataclasses import dataclass

from outrider.speculation.planner.constants import SHORT_MEMORY


@dataclass
class RecentRatio:
    """The ratio of two sums, in which older terms count for less."""

    numerator: float = 0.0
    denominator: float = 0.0

    @property
    def value(self) -> float:
        return self.numerator / self.denominator if self.denominator else 0.0

    def add(self, numerator: float, denominator: float) -> None:
        kept = 1 - 1 / SHORT_MEMORY
        self.numerator = self.numerator * kept + numerator
        self.denominator = self.denominator * kept + denominator


def ascending(weighted: Iterable[tuple[float, int]]) -> list[float]:
    """Given (value, weight) pairs, average neighbours until no value is below the one before."""
    pools: list[tuple[float, int, int]] = []  # weighted sum, weight and number of values
    for value, weight in weighted:
        total, count = value * weight, 1
        while pools and pools[-1][0] * weight > total * pools[-1][1]:
            other, other_weight, other_count = pools.pop()
            total, weight, count = total + other, weight + other_weight, count + other_count
        pools.append((total, weight, count))
    return [total / weight for total, weight, count in pools for _ in range(count)]

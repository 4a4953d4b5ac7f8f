"""What a pass costs by its number of rows, measured while the engine works."""

import itertools
from dataclasses import dataclass

import numpy as np

_LARGE_PASS = 32  # rows


@dataclass
class _Knot:
    cost: float  # in seconds, when the level is 1
    samples: int
    expires: int  # after this pass it is forgotten, and so gets another try


class CostCurve:
    """seconds(rows) = level * shape(rows).

    The level follows quickly whatever slows all passes alike: a longer context, or other work on
    the machine. The shape is learned slowly, size by size, so it can have knees and steps.
    """

    def __init__(self) -> None:
        self._level = 1.0
        self._knots: dict[int, _Knot] = {}
        self._passes = 0
        self._row_cost = 0.0  # in a large pass of prefill, when the level is 1
        self._sizes: list[int] = []  # the knots that are still trusted, ascending
        self._costs: list[float] = []

    @property
    def largest(self) -> int:
        return self._sizes[-1] if self._sizes else 0

    def has_timed(self, rows: int) -> bool:
        return _knot_size(rows) in self._knots

    def knows(self, rows: int) -> bool:
        """Tell whether this size has been timed lately enough to be trusted."""
        return _knot_size(rows) in self._sizes

    def seconds(self, rows: int) -> float:
        return self.span(rows, 1)[0]

    def span(self, first: int, count: int) -> list[float]:
        """Estimate `count` sizes from `first` on. Untimed ones look cheap enough to be tried."""
        if not self._sizes:
            return [0.0] * count
        sizes, costs, last = self._sizes, self._costs, first + count
        if last > self.largest:
            half = max(self.largest / 2, sizes[0])
            rise = (costs[-1] - np.interp(half, sizes, costs)) / max(self.largest - half, 1)
            # Once arithmetic fills a pass, a further row costs as much as one of a prompt does.
            busy = min(1.0, 1.15 * self._row_cost * self.largest / costs[-1])
            slope = max(float(rise), costs[-1] / self.largest / 4, self._row_cost * busy**3)
            sizes, costs = [*sizes, last], [*costs, costs[-1] + slope * (last - self.largest)]
        seconds: list[float] = (self._level * np.interp(range(first, last), sizes, costs)).tolist()
        return seconds

    def record_prefill(self, rows: int, seconds: float) -> None:
        if rows >= _LARGE_PASS:
            cost = seconds / rows / self._level
            self._row_cost = min(cost, 1.1 * self._row_cost or cost)  # a spike moves it little

    def record(self, rows: int, seconds: float) -> None:
        size, seconds = _knot_size(rows), max(seconds, 1e-9)
        if size != rows:
            seconds *= self.seconds(size) / self.seconds(rows) if self._sizes else size / rows
        cost = seconds / self._level
        knot = self._knots.setdefault(size, _Knot(cost, 0, 0))
        knot.samples += 1
        if knot.samples <= 2:
            knot.cost = min(knot.cost, cost)  # a disturbance only ever adds time
        elif size not in self._sizes:
            knot.cost = min(cost, (knot.cost + cost) / 2)
        else:
            surprise = min(max(cost / knot.cost, 0.5), 1.5)
            self._level *= surprise**0.3
            knot.cost *= surprise ** max(0.5 / knot.samples, 0.05)
        self._passes += 1
        knot.expires = self._passes + (4 if knot.samples == 1 else 8 << min(knot.samples, 5))

        self._sizes = sorted(size for size, k in self._knots.items() if k.expires > self._passes)
        # More rows never cost less, so a larger size's measurement caps those below it.
        from_largest = (self._knots[size].cost for size in reversed(self._sizes))
        self._costs = list(itertools.accumulate(from_largest, min))[::-1]


def _knot_size(rows: int) -> int:
    """Keep sizes up to 8, and four per doubling beyond, where one row is less than the noise."""
    spare_bits = max(0, rows.bit_length() - 3)
    return rows >> spare_bits << spare_bits


def smoothed_steps(costs: list[float]) -> list[float]:
    """Return what each further row adds, with a step's cost spread over the rows that it admits.

    These are the slopes of the curve's lower convex hull, so they never fall.
    """
    runs: list[tuple[float, int]] = []  # (added cost, rows)
    for before, after in itertools.pairwise(costs):
        added, rows = after - before, 1
        while runs and runs[-1][0] * rows > added * runs[-1][1]:
            earlier = runs.pop()
            added, rows = added + earlier[0], rows + earlier[1]
        runs.append((added, rows))
    return [added / rows for added, rows in runs for _ in range(rows)]

"""What a pass or a drafter's call costs, by rows and context, measured while the engine works."""

import bisect
import copy
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

from outrider.speculation.planner.averages import ascending
from outrider.speculation.planner.constants import (
    LARGE_PASS,
    LEVEL_PACE,
    OUTLIER,
    PRIOR_WEIGHT,
    SHORT_CONTEXT,
    SHORT_MEMORY,
    SIZE_BITS,
    SMOOTHING_PERIOD,
)

Clock = Callable[[], float]


@dataclass
class Timing:
    """A mean of timings that an outlier hardly moves."""

    seconds: float = 0.0
    samples: int = 0

    @property
    def trusted(self) -> bool:
        return self.samples >= 2  # the first may have been cold or disturbed

    def record(self, seconds: float) -> None:
        self.samples += 1
        # A disturbance only ever adds time. So while timings are few, the least is the truest.
        if self.samples == 1 or (self.samples <= 4 and seconds * OUTLIER < self.seconds):
            self.seconds = seconds
        else:
            self.seconds *= self.surprise(seconds) ** (1 / min(self.samples, SHORT_MEMORY))

    def surprise(self, seconds: float) -> float:
        return min(max(seconds / self.seconds, 1 / OUTLIER), OUTLIER) if self.seconds else 1.0


class CostCurve:
    """seconds(rows) = level * shape(rows).

    The level follows quickly whatever slows all passes alike, such as other work on the machine.
    The shape is learned slowly, size by size, so it can have knees and steps.
    """

    def __init__(self) -> None:
        self._level = 1.0
        self._shape: dict[int, Timing] = {}  # by size, when the level is 1
        self._prefill_row = Timing()  # the same for one row of a large pass
        self._passes = 0
        self._last_timed: dict[int, int] = {}  # by size: in which pass
        self._sizes: list[int] = []  # those that are trusted, ascending
        self._costs: list[float] = []  # theirs, as last smoothed
        self._estimates: dict[int, float] = {}  # by rows, from those costs; a plan reads dozens

    @property
    def largest(self) -> int:
        return self._sizes[-1] if self._sizes else 0

    @property
    def prefill_row_seconds(self) -> float:
        return self._level * self._prefill_row.seconds

    def knows(self, rows: int) -> bool:
        return _rounded(rows) in self._sizes

    def passes_since(self, rows: int) -> int:
        """Return for how long this size has gone untimed."""
        return self._passes - self._last_timed.get(_rounded(rows), 0)

    def seconds(self, rows: int) -> float:
        """Estimate a size from the timed ones around it. With nothing timed, all are free."""
        if not self._sizes:
            return 0.0
        if rows not in self._estimates:
            estimate = self._interpolated if rows <= self._sizes[-1] else self._extrapolated
            self._estimates[rows] = estimate(rows)
        return self._level * self._estimates[rows]

    def span(self, first: int, count: int) -> list[float]:
        """Estimate `count` sizes from `first` on."""
        return [self.seconds(rows) for rows in range(first, first + count)]

    def record_prefill(self, rows: int, seconds: float) -> None:
        if rows >= LARGE_PASS:
            self._prefill_row.record(seconds / rows / self._level)
            self._estimates.clear()

    def record(self, rows: int, seconds: float) -> None:
        size, seconds = _rounded(rows), max(seconds, 1e-9)
        timing, expected = self._shape.setdefault(size, Timing()), self.seconds(rows)
        cost = seconds / self._level
        if size != rows:
            cost *= self.seconds(size) / expected if expected else size / rows
        if self.passes_since(size) > SHORT_MEMORY:  # the machine may have changed since
            timing.samples = min(timing.samples, PRIOR_WEIGHT - 2)
        elif timing.trusted:
            self._level *= timing.surprise(cost) ** LEVEL_PACE
        timing.record(cost)
        self._passes += 1
        self._last_timed[size] = self._passes
        # A first timing that is no slower than expected cannot have been disturbed much.
        if size not in self._sizes and (timing.trusted or seconds <= expected):
            bisect.insort(self._sizes, size)
        if timing.samples < SHORT_MEMORY or self._passes % SMOOTHING_PERIOD == 0:
            self._smooth()

    def dump(self) -> list[Any]:
        shape = [
            [size, *astuple(self._shape[size]), self.passes_since(size)] for size in self._sizes
        ]
        return [self._level, astuple(self._prefill_row), shape]

    def restore(self, stored: list[Any]) -> None:
        self._level, prefill_row, shape = stored
        self._prefill_row = Timing(*prefill_row)
        for size, seconds, samples, untimed in shape:
            self._shape[size], self._last_timed[size] = Timing(seconds, samples), -untimed
        self._sizes = sorted(self._shape)
        self._smooth()

    def _smooth(self) -> None:
        # More rows never cost less, so neighbours that say otherwise are averaged.
        timings = (self._shape[size] for size in self._sizes)
        self._costs = ascending((t.seconds, min(t.samples, SHORT_MEMORY)) for t in timings)
        self._estimates.clear()

    def _interpolated(self, rows: float) -> float:
        sizes, costs = self._sizes, self._costs
        above = bisect.bisect_left(sizes, rows)
        if above == 0 or sizes[above] == rows:
            return costs[above]
        share = (rows - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return costs[above - 1] + share * (costs[above] - costs[above - 1])

    def _extrapolated(self, rows: int) -> float:
        """Go on as the upper half of the curve does. Sizes look cheap until they are timed."""
        largest, cost = self._sizes[-1], self._costs[-1]
        half = max(largest / 2, self._sizes[0])
        rise = (cost - self._interpolated(half)) / max(largest - half, 1)
        hoped = cost + max(rise, cost / largest / 4) * (rows - largest)
        least_row = self._prefill_row.seconds if self._prefill_row.trusted else 0.0
        return max(hoped, min(least_row, cost / largest) * rows)


class CostsByContext:
    """Attention makes a row dearer as the context grows, so each doubling has its own curve."""

    def __init__(self) -> None:
        self._curves = {0: CostCurve()}

    def at(self, context: int) -> CostCurve:
        doublings = (context // SHORT_CONTEXT).bit_length()
        if doublings not in self._curves:
            timed = [known for known, curve in self._curves.items() if curve.largest]
            nearest = min(timed, key=lambda known: abs(known - doublings), default=0)
            self._curves[doublings] = copy.deepcopy(self._curves[nearest])
        return self._curves[doublings]

    def dump(self) -> list[Any]:
        return [[doublings, curve.dump()] for doublings, curve in self._curves.items()]

    def restore(self, stored: list[Any]) -> None:
        for doublings, curve in stored:
            self._curves.setdefault(doublings, CostCurve()).restore(curve)


def _rounded(rows: int) -> int:
    """Round up to the size that stands for a group of sizes."""
    spare_bits = max(0, (rows - 1).bit_length() - SIZE_BITS)
    return -(-rows >> spare_bits) << spare_bits

"""What one more call of a drafter is expected to add, and what it costs."""

from collections import deque
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

from outrider.speculation.planner.averages import RecentRatio
from outrider.speculation.planner.calibration import BANDS, band_of
from outrider.speculation.planner.constants import (
    LONG_MEMORY,
    PRIOR_BLOCK_GAIN,
    PRIOR_CONFIDENCES,
    PRIOR_WEIGHT,
    SHORT_ANSWER,
    SHORT_MEMORY,
)
from outrider.speculation.planner.costs import CostCurve, Timing


class ExpectedGain:
    """The chances that a drafter's next top guess may have, each with its probability.

    A mean would hide that a drafter which is seldom sure still pays then, even where rows are dear.
    """

    def __init__(self, chances: list[tuple[float, float]]) -> None:
        self._chances = sorted(chances, reverse=True)

    def at(self, reach: float, threshold: float) -> float:
        """Estimate the tokens from expanding a node, if a guess needs a reach above `threshold`."""
        gain = 0.0
        for chance, probability in self._chances:
            if reach * chance <= threshold:
                break
            gain += probability * (reach * chance - threshold)
        return gain


class DrafterStatistics:
    def __init__(self) -> None:
        self.costs = CostCurve()  # of one call, by the nodes that it expands
        self.backlog_token = Timing()  # of catching up with a long text
        self.subtree_node = Timing()  # of reading one more node of a subtree
        # If it drafts blocks: what all the guesses of one are expected to gain, over its best one.
        self.block_gain = RecentRatio(PRIOR_BLOCK_GAIN, 1.0)
        self._asks = float(PRIOR_WEIGHT)
        # By band: how many top guesses fell into it, and the sum of their confidences.
        self._counts, self._sums = [0.0] * BANDS, [0.0] * BANDS
        for confidence in PRIOR_CONFIDENCES:
            self._add(confidence, PRIOR_WEIGHT / len(PRIOR_CONFIDENCES))

    def note_answer(self, top_confidence: float | None) -> None:
        """None stands for an answer without a guess."""
        self._asks += 1
        if top_confidence is not None:
            self._add(top_confidence, 1)
        if self._asks > LONG_MEMORY:
            self._asks /= 2
            self._counts = [count / 2 for count in self._counts]
            self._sums = [total / 2 for total in self._sums]

    def expected_gain(self, chance_of: Callable[[float], float]) -> ExpectedGain:
        bands = zip(self._counts, self._sums, strict=True)
        return ExpectedGain(
            [
                (chance_of(total / count), count / self._asks)
                for count, total in bands
                if count > 0.01
            ]
        )

    def dump(self) -> list[Any]:
        timings = astuple(self.backlog_token), astuple(self.subtree_node)
        block_gain = astuple(self.block_gain)
        return [self.costs.dump(), timings, block_gain, self._asks, self._counts, self._sums]

    def restore(self, stored: list[Any]) -> None:
        costs, timings, block_gain, self._asks, self._counts, self._sums = stored
        self.block_gain = RecentRatio(*block_gain)
        self.costs.restore(costs)
        self.backlog_token, self.subtree_node = (Timing(*timing) for timing in timings)

    def _add(self, confidence: float, weight: float) -> None:
        self._counts[band_of(confidence)] += weight
        self._sums[band_of(confidence)] += weight * confidence


class AnswerLengths:
    """How long an answer is likely to go on, judging by the latest ones."""

    def __init__(self) -> None:
        self.latest: deque[int] = deque(maxlen=SHORT_MEMORY)

    def note(self, written: int, cut_off: bool) -> None:
        self.latest.append(written + _usual_rest(written) if cut_off else written)

    def tokens_left(self, written: int, room: int) -> float:
        """Average over the answers that got further than this one has, and one usual answer."""
        rests = [length - written for length in self.latest if length > written]
        return sum(min(rest, room) for rest in (*rests, _usual_rest(written))) / (len(rests) + 1)


def _usual_rest(written: int) -> int:
    """With nothing else known, an answer tends to go on for as long as it already has."""
    return SHORT_ANSWER + written

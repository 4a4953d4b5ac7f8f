"""Deciding whether a drafter's extra rows, such as lookahead's Jacobi window, join the pass.

They yield no token now, so their cost is weighed against the guesses from them that get accepted
later.
"""

from collections import defaultdict
from collections.abc import Callable

from outrider.errors import whole_number
from outrider.speculation.batch import Plan, dropped_if_it_fails
from outrider.speculation.drafter import ExtraRows
from outrider.speculation.planner.averages import RecentRatio
from outrider.speculation.planner.constants import (
    MOST_EXTRA_ROWS,
    PRIOR_EXTRA_ROW_GAIN,
    PRIOR_WEIGHT,
)
from outrider.speculation.planner.exploration import Exploration
from outrider.speculation.tree import Node


class ExtraRowAdmission:
    def __init__(self, vocab_size: int, exploration: Exploration) -> None:
        self._vocab_size, self._exploration = vocab_size, exploration
        # By drafter and source: the accepted tokens that came from its rows, per pass with them.
        self._records: defaultdict[tuple[str, str], RecentRatio] = defaultdict(
            lambda: RecentRatio(PRIOR_EXTRA_ROW_GAIN * PRIOR_WEIGHT, PRIOR_WEIGHT)
        )

    def add(self, plan: Plan, rate: float, seconds_for: Callable[[int], float]) -> None:
        """`seconds_for` returns the time that so many more rows add to the pass."""
        for drafter in plan.sequence.drafters:
            with dropped_if_it_fails(drafter, [plan]):
                extra = drafter.extra_rows(plan.text)
                if extra and 0 < len(extra.tokens) < plan.room:
                    origin = (drafter.name, extra.source)
                    if self._admits(origin, seconds_for(len(extra.tokens)), rate):
                        plan.extra_rows.append((drafter, self._checked(extra)))

    def note_accepted(self, guess: Node) -> None:
        for origin in self._records.keys() & guess.sources.items():
            self._records[origin].numerator += 1 / len(guess.votes)

    def _admits(self, origin: tuple[str, str], seconds: float, rate: float) -> bool:
        record = self._records[origin]
        pays = record.value >= rate * seconds
        if not pays and not self._exploration.allows(origin, seconds):
            return False
        record.add(0, 1)
        return True

    def _checked(self, extra: ExtraRows) -> ExtraRows:
        whole_number("The number of extra rows", len(extra.tokens), 1, MOST_EXTRA_ROWS)
        for row, (token, parent) in enumerate(zip(extra.tokens, extra.parents, strict=True)):
            whole_number("An extra row's token", token, 0, self._vocab_size - 1)
            whole_number("An extra row's parent", parent, -1, row - 1)
        return extra

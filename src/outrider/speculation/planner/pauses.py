"""Pausing the planner where its own time is more than its plans gain.

Drafters' calls and rows are priced before they are spent, but deciding takes time too. That is
nothing beside a large model's pass, and up to a tenth of a very small one's. So what the plans
are expected to gain must pay for the planning. A debt is paid off by steps without a plan.
"""

from outrider.speculation.planner.constants import LONGEST_PAUSE, PLANNING_SHARE, PRIOR_WEIGHT


class Pauses:
    def __init__(self) -> None:
        self._balance = 0.0  # seconds
        self._paused_steps = 0

    def skips_step(self) -> bool:
        if self._balance >= 0 or self._paused_steps == LONGEST_PAUSE:
            self._balance, self._paused_steps = max(self._balance, 0.0), 0
            return False
        self._paused_steps += 1
        return True

    def note_plan(self, gained: float, planning: float, calls: float) -> None:
        """All are in seconds: the plan's expected gain, the planner's time, and the drafters'."""
        # A dear call is a bet on one guess. Losing it says nothing about planning.
        spent = planning + min(calls, planning)
        # A good plan pays for only a few more, as the text may change.
        self._balance = min(self._balance + gained - spent, PRIOR_WEIGHT * spent)

    def note_step(self, seconds: float) -> None:
        self._balance += PLANNING_SHARE * seconds

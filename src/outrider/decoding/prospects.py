"""What asking a drafter is likely to earn, and what it costs."""

from outrider.decoding.costs import CostCurve

_SURE = 0.8  # a chance from which a guess counts as sure
_PACE = 0.03  # how fast the averages follow the text
_SPARE_TIME = 0.015  # the share of time that may go on a drafter that does not seem to pay
_LONGEST_WAIT = 64  # steps between retries


class Prospects:
    """One drafter's record.

    Its best guess is modelled as either sure or unsure. An average would hide that a drafter which
    is seldom sure still pays on those occasions, even where rows are dear.
    """

    def __init__(self) -> None:
        self.costs = CostCurve()  # of one round of asks, by rows
        self.seconds_per_token = 0.0  # of catching up with a long text
        self._sure_share, self._sure, self._unsure = 0.5, 0.92, 0.5
        self._asks = 0
        self._idle_steps, self._wait = 0, 2
        self._spare_seconds = 0.0

    def gain(self, reach: float, bar: float, hopeful: bool = False) -> float:
        """Expect the tokens gained by asking at a node, if a guess must have a reach above `bar`."""
        if hopeful:
            return max(0.0, reach * max(self._sure, 0.95) - bar)
        sure, unsure = max(0.0, reach * self._sure - bar), max(0.0, reach * self._unsure - bar)
        return self._sure_share * sure + (1 - self._sure_share) * unsure

    def learn(self, best_chance: float) -> None:
        self._asks += 1
        pace = max(_PACE, 1 / (self._asks + 5))
        self._sure_share += pace * ((best_chance >= _SURE) - self._sure_share)
        if best_chance >= _SURE:
            self._sure += pace * (best_chance - self._sure)
        else:
            self._unsure += pace * (best_chance - self._unsure)

    def retry_is_due(self, seconds: float) -> bool:
        """Tell whether to ask although it does not seem to pay: the text may have changed."""
        if seconds > self._spare_seconds:
            return False
        costs_nothing = seconds * self._idle_steps <= self._spare_seconds
        return costs_nothing or self._idle_steps >= self._wait

    def note_ask(self, retry: bool) -> None:
        self._wait = min(2 * self._wait, _LONGEST_WAIT) if retry else 2
        self._idle_steps, self._spare_seconds = 0, 0.0

    def note_step(self, seconds: float) -> None:
        self._idle_steps += 1
        self._spare_seconds += _SPARE_TIME * seconds

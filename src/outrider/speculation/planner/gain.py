"""What asking a drafter is likely to earn, and what it costs."""

from outrider.speculation.planner.costs import CostCurve

_SURE = 0.8  # a chance from which a guess counts as sure
_PACE = 0.03  # how fast the averages follow the text
_SPARE_TIME = 0.015  # the share of time that may go on a drafter that does not seem to pay
_MOST_SAVED = 512  # steps' worth of that share
_LONGEST_WAIT = 64  # steps between retries
_CONVINCING_STREAK = 3  # right retries in a row
_WRITTEN_OFF = 0.3  # a share of sure guesses below which a fresh start would change something
_FIRST_HOPES = (0.5, 0.92, 0.5)  # the share of sure guesses, their chance, and that of the others


class Prospects:
    """One drafter's record.

    Its best guess is modelled as either sure or unsure. An average would hide that a drafter which
    is seldom sure still pays on those occasions, even where rows are dear.
    """

    def __init__(self) -> None:
        self.costs = CostCurve()  # of one round of asks, by rows
        self.seconds_per_token = 0.0  # of catching up with a long text
        self._sure_share, self._sure, self._unsure = _FIRST_HOPES
        self._asks = 0
        self._idle_steps, self._wait, self._backoff = 0, 2, 2
        self._spare_seconds = self._step_seconds = 0.0
        self._on_trial, self._streak = False, 0

    def gain(self, reach: float, bar: float, hopeful: bool = False) -> float:
        """Estimate the tokens gained by asking at a node, if a guess needs a reach above `bar`."""
        if hopeful:
            return max(0.0, reach * max(self._sure, 0.95) - bar)
        sure, unsure = max(0.0, reach * self._sure - bar), max(0.0, reach * self._unsure - bar)
        return self._sure_share * sure + (1 - self._sure_share) * unsure

    def merit(self, rate: float) -> float:
        """Estimate the tokens that an ask at a root earns beyond its price."""
        return self.gain(1, 0) - rate * self.costs.seconds(1)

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
        return seconds <= _SPARE_TIME * self._step_seconds or self._idle_steps >= self._wait

    def note_ask(self, retry: bool, seconds: float) -> None:
        self._idle_steps, self._on_trial = 0, retry
        if retry:
            self._spare_seconds -= seconds
        else:
            self._backoff = self._wait = 2
            self._streak = 0

    def note_outcome(self, right: bool) -> bool:
        """Hear whether its favourite was right. Return True if it has earned a fresh start."""
        if not self._on_trial:
            return False
        self._on_trial = False
        self._streak = self._streak + 1 if right else 0
        self._backoff = min(2 * self._backoff, _LONGEST_WAIT)
        self._wait = 0 if 0 < self._streak < _CONVINCING_STREAK else self._backoff
        if self._streak < _CONVINCING_STREAK or self._sure_share > _WRITTEN_OFF:
            return False
        self._sure_share, self._sure, self._unsure = _FIRST_HOPES
        self._asks = self._streak = 0
        return True

    def note_step(self, seconds: float) -> None:
        self._idle_steps += 1
        self._step_seconds = seconds
        most = _SPARE_TIME * seconds * _MOST_SAVED
        self._spare_seconds = min(self._spare_seconds + _SPARE_TIME * seconds, most)

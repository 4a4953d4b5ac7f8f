"""The one rule of exploration, for drafters, tree sizes and extra rows alike.

An option that does not seem to pay goes unused, so its estimate grows stale and nothing could
correct it. Such options split a fixed share of all time, and each is tried whenever it has saved up
what the trial is expected to lose.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from typing import Any

from outrider.speculation.planner.constants import (
    EXPLORATION_SHARE,
    FIRST_TRIAL_PRICE,
    PRIOR_WEIGHT,
)


class Exploration:
    def __init__(self) -> None:
        self._saved: defaultdict[Hashable, float] = defaultdict(float)  # seconds, by option
        self._wanted: dict[Hashable, float] = {}  # by option that is saving: up to how much
        self._trials: Counter[Hashable] = Counter()
        self._promising: set[Hashable] = set()
        self._step_seconds = 0.0

    def allows(self, option: Hashable, loss: float) -> bool:
        """Tell whether to try an option that would lose these seconds, and if so charge it."""
        # The loss is an estimate too, so it cannot put off the first few trials for long.
        price = min(
            loss, self._step_seconds * FIRST_TRIAL_PRICE * 2 ** min(self._trials[option], 30)
        )
        if option in self._promising:
            self._promising.remove(option)
        elif not self._step_seconds or self._saved[option] < price:
            self._wanted[option] = price
            return False
        self._saved[option] = max(self._saved[option] - price, -PRIOR_WEIGHT * price)
        self._trials[option] += price < loss
        return True

    def follow_up(self, option: Hashable) -> None:
        """A trial would have paid. So the next is allowed at once, and saved up for afterwards."""
        self._promising.add(option)

    def dump(self, drafters: Collection[str]) -> dict[str, Any]:
        """Return each drafter's saved time and trials, so that a new process goes on from them."""
        return {name: [self._saved[name], self._trials[name]] for name in drafters}

    def restore(self, stored: dict[str, Any]) -> None:
        for name, (saved, trials) in stored.items():
            self._saved[name], self._trials[name] = saved, trials

    def note_step(self, seconds: float) -> None:
        self._step_seconds = seconds
        self._wanted = {o: price for o, price in self._wanted.items() if self._saved[o] < price}
        for option in self._wanted:
            self._saved[option] += EXPLORATION_SHARE * seconds / len(self._wanted)

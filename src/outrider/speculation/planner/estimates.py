"""All that the planner has learned and that outlasts a sequence, as a whole and as plain data."""

from collections import defaultdict
from dataclasses import astuple
from typing import Any, Self

from outrider.speculation.planner.averages import RecentRatio
from outrider.speculation.planner.calibration import Calibration
from outrider.speculation.planner.constants import MOST_STORED_DRAFTERS
from outrider.speculation.planner.costs import CostsByContext
from outrider.speculation.planner.exploration import Exploration
from outrider.speculation.planner.gain import AnswerLengths, DrafterStatistics


class Estimates:
    def __init__(self) -> None:
        self.costs = CostsByContext()  # of verifying, accepting and committing
        self.calibration, self.exploration = Calibration(), Exploration()
        self.drafters: defaultdict[str, DrafterStatistics] = defaultdict(DrafterStatistics)
        self.rates: defaultdict[int, RecentRatio] = defaultdict(RecentRatio)  # by sequences
        self.undo = RecentRatio()  # seconds of snapshots and replays, per step with guesses
        self.lengths = AnswerLengths()

    def dump(self) -> dict[str, Any]:
        """Return lists, dictionaries, names and numbers. None of it is any request's text."""
        names = list(self.drafters)[-MOST_STORED_DRAFTERS:]
        return {
            "costs": self.costs.dump(),
            "calibration": self.calibration.dump(names),
            "exploration": self.exploration.dump(names),
            "drafters": {name: self.drafters[name].dump() for name in names},
            "rates": [[sequences, *astuple(rate)] for sequences, rate in self.rates.items()],
            "undo": astuple(self.undo),
            "lengths": list(self.lengths.latest),
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        self = cls()
        self.costs.restore(stored["costs"])
        self.calibration.restore(stored["calibration"])
        self.exploration.restore(stored["exploration"])
        for name, statistics in stored["drafters"].items():
            self.drafters[name].restore(statistics)
        self.rates |= {sequences: RecentRatio(*rate) for sequences, *rate in stored["rates"]}
        self.undo = RecentRatio(*stored["undo"])
        self.lengths.latest.extend(stored["lengths"])
        return self

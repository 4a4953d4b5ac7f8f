"""How likely a guess is, given its drafter's confidence: learned from every committed token."""

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from outrider.speculation.planner.constants import (
    CONFIDENCE_BANDS,
    CORRECTION_MEMORY,
    CORRECTION_VARIANCE,
    LEAST_CHANCE,
    LONG_MEMORY,
    MOST_CHANCE,
    PRIOR_WEIGHT,
)
from outrider.speculation.tree import Node

BANDS = len(CONFIDENCE_BANDS) + 1


def band_of(confidence: float) -> int:
    return bisect.bisect(CONFIDENCE_BANDS, confidence)


class Reliability:
    """Corrects a confidence by how far those in its band have been off."""

    def __init__(self) -> None:
        self._errors = [0.0] * BANDS
        self._counts = [0.0] * BANDS

    def chance(self, confidence: float) -> float:
        band = band_of(confidence)
        corrected = confidence + self._errors[band] / (self._counts[band] + PRIOR_WEIGHT)
        return min(max(corrected, LEAST_CHANCE), MOST_CHANCE)

    def learn(self, confidence: float, right: bool) -> None:
        band, kept = band_of(confidence), 1 - 1 / LONG_MEMORY
        self._errors[band] = self._errors[band] * kept + right - confidence
        self._counts[band] = self._counts[band] * kept + 1

    def dump(self) -> list[Any]:
        return [self._errors, self._counts]

    def restore(self, stored: list[Any]) -> None:
        self._errors, self._counts = stored


class Correction:
    """How much better a drafter does on one sequence than usual, as a shift of the log-odds.

    It is a Kalman filter. Each outcome moves the shift by as much as the shift is uncertain, and as
    the text goes on, the shift fades and its uncertainty returns.
    """

    def __init__(self) -> None:
        self._shift, self._variance, self._odds = 0.0, CORRECTION_VARIANCE, 1.0
        self._length = 0

    def apply(self, chance: float) -> float:
        return chance * self._odds / (chance * self._odds + 1 - chance)

    def learn(self, chance: float, right: bool) -> None:
        """`chance` is the drafter's own, before this correction."""
        expected = self.apply(chance)
        self._variance = 1 / (1 / self._variance + expected * (1 - expected))
        self._shift += self._variance * (right - expected)
        self._odds = math.exp(self._shift)

    def age(self, length: int) -> None:
        """Take note that the text now has this many tokens."""
        kept = math.exp(min(0, self._length - length) / CORRECTION_MEMORY)
        self._shift, self._length = self._shift * kept, length
        self._variance += (CORRECTION_VARIANCE - self._variance) * (1 - kept**2)
        self._odds = math.exp(self._shift)


Corrections = Mapping[str, Correction]  # one sequence's, by drafter
Pattern = tuple[frozenset[str], frozenset[str]]  # the drafters that voted for a token, and for any


class Calibration:
    """Calibrates each drafter alone, and then each pattern of agreement between drafters."""

    def __init__(self) -> None:
        self._alone: defaultdict[str, Reliability] = defaultdict(Reliability)
        self._together: defaultdict[Pattern, Reliability] = defaultdict(Reliability)

    def chance(self, drafter: str, confidence: float, corrections: Corrections) -> float:
        return corrections[drafter].apply(self._alone[drafter].chance(confidence))

    def assess(self, parent: Node, corrections: Corrections) -> None:
        """Set the chance of each child, and the reach of everything below."""
        children, total = parent.children.values(), 0.0
        for child, (pattern, chance) in zip(
            children, self._pooled(parent, corrections), strict=True
        ):
            child.chance = self._together[pattern].chance(chance) if pattern else chance
            total += child.chance
        if total > MOST_CHANCE:
            for child in children:
                child.chance *= MOST_CHANCE / total
        parent.update_reach()

    def learn(self, parent: Node, token: int, corrections: Corrections) -> None:
        """Score every guess after `parent`, verified or not, now that the true token is known."""
        pooled = self._pooled(parent, corrections)
        for child, (pattern, chance) in zip(parent.children.values(), pooled, strict=True):
            right = child.token == token
            if pattern:
                self._together[pattern].learn(chance, right)
            for drafter, confidence in child.votes.items():
                corrections[drafter].learn(self._alone[drafter].chance(confidence), right)
                self._alone[drafter].learn(confidence, right)

    def dump(self, drafters: Collection[str]) -> list[Any]:
        alone = {name: each.dump() for name, each in self._alone.items() if name in drafters}
        together = [
            [sorted(agreeing), sorted(voters), each.dump()]
            for (agreeing, voters), each in self._together.items()
            if voters.issubset(drafters)
        ]
        return [alone, together]

    def restore(self, stored: list[Any]) -> None:
        alone, together = stored
        for name, each in alone.items():
            self._alone[name].restore(each)
        for agreeing, voters, each in together:
            self._together[frozenset(agreeing), frozenset(voters)].restore(each)

    def _pooled(self, parent: Node, corrections: Corrections) -> list[tuple[Pattern | None, float]]:
        """Return each child's pattern of votes (None if one drafter guessed), and a first estimate.

        A vote gives its token odds against "none of this drafter's guesses". Votes for one token
        compound, and votes for different tokens compete.
        """
        votes = [
            {
                name: self.chance(name, confidence, corrections)
                for name, confidence in child.votes.items()
            }
            for child in parent.children.values()
        ]
        all_wrong: dict[str, float] = {}  # by drafter
        for vote in votes:
            for drafter, chance in vote.items():
                all_wrong[drafter] = all_wrong.get(drafter, 1.0) - chance
        if len(all_wrong) == 1:
            return [(None, chance) for vote in votes for chance in vote.values()]
        odds = []
        for vote in votes:
            compound = 1.0
            for drafter, chance in vote.items():
                compound *= 1 + chance / max(all_wrong[drafter], 1 - MOST_CHANCE)
            odds.append(compound - 1)
        voters, total = frozenset(all_wrong), 1 + sum(odds)
        return [((frozenset(v), voters), o / total) for v, o in zip(votes, odds, strict=True)]

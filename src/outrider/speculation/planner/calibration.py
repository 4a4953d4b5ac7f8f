"""From drafters' confidences to the chance that a guess is right, learned from outcomes."""

import bisect
from collections import defaultdict
from collections.abc import Hashable

from outrider.speculation.tree import Node

_EDGES = (0.03, 0.08, 0.15, 0.25, 0.4, 0.55, 0.7, 0.82, 0.92)
_FADE = 0.98  # per outcome, so a band remembers about 50
_TRUST = 5  # a hint counts as much as this many outcomes
_LEAST, _MOST = 0.001, 0.995


class Calibration:
    """Corrects a hint by how far hints like it have lately been off."""

    def __init__(self) -> None:
        self._errors = [0.0] * (len(_EDGES) + 1)
        self._counts = [0.0] * (len(_EDGES) + 1)

    def chance(self, hint: float) -> float:
        band = bisect.bisect(_EDGES, hint)
        corrected = hint + self._errors[band] / (self._counts[band] + _TRUST)
        return min(max(corrected, _LEAST), _MOST)

    def learn(self, hint: float, right: bool) -> None:
        band = bisect.bisect(_EDGES, hint)
        self._errors[band] = self._errors[band] * _FADE + right - hint
        self._counts[band] = self._counts[band] * _FADE + 1


class Chances:
    """Calibrates each drafter alone, and then each pattern of agreement between drafters."""

    def __init__(self) -> None:
        self._alone: defaultdict[str, Calibration] = defaultdict(Calibration)
        self._together: defaultdict[Hashable, Calibration] = defaultdict(Calibration)

    def of(self, drafter: str, confidence: float) -> float:
        return self._alone[drafter].chance(confidence)

    def forget(self, drafter: str) -> None:
        self._alone.pop(drafter, None)

    def assess(self, parent: Node) -> None:
        """Set the chance of each child, and the reach of everything below."""
        children = parent.children.values()
        for child, (pattern, hint) in zip(children, self._pooled(parent), strict=True):
            child.chance = self._together[pattern].chance(hint) if pattern else hint
        if (total := sum(child.chance for child in children)) > _MOST:
            for child in children:
                child.chance *= _MOST / total
        parent.update_reach()

    def learn(self, parent: Node, token: int) -> None:
        """Score every guess after `parent`, checked or not, now that the true token is known."""
        pooled = self._pooled(parent)
        for child, (pattern, hint) in zip(parent.children.values(), pooled, strict=True):
            if pattern:
                self._together[pattern].learn(hint, child.token == token)
            for drafter, confidence in child.votes.items():
                self._alone[drafter].learn(confidence, child.token == token)

    def _pooled(self, parent: Node) -> list[tuple[Hashable, float]]:
        """Return each child's pattern of votes (None if one drafter spoke), and a first estimate.

        A vote gives its token odds against "none of this drafter's guesses". Votes for one token
        compound, and votes for different tokens compete.
        """
        votes = [
            {drafter: self.of(drafter, confidence) for drafter, confidence in child.votes.items()}
            for child in parent.children.values()
        ]
        left: dict[str, float] = {}
        for vote in votes:
            for drafter, chance in vote.items():
                left[drafter] = left.get(drafter, 1.0) - chance
        if len(left) == 1:
            return [(None, chance) for vote in votes for chance in vote.values()]
        odds = []
        for vote in votes:
            compound = 1.0
            for drafter, chance in vote.items():
                compound *= 1 + chance / max(left[drafter], 0.02)
            odds.append(compound - 1)
        speakers, total = frozenset(left), 1 + sum(odds)
        return [((frozenset(v), speakers), o / total) for v, o in zip(votes, odds, strict=True)]

"""Following a text that the caller expects, through insertions, deletions and changes."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from outrider.drafters.lookup.ngrams import Match

_ORDERS = (4, 1)
_NEAR = 48  # tokens past the cursor, within which an edit probably ends
_HEAD_START = 4  # tokens of match length that being near is worth
_CONVINCING = 4  # tokens of match length that move the cursor


class Prediction:
    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tuple(tokens)
        self._cursor = 0  # how far the output is known to have followed
        self._places: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for order in _ORDERS:
            for place in range(order, len(tokens)):
                self._places[self._tokens[place - order : place]].append(place)

    def match(self, tail: tuple[int, ...], committed: bool) -> Match | None:
        """Find where `tail` leaves off. Of equal matches, take the first from the cursor on."""
        candidates = set()
        for order in _ORDERS:
            places = self._places.get(tail[-order:], [])
            at = bisect.bisect_left(places, self._cursor)
            candidates.update(places[max(0, at - 2) : at + 4])
        if not candidates:
            return None

        def score(place: int) -> tuple[int, bool, int, int]:
            ahead = place - self._cursor
            head_start = _HEAD_START if 0 <= ahead <= _NEAR else 0
            return self._length(tail, place) + head_start, ahead >= 0, -abs(ahead), place

        length, _, _, place = max(map(score, candidates))
        if committed and self._length(tail, place) >= _CONVINCING:
            self._cursor = place
        return Match(self._tokens[place], length)

    def _length(self, tail: tuple[int, ...], place: int) -> int:
        length, most = 0, min(len(tail), place)
        while length < most and self._tokens[place - 1 - length] == tail[~length]:
            length += 1
        return length

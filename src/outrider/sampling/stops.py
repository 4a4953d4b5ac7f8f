"""Bytes in, text out: never part of a character, and never part of a stop string."""

import bisect
import codecs
import itertools
from collections.abc import Sequence
from typing import NamedTuple


class _View(NamedTuple):
    text: str
    places: Sequence[int]  # of each of its characters, in the held text


class TextStream:
    """A special token adds nothing to the text, but stop strings also see its spelling."""

    def __init__(self, stops: Sequence[str], drop_first_space: bool = False) -> None:
        self.stop: str | None = None  # the string that stopped it
        self._stops = stops
        self._drop_space = drop_first_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # may yet turn out to begin a stop string
        self._shown: list[bool] = []  # for each held character: False if a special token spelt it

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def add(self, data: bytes, may_stop: bool = True, special: str = "") -> str:
        """Take a token's bytes or special spelling, and return the text that is now certain."""
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        seen, text = len(self._held), self._decoder.decode(data)
        if not self._stops:
            return text
        self._held += text + special
        self._shown += [True] * len(text) + [False] * len(special)
        views = self._views()
        if may_stop and (found := [at for view in views for at in self._matches(view, seen)]):
            place, self.stop = min(found)
            return self._release(place)
        return self._release(min(map(self._first_undecided, views)))

    def flush(self) -> str:
        """Return what was held back, now that nothing will follow."""
        if self.stopped:
            return ""
        return self._release(len(self._held)) + self._decoder.decode(b"", final=True)

    def _views(self) -> list[_View]:
        """Return the held text with its special tokens and, if it has any, without them."""
        whole = _View(self._held, range(len(self._held)))
        if all(self._shown):
            return [whole]
        places = list(itertools.compress(whole.places, self._shown))
        return [whole, _View("".join(self._held[place] for place in places), places)]

    def _matches(self, view: _View, seen: int) -> list[tuple[int, str]]:
        """Return where stop strings begin. Only those that end after `seen` characters count."""
        old = bisect.bisect_left(view.places, seen)
        starts = {stop: view.text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops}
        return [(view.places[start], stop) for stop, start in starts.items() if start >= 0]

    def _first_undecided(self, view: _View) -> int:
        for start, place in enumerate(view.places):
            if any(stop.startswith(view.text[start:]) for stop in self._stops):
                return place
        return len(self._held)

    def _release(self, count: int) -> str:
        text = "".join(itertools.compress(self._held[:count], self._shown))
        self._held, self._shown = self._held[count:], self._shown[count:]
        return text

"""Bytes in, text out: never part of a character, and never part of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str], drop_first_space: bool = False) -> None:
        self.stopped = False
        self._stops = stops
        self._drop_space = drop_first_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # may yet turn out to begin a stop string

    def add(self, data: bytes, may_stop: bool = True) -> str:
        """Take one token's bytes, and return the text that is now certain."""
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        seen = len(self._held)
        text = self._held + self._decoder.decode(data)
        if may_stop:
            # Only a stop string that ends in the new text counts.
            starts = [text.find(stop, max(0, seen - len(stop) + 1)) for stop in self._stops]
            if found := [start for start in starts if start >= 0]:
                self.stopped, self._held = True, ""
                return text[: min(found)]
        certain = next(
            (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops)),
            len(text),
        )
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """Return what was held back, now that nothing will follow."""
        return "" if self.stopped else self._held + self._decoder.decode(b"", final=True)

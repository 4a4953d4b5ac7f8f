"""Bounding the digits of numbers, which llguidance's JSON lets run on without end.

A schema cannot say this without forbidding exponents, so the mask is narrowed instead. That also
reaches the values that a schema leaves open, and every form of a tool call.
"""

import re
import string
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

MOST_DIGITS = 20  # on each side of the point: enough for any 64-bit integer and any double
_IS_FULL = re.compile(rb"(\d{%d}|\d[eE][+-]?\d{3})\Z" % MOST_DIGITS)
_DIGITS = string.digits.encode()
_ONLY_IN_STRINGS = (string.ascii_letters + "\"'").encode().translate(None, b"eE")
_MOST_ZEROS = 9  # that a multipleOf can need

Mask = NDArray[np.bool_]  # (vocab,)


class DigitLimit:
    def __init__(self, pieces: Sequence[bytes]) -> None:
        """`pieces` has each token's text."""
        self._first = np.array([piece[0] if piece else 0 for piece in pieces], np.uint8)
        self._is_digit = np.isin(self._first, list(_DIGITS))
        self._is_text = np.isin(self._first, list(_ONLY_IN_STRINGS))

    def narrowed(self, allowed: Mask, text: bytes, after: Callable[[bytes], Mask]) -> Mask:
        """End a number that has all its digits, as soon as its schema lets it end.

        `text` is the end of the answer. `after` tells what the grammar allows after further text.
        """
        if not _IS_FULL.search(text) or (allowed & self._is_text).any():
            return allowed
        if (ending := allowed & ~self._is_digit).any():
            return ending
        # It cannot end yet, as 0.000 cannot where it must be positive. Take the shortest way out.
        digits = np.unique(self._first[allowed]).tobytes()
        for zeros in range(_MOST_ZEROS if len(digits) > 1 else 0):
            ways = [d for d in digits if (after(bytes([d]) + b"0" * zeros) & ~self._is_digit).any()]
            if ways:
                return allowed & np.isin(self._first, ways)
        return allowed

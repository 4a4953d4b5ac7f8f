"""Making JSON's numbers and strings end, where a grammar alone would let them run on.

A model that means to write another key ends its value with a comma. If its schema has no other key,
the mask takes the comma away, and what is left is mostly more digits: an age of 27 becomes 27000.
So a forbidden way to end a value passes its logit on to an allowed way.

A number's digits are also bounded. A schema cannot say that without forbidding exponents, so the
mask is narrowed instead, which reaches untyped values and every form of a tool call too.
"""

import re
import string
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from outrider.sampling.logits import TokenArray

MOST_DIGITS = 20  # on each side of the point: enough for any 64-bit integer and any double
_IS_FULL = re.compile(rb"(\d{%d}|\d[eE][+-]?\d{3})\Z" % MOST_DIGITS)
_DIGITS = string.digits.encode()
_IN_NUMBERS = _DIGITS + b".eE+-"
_ONLY_IN_STRINGS = (string.ascii_letters + "\"'").encode().translate(None, b"eE")
_PUNCTUATION = (string.punctuation + string.whitespace).encode()
_ENDS_STRING = re.compile(rb"""(.*?["'])[\s,:)\]}]""", re.DOTALL)  # such as `",` and `."}`
_MOST_ZEROS = 9  # that a multipleOf can need

Mask = NDArray[np.bool_]  # (vocab,)


class ValueEnds:
    """In each method, `text` is the end of the answer, and `allowed` what may follow it."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        """`pieces` has each token's text."""
        self._first = np.array([piece[0] for piece in pieces], np.uint8)
        self._lengths = np.array(list(map(len, pieces)))
        self._is_digit = np.isin(self._first, list(_DIGITS))
        self._is_text = np.isin(self._first, list(_ONLY_IN_STRINGS))
        self._ends_number = ~np.isin(self._first, list(_IN_NUMBERS))

        token_of = {piece: token for token, piece in enumerate(pieces)}
        self._comma = token_of.get(b",")
        # Each column has a token, and the token for its start: the first sign, or up to the quote.
        self._after_number = _columns(
            [
                (token, token_of.get(piece[:1], token))
                for token, piece in enumerate(pieces)
                if not piece.strip(_PUNCTUATION)
            ]
        )
        self._after_string = _columns(
            [
                (token, token_of[found[1]])
                for token, found in enumerate(map(_ENDS_STRING.match, pieces))
                if found and found[1] in token_of
            ]
        )

    def substitutes(self, allowed: Mask, text: bytes) -> tuple[TokenArray, TokenArray]:
        """Return the forbidden tokens that would end the value, and an allowed one for each."""
        if self._is_in_number(allowed, text) and (ending := allowed & self._ends_number).any():
            tokens, starts = self._after_number
            fits = allowed[starts] & self._ends_number[starts]
            substitutes = np.where(fits, starts, self._plainest(ending))
        else:
            tokens, substitutes = self._after_string
        needed = ~allowed[tokens] & allowed[substitutes]
        return tokens[needed], substitutes[needed]

    def narrowed(self, allowed: Mask, text: bytes, after: Callable[[bytes], Mask]) -> Mask:
        """End a number that has all its digits, as soon as its schema lets it end.

        `after` tells what the grammar allows after further text.
        """
        if not _IS_FULL.search(text) or not self._is_in_number(allowed, text):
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

    def _is_in_number(self, allowed: Mask, text: bytes) -> bool:
        return text[-1:].isdigit() and not (allowed & self._is_text).any()

    def _plainest(self, ending: Mask) -> int:
        """Pick a comma, which leaves the model the most choice, or else the shortest token."""
        if self._comma is not None and ending[self._comma]:
            return self._comma
        tokens = np.flatnonzero(ending)
        return int(tokens[self._lengths[tokens].argmin()])


def _columns(pairs: Sequence[tuple[int, int]]) -> TokenArray:
    return np.array(pairs, np.intp).reshape(-1, 2).T  # (2, pairs)

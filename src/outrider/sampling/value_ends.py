"""Making JSON's numbers and strings end, where a grammar alone would let them run on.

A model that means to write another key ends its string with the token `",`. If its schema has no
other key, the mask takes that token away, and the string goes on. So such a token passes its logit
on to the bare quote. A comma after a number does not, as it may be the one in 1,250,000.

A number's digits are bounded. A schema cannot say that without forbidding exponents, so the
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
_ONLY_IN_STRINGS = (string.ascii_letters + "\"'").encode().translate(None, b"eE")
_ENDS_STRING = re.compile(rb"""(.*?["'])[\s,:)\]}]""", re.DOTALL)  # such as `",` and `."}`
_MOST_ZEROS = 9  # trailing zeros that a number may need to meet its multipleOf

Mask = NDArray[np.bool_]  # (vocab,)


class ValueEnds:
    """In each method, `text` is the end of the answer, and `allowed` what may follow it."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        """`pieces` has each token's text."""
        self._first = np.array([piece[0] for piece in pieces], np.uint8)
        self._is_digit = np.isin(self._first, list(_DIGITS))
        self._is_text = np.isin(self._first, list(_ONLY_IN_STRINGS))

        token_of = {piece: token for token, piece in enumerate(pieces)}
        # Pair each token such as `",` with the token for its text up to the quote.
        endings = enumerate(map(_ENDS_STRING.match, pieces))
        pairs = [(t, token_of[found[1]]) for t, found in endings if found and found[1] in token_of]
        self._after_string = np.array(pairs, np.intp).reshape(-1, 2).T  # (2, pairs)

    def substitutes(self, allowed: Mask) -> tuple[TokenArray, TokenArray]:
        """Return the forbidden tokens that would end a string, and an allowed one for each."""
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

"""Comparing lists of tokens."""

from collections.abc import Sequence

_AT_ONCE = 256  # tokens, which one comparison of lists checks far quicker than a loop


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Return the length of the longest prefix that the two have in common."""
    most = min(len(one), len(other))
    for start in range(0, most, _AT_ONCE):
        stop = min(most, start + _AT_ONCE)
        if list(one[start:stop]) != list(other[start:stop]):
            return next(place for place in range(start, stop) if one[place] != other[place])
    return most

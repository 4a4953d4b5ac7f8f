"""Comparing lists of tokens."""

from collections.abc import Sequence


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Return the length of the longest prefix that the two have in common."""
    most = min(len(one), len(other))
    if list(one[:most]) == list(other[:most]):
        return most
    return next(place for place in range(most) if one[place] != other[place])

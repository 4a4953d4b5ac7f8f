"""Texts with parts that a model may write in more than one way."""

import re
from collections.abc import Callable

_VARYING = re.compile("\1(.*?)\2(.*?)\3", re.DOTALL)


def varying(usual: str, pattern: str) -> str:
    """Return a part of a text that we write as `usual`, and a model as any match of `pattern`."""
    return f"\1{usual}\2{pattern}\3"


def usual(text: str) -> str:
    return _VARYING.sub(lambda found: found[1], text)


def converted(text: str, fixed: Callable[[str], str], pattern: Callable[[str], str]) -> list[str]:
    """Split a text into its fixed parts and its patterns, and convert each."""
    pieces = _VARYING.split(text)  # a fixed part, a usual one, its pattern, a fixed part…
    return [(pattern if n % 3 else fixed)(each) for n, each in enumerate(pieces) if n % 3 != 1]

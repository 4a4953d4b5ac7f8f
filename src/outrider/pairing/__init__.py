"""Which draft model goes with which target."""

import functools
import re
from pathlib import Path

_NAME = re.compile(r"(?P<name>[\w.-]+/[\w.-]+)(@[\w./-]+)?", re.ASCII)
_LONGEST_NAME = 200


def pick_draft_model(name: str) -> str | None:
    """Return the hub name of a draft model for this target, without using the network.

    Case, surrounding spaces and an `@revision` do not matter. The answer is None for a target that
    is unknown or has no relative small enough to pay, and for text that is no hub name.
    """
    if not isinstance(name, str) or len(name.strip()) > _LONGEST_NAME:
        return None
    found = _NAME.fullmatch(name.strip())
    return _pairs().get(found["name"].lower()) if found else None


@functools.cache
def _pairs() -> dict[str, str]:
    lines = Path(__file__).with_name("pairs.tsv").read_text().splitlines()[1:]
    return {target.lower(): draft for target, draft in map(str.split, lines)}

"""Known pairs of a target and its draft models."""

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
    return next(iter(drafts_for(name)), None)


def drafts_for(name: str) -> list[str]:
    """Return all the table's drafts for a target, the first choice first."""
    if not isinstance(name, str) or len(name.strip()) > _LONGEST_NAME:
        return []
    found = _NAME.fullmatch(name.strip())
    wanted = found["name"].lower() if found else None
    return [draft for target, draft in rows("pairs.tsv") if target.lower() == wanted]


def why_unpaired(name: str) -> str:
    """Return a sentence that says why a known target has no draft, or nothing."""
    if name.lower() == "deepseek-ai/deepseek-v3":
        return "The only relative of DeepSeek-V3, DeepSeek-V3-0324, is as large and cannot pay."
    return ""


@functools.cache
def rows(file: str) -> list[list[str]]:
    """Read one of the tables beside this module, less its header."""
    return [line.split() for line in Path(__file__).with_name(file).read_text().splitlines()[1:]]

"""Short names for common models, such as `smollm3` and `qwen3.5:4b`.

Each stands for its maker's own repository on the hub. A family's name alone means its first row in
the table. A row never changes once it is released, so a name keeps its meaning.
"""

import difflib
import functools
from collections.abc import Iterable
from pathlib import Path

from outrider.errors import OutriderError


@functools.cache
def short_names() -> dict[str, str]:
    lines = Path(__file__).with_name("short_names.tsv").read_text().splitlines()[1:]
    return dict(line.split("\t") for line in lines)


def expanded(name: str) -> str:
    """Return the hub name that a short name stands for, and any other name as it is."""
    family, _, size = name.lower().partition(":")
    sizes = [short for short in short_names() if short.startswith(f"{family}:")]
    if not sizes:
        return name
    if size in ("", "latest"):
        return short_names()[sizes[0]]
    if f"{family}:{size}" in sizes:
        return short_names()[f"{family}:{size}"]
    raise OutriderError(
        f"There is no model {name[:100]}.{suggestion(name, sizes)} {family} has the sizes "
        f"{', '.join(short.partition(':')[2] for short in sizes)}. For 4 bits, give --weights q4."
    )


def shortened(name: str) -> str:
    """Return a hub name's short name, or else the name itself."""
    return next((short for short, full in short_names().items() if full == name), name)


def suggestion(name: str, others: Iterable[str] | None = None) -> str:
    """Return a sentence that offers the nearest of `others`, by default of the short names."""
    if others is None:
        others = [short if ":" in name else short.partition(":")[0] for short in short_names()]
    by_case = {other.lower(): other for other in others}
    nearest = difflib.get_close_matches(name[:100].lower(), by_case, 1)
    return f" Did you mean {by_case[nearest[0]]}?" if nearest else ""

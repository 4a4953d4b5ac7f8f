"""A small file for each model that has been loaded, from which `outrider list` knows it.

It holds the model's name and the drafters that `auto` chose last. The file's time is that of the
last use.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from outrider import stored
from outrider.models.checkpoint import Checkpoint


class Use(NamedTuple):
    name: str
    drafters: Sequence[str]


def note_use(cache: Path, checkpoint: Checkpoint, drafters: Sequence[str] | None = None) -> None:
    """Without `drafters`, those that were noted earlier stay."""
    if drafters is None:
        earlier = last_use(cache, checkpoint.label)
        drafters = earlier.drafters if earlier else []
    path = stored.LAST_USE.path(cache, f"{checkpoint.label}.json")
    stored.LAST_USE.try_write(path, {"name": checkpoint.full_name, "drafters": drafters})


def last_use(cache: Path, label: str) -> Use | None:
    return stored.LAST_USE.read(
        stored.LAST_USE.path(cache, f"{label}.json"),
        lambda record: Use(str(record["name"]), list(map(str, record["drafters"]))),
    )

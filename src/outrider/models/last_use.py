"""A small file for each model that has been loaded, from which `outrider list` knows it.

It is JSON, with `version`, the model's `name`, and the `drafters` that `auto` chose last. Its time
is that of the last use. It is only an aid, so one that cannot be read or written is passed over.
"""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from outrider.errors import OutriderError
from outrider.files.writing import write_whole
from outrider.models.checkpoint import Checkpoint

FOLDER = "models-v1"
_VERSION = 1


class Use(NamedTuple):
    name: str
    drafters: Sequence[str]


def note_use(cache: Path, checkpoint: Checkpoint, drafters: Sequence[str] | None = None) -> None:
    """Without `drafters`, those that were noted earlier stay."""
    if drafters is None:
        earlier = last_use(cache, checkpoint.label)
        drafters = earlier.drafters if earlier else []
    record = {"version": _VERSION, "name": checkpoint.full_name, "drafters": drafters}
    path = cache / FOLDER / f"{checkpoint.label}.json"
    with contextlib.suppress(OutriderError), write_whole(path, sync=False) as file:
        file.write(json.dumps(record).encode())


def last_use(cache: Path, label: str) -> Use | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((cache / FOLDER / f"{label}.json").read_bytes())
        if record["version"] == _VERSION:
            return Use(str(record["name"]), list(map(str, record["drafters"])))
    return None

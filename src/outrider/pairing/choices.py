"""The winner of `outrider pair --measure`, kept for `auto`."""

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from outrider.files.writing import write_whole
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model

_VERSION = 1


@dataclass(frozen=True)
class Choice:
    draft: str | None  # None if no draft model pays
    speedup: float  # over plain decoding


def store_choice(checkpoint: Checkpoint, target: Model, choice: Choice) -> None:
    with write_whole(choice_path(checkpoint, target)) as file:
        file.write(json.dumps({"version": _VERSION} | asdict(choice)).encode())


def stored_choice(checkpoint: Checkpoint, target: Model) -> Choice | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # then there is none
        stored = json.loads(choice_path(checkpoint, target).read_bytes())
        if stored["version"] == _VERSION and isinstance(stored["draft"], str | None):
            return Choice(stored["draft"], float(stored["speedup"]))
    return None


def choice_path(checkpoint: Checkpoint, target: Model) -> Path:
    return target.cache / "pairs" / f"{checkpoint.label}-{target.weights or 'q8'}.json"

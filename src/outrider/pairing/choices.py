"""The winner of `outrider pair --measure`, kept for `auto`."""

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from outrider.files.writing import write_whole
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.pairing.candidates import LEARNED_KINDS

_VERSION = 2


@dataclass(frozen=True)
class Choice:
    draft: str | None  # None if no candidate pays
    speedup: float  # over plain decoding
    kind: str = "model"  # the name of the drafter that reads `draft`
    models_only: bool = False  # if no other kind was compared, as always in version 1

    @property
    def reason(self) -> str:
        return f"measured at {self.speedup:.2f}x plain speed"


def store_choice(checkpoint: Checkpoint, target: Model, choice: Choice) -> None:
    record = {"version": _VERSION} | asdict(choice)
    if not checkpoint.hub:  # whose commit is in the file's name
        record["weights"] = checkpoint.version()
    with write_whole(choice_path(checkpoint, target)) as file:
        file.write(json.dumps(record).encode())


def stored_choice(checkpoint: Checkpoint, target: Model) -> Choice | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # then there is none
        stored = json.loads(choice_path(checkpoint, target).read_bytes())
        if stored["version"] == 1:
            stored |= {"version": _VERSION, "kind": "model", "models_only": True}
        is_known = stored["version"] == _VERSION and stored["kind"] in ("model", *LEARNED_KINDS)
        if "weights" in stored and stored["weights"] != checkpoint.version():
            return None
        if is_known and isinstance(draft := stored["draft"], str | None):
            return Choice(draft, float(stored["speedup"]), stored["kind"], stored["models_only"])
    return None


def choice_path(checkpoint: Checkpoint, target: Model) -> Path:
    return target.cache / "pairs" / f"{checkpoint.label}-{target.weights or 'q8'}.json"

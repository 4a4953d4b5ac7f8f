"""Where the heads that were trained for a target are, so that `auto` finds them."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from outrider.errors import OutriderError
from outrider.files.writing import write_whole
from outrider.models.checkpoint import Checkpoint

_VERSION = 1
KINDS = ("mtp", "eagle", "medusa")  # the better first


def default_folder(cache: Path, target: Checkpoint, kind: str) -> Path:
    return cache / "heads" / f"{target.label}-{kind}"


def note_heads(cache: Path, target: Checkpoint, kind: str, folder: Path) -> None:
    record = {"version": _VERSION, "folder": str(folder.resolve()), "weights": target.version()}
    with write_whole(_pointer(cache, target, kind)) as file:
        file.write(json.dumps(record).encode())


def trained_heads(
    cache: Path, target: Checkpoint, kinds: Sequence[str] = KINDS
) -> tuple[str, Path] | None:
    for kind in kinds:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # then there are none
            record = json.loads(_pointer(cache, target, kind).read_bytes())
            folder = Path(record["folder"])
            if record["version"] != _VERSION or not (folder / "model.safetensors").exists():
                continue
            if record["weights"] == target.version():
                return kind, folder
            if record["weights"] in target.former_versions():
                with contextlib.suppress(OutriderError):  # the cache may be read-only
                    note_heads(cache, target, kind, folder)
                return kind, folder
    return None


def _pointer(cache: Path, target: Checkpoint, kind: str) -> Path:
    return cache / "heads" / f"{target.label}-{kind}.json"

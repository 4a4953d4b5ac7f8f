"""Where the heads that were trained for a target are, so that `auto` finds them."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from outrider import stored
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model

KINDS = ("mtp", "eagle", "medusa")  # the better first


def default_folder(cache: Path, target: Checkpoint, kind: str) -> Path:
    return stored.HEADS.path(cache, f"{target.label}-{kind}")


def note_heads(cache: Path, target: Checkpoint, kind: str, folder: Path) -> None:
    record = {"folder": str(folder.resolve()), "weights": target.version()}
    stored.HEADS_POINTER.write(_pointer(cache, target, kind), record)


def trained_heads(
    cache: Path, target: Checkpoint, kinds: Sequence[str] = KINDS
) -> tuple[str, Path] | None:
    def parse(record: stored.Record) -> tuple[Path, str] | None:
        folder = Path(record["folder"])
        return (folder, record["weights"]) if (folder / "model.safetensors").exists() else None

    for kind in kinds:
        if found := stored.HEADS_POINTER.read(_pointer(cache, target, kind), parse):
            folder, weights = found
            if weights == target.version():
                return kind, folder
            if weights in target.former_versions():
                with contextlib.suppress(OutriderError):  # the cache may be read-only
                    note_heads(cache, target, kind, folder)
                return kind, folder
    return None


def find_heads(model: Model, offline: bool) -> Checkpoint:
    """Find a learned drafter's files. Refuse heads that a later release of Outrider trained."""
    heads = Checkpoint.find(model, offline)
    stored.HEADS.check_version(heads.name, heads.config.section("outrider").get("version", 1))
    return heads


def _pointer(cache: Path, target: Checkpoint, kind: str) -> Path:
    return stored.HEADS_POINTER.path(cache, f"{target.label}-{kind}.json")

"""A model's files on the disk, whether they came from a folder or from the hub."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from outrider.errors import OutriderError, first_line
from outrider.models.config import Config, damaged
from outrider.models.hub import Snapshot, find_snapshot
from outrider.models.model import Model, PathName


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: Config
    generation: Config
    snapshot: Snapshot | None

    @classmethod
    def find(cls, model: Model, offline: bool) -> "Checkpoint":
        folder, snapshot = locate(model.source, model.revision, model.cache, offline)
        return cls(
            os.fspath(model.source),
            folder,
            Config.read(required(folder / "config.json")),
            Config.read(folder / "generation_config.json", optional=True),
            snapshot,
        )

    @property
    def short_name(self) -> str:
        return self.name.rpartition("/")[2] if self.snapshot else self.folder.name

    @property
    def label(self) -> str:
        """A name for this model's files in the cache."""
        readable = re.sub(r"[^\w.-]", "_", self.short_name, flags=re.ASCII)
        return f"{readable[:64]}-{self.origin()}"

    def origin(self) -> str:
        """Tell this model from others: a hub model by its commit, a folder by its path."""
        return _digest((self.name, self.folder.name) if self.snapshot else str(self.folder))

    def version(self) -> str:
        """Change whenever the weights may have. A commit never changes."""
        if self.snapshot:
            return self.folder.name
        stats = [(path.name, path.stat()) for path in [self.config.path, *self.shards()]]
        return _digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])

    def shards(self) -> list[Path]:
        """Return the weight files, downloading them if need be."""
        names = self._shard_names()
        if self.snapshot:
            self.snapshot.fetch(names)
        return [required(self.folder / name) for name in names]

    def download_size(self) -> int:
        """Return the bytes of weights that are not on the disk yet."""
        return self.snapshot.download_size(self._shard_names()) if self.snapshot else 0

    def weights_size(self) -> int:
        paths = (
            [self.folder / name for name in self._shard_names()] if self.snapshot else self.shards()
        )
        return max(1, self.download_size() + sum(p.stat().st_size for p in paths if p.exists()))

    def _shard_names(self) -> list[str]:
        index = Config.read(self.folder / "model.safetensors.index.json", optional=True)
        listed = index.section("weight_map").values.values()
        if any(not isinstance(name, str) or Path(name).name != name for name in listed):
            raise damaged(index.path, "it names a file outside its folder")
        return sorted(set(listed)) or ["model.safetensors"]


def locate(
    source: PathName, revision: str | None, cache: Path, offline: bool
) -> tuple[Path, Snapshot | None]:
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        if revision is not None:
            raise OutriderError(f"{path} is a folder, which has no revisions. Drop the revision.")
        return Path(path).resolve(), None
    if os.path.isfile(path):
        raise OutriderError(f"{path} is a file. Name the folder that holds config.json.")
    snapshot = find_snapshot(os.fspath(source), revision, cache, offline)
    return snapshot.folder, snapshot


def required(path: Path) -> Path:
    try:
        path.open("rb").close()
    except FileNotFoundError as error:
        raise OutriderError(
            f"{path.parent} has no {path.name}. Fetch the model's missing files."
        ) from error
    except OSError as error:
        raise OutriderError(f"Cannot read {path}: {first_line(error)}.") from error
    return path


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]

"""A model's files on the disk, whether they came from a folder or from the hub."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from outrider.errors import OutriderError, first_line
from outrider.models.config import Config, damaged
from outrider.models.hub import Snapshot, find_snapshot
from outrider.models.loaded import saved
from outrider.models.model import Model, PathName
from outrider.models.tensors import Shards, Tensors

if TYPE_CHECKING:
    from outrider.models.gguf.file import GgufFile

_SPLIT = re.compile(r"-\d{5}-of-(?!00000)(00\d{3})(?=\.gguf$)")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: Config
    generation: Config
    snapshot: Snapshot | None
    gguf: "GgufFile | None" = None  # then the folder is in the cache, and holds only its tokenizer

    @classmethod
    def find(cls, model: Model, offline: bool) -> "Checkpoint":
        if model.loaded is None and (paths := _gguf_paths(model, offline)):
            return cls._from_gguf(model, paths)
        if (loaded := model.loaded) is None:
            folder, snapshot = locate(model.name, model.revision, model.cache, offline)
        else:
            settings = getattr(loaded, "config", None), getattr(loaded, "generation_config", None)
            folder, snapshot = saved(model.name, *settings), None
        return cls(
            model.name,
            folder,
            Config.read(required(folder / "config.json")),
            Config.read(folder / "generation_config.json", optional=True),
            snapshot,
        )

    @classmethod
    def _from_gguf(cls, model: Model, paths: list[Path]) -> "Checkpoint":
        from outrider.models.gguf.file import GgufFile  # slow to import

        file = GgufFile(paths)
        folder = model.cache / "tokenizers-v1" / _digest((str(paths[0]), _stamps(paths)))
        if model.tokenizer is None:
            file.write_tokenizer(folder)
        return cls(model.name, folder, file.config, file.generation, None, file)

    @property
    def short_name(self) -> str:
        if self.gguf:
            return self.gguf.paths[0].stem
        return self.name.rpartition("/")[2] if self.snapshot else self.folder.name

    @property
    def label(self) -> str:
        """A name for this model's files in the cache."""
        readable = re.sub(r"[^\w.-]", "_", self.short_name, flags=re.ASCII)
        return f"{readable[:64]}-{self.origin()}"

    def origin(self) -> str:
        """Tell this model from others: a hub model by its commit, a folder by its path."""
        if self.snapshot:
            return _digest((self.name, self.folder.name))
        return _digest(str(self.gguf.paths[0] if self.gguf else self.folder))

    def version(self) -> str:
        """Change whenever the weights may have. A commit never changes."""
        if self.snapshot:
            return self.folder.name
        return _digest(_stamps([self.config.path, *self.shards()]))

    def tensors(self) -> Tensors:
        return self.gguf or Shards(self.shards())

    def shards(self) -> list[Path]:
        """Return the weight files, downloading them if need be."""
        if self.gguf:
            return self.gguf.paths
        names = self._shard_names()
        if self.snapshot:
            self.snapshot.fetch(names)
        return [required(self.folder / name) for name in names]

    def has_safetensors(self) -> bool:
        first = self._shard_names()[:1]
        here = (self.folder / first[0]).exists()
        return here or bool(self.snapshot and self.snapshot.offered(first))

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


def _gguf_paths(model: Model, offline: bool) -> list[Path]:
    """Find the parts of a GGUF file, on the disk or as `repo:file`. A folder has none."""
    path = os.path.expanduser(model.name)
    if os.path.isdir(path) or not (os.path.isfile(path) or path.lower().endswith(".gguf")):
        return []
    repo, _, file = ("", "", path) if os.path.exists(path) else path.rpartition(":")
    names = [file]
    if split := _SPLIT.search(file):
        names = [_SPLIT.sub(f"-{n + 1:05}-of-{split[1]}", file) for n in range(int(split[1]))]
    if repo:
        folder = find_snapshot(repo, model.revision, model.cache, offline, names).folder
    elif model.revision is not None:
        raise OutriderError(f"{path} is a file, which has no revisions. Drop the revision.")
    else:
        folder = Path.cwd()
    return [required(Path(os.path.abspath(folder / name))) for name in names]


def _stamps(paths: list[Path]) -> list[tuple[str, int, int]]:
    stats = [(path.name, path.stat()) for path in paths]
    return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]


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

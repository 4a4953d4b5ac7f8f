"""From a model's name to the place of its files: a folder, or a repository on the hub."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from outrider.errors import OutriderError
from outrider.files.config import Config, damaged
from outrider.files.failures import trying_to
from outrider.models import file_names
from outrider.models.file_names import ENCODER_TENSOR, WEIGHT_FILES
from outrider.models.hub.client import Repository
from outrider.models.hub.short_names import suggestion
from outrider.models.hub.snapshot import HubName, find_commit
from outrider.models.model import Model, PathName


@dataclass(frozen=True)
class Location:
    folder: Path
    hub: Repository | None = None  # then large files are not in the folder until they are fetched
    gguf_parts: Sequence[str] = ()  # if the name means a GGUF file in that folder

    def first_of(self, names: Sequence[str]) -> str | None:
        """Return the first of these files that is on the disk, or else the first on the hub."""
        here = next((name for name in names if os.path.lexists(self.folder / name)), None)
        return here or (next(filter(self.hub.has, names), None) if self.hub else None)

    def fetch(self, names: Sequence[str]) -> list[Path]:
        """Return these files, downloading them if need be."""
        if self.hub:
            self.hub.fetch(names)
        return [required(self.folder / name) for name in names]

    def lacks(self, what: str) -> OutriderError:
        if self.hub:
            return OutriderError(f"{self.hub.name} has no {what}. {self.hub.contents()}")
        contents = file_names.described(_names_in(self.folder))
        return OutriderError(f"{self.folder} has no {what}. {contents}")

    def weight_files(self, prefix: str, with_encoders: bool = False) -> Sequence[str]:
        """Name the files that hold the tensors whose names start with `prefix`.

        A multimodal model may have files that hold only its encoders of images and sound.
        """
        if self.gguf_parts:
            return self.gguf_parts
        if (index := self.index) is None:
            return [self._first_file]
        listed = [
            shard
            for name, shard in index.section("weight_map").values.items()
            if name.startswith(prefix) and (with_encoders or not ENCODER_TENSOR.match(name))
        ]
        if any(not isinstance(name, str) or Path(name).name != name for name in listed):
            raise damaged(index.path, "it names a file outside its folder")
        return sorted(set(listed)) or [self._first_file.removesuffix(".index.json")]

    @functools.cached_property
    def index(self) -> Config | None:
        """The list of which file holds each tensor, if the weights are in several."""
        if self.gguf_parts or not self._first_file.endswith(".json"):
            return None
        return Config.read(*self.fetch([self._first_file]))

    @functools.cached_property
    def _first_file(self) -> str:
        """The name of the only file of weights, or of the index of several."""
        if (first := self.first_of(WEIGHT_FILES)) is None:
            raise self.lacks("model.safetensors or pytorch_model.bin")
        return first


def locate(source: PathName, revision: str | None, cache: Path, offline: bool) -> Location:
    """Find a folder, or else a name on the hub."""
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        if revision is not None:
            raise OutriderError(f"{path} is a folder, which has no revisions. Drop the revision.")
        return Location(Path(path).resolve())
    if os.path.isfile(path):
        raise OutriderError(f"{path} is a file. Name the folder that holds config.json.")
    try:
        hub, parts = find_commit(HubName.parse(os.fspath(source), revision), cache, offline)
    except OutriderError as error:
        if "/" in path or not (nearest := suggestion(path)):
            raise
        raise OutriderError(f"{error}{nearest}") from error
    return Location(hub.folder, hub, parts)


def local_gguf(model: Model) -> Location | None:
    """Find a GGUF file on the disk: a file of any name, or the best in a folder."""
    path = os.path.expanduser(model.name)
    if os.path.isdir(path):
        names = _names_in(Path(path))
        is_checkpoint = "config.json" in names and set(WEIGHT_FILES) & set(names)
        if is_checkpoint or not (found := file_names.matching_gguf(names, None)):
            return None
        path = os.path.join(path, found[0])
    elif not os.path.isfile(path):
        top = path.partition("/")[0]  # as in owner/repo/file.gguf
        on_hub = ":" in path or (path.count("/") > 1 and top and not os.path.exists(top))
        if on_hub or not file_names.is_gguf(path):
            return None
    if model.revision is not None:
        raise OutriderError(f"{path} is a file, which has no revisions. Drop the revision.")
    parts = [required(Path(os.path.abspath(part))) for part in file_names.parts_of(path)]
    return Location(parts[0].parent, gguf_parts=[part.name for part in parts])


def required(path: Path) -> Path:
    with trying_to("read", path):
        try:
            path.open("rb").close()
        except FileNotFoundError as error:
            raise OutriderError(
                f"{path.parent} has no {path.name}. Fetch the model's missing files."
            ) from error
    return path


def _names_in(folder: Path) -> list[str]:
    with trying_to("read", folder):
        return os.listdir(folder)

"""A model's files on the disk, whether they came from a folder or from the hub."""

import contextlib
import dataclasses
import functools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from outrider import stored
from outrider.errors import OutriderError, first_line, needs_extra
from outrider.files.config import Config, damaged
from outrider.files.text import read_text
from outrider.models import file_names, ollama_store, versions
from outrider.models.file_names import ADAPTER_CONFIG, WEIGHT_FILES
from outrider.models.hub.client import Repository
from outrider.models.hub.short_names import suggestion
from outrider.models.hub.snapshot import HubName, find_commit
from outrider.models.loaded import saved
from outrider.models.model import Model, PathName
from outrider.models.ollama_store import OllamaModel
from outrider.models.purpose import Purpose, purpose_of_folder
from outrider.models.versions import Version, short_digest
from outrider.models.weights.tensors import PickledShards, Shards, Tensors

if TYPE_CHECKING:
    from outrider.models.gguf.file import GgufFile
    from outrider.models.weights.lora import Adapter, Change, Rows

_ENCODER = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|model)|embed_(vision|audio)|multi_modal_projector)\."
)


@dataclass(frozen=True)
class Checkpoint:
    """Finding one reads only small files, or a GGUF header. Weights are fetched on demand."""

    name: str
    folder: Path
    config: Config
    generation: Config
    hub: Repository | None
    cache: Path
    gguf: "GgufFile | None" = None  # then the folder is in the cache, and holds only its tokenizer
    prefix: str = ""  # if set, only the files that hold tensors with such names are fetched
    adapter: "Adapter | None" = None
    ollama: OllamaModel | None = None

    @classmethod
    def find(cls, model: Model, offline: bool) -> "Checkpoint":
        found = cls._find(model, offline)
        if model.adapter is None:
            return found
        if model.loaded is not None or found.adapter:
            has = "has an adapter already" if found.adapter else "is already loaded"
            raise OutriderError(f"{found.short_name} {has}, so it takes no adapter.")
        return dataclasses.replace(found, adapter=_find_adapter(model.adapter, model, offline))

    @classmethod
    def _find(cls, model: Model, offline: bool) -> "Checkpoint":
        if (loaded := model.loaded) is not None:
            settings = getattr(loaded, "config", None), getattr(loaded, "generation_config", None)
            folder, hub = saved(model.name, *settings), None
        elif model.name.startswith(ollama_store.PREFIX) and not os.path.exists(model.name):
            return cls._from_ollama(model)
        elif paths := _local_gguf(model):
            return cls.from_gguf(model, paths, None)
        else:
            folder, hub, parts = locate(model.name, model.revision, model.cache, offline)
            if parts:
                return cls.from_gguf(model, [folder / part for part in parts], hub)
            if (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
                return cls._base_with(folder, hub, model, offline)
        if not os.path.lexists(folder / "config.json"):
            raise _lacks("config.json", folder, hub)
        return cls(
            hub.name if hub else model.name,
            folder,
            Config.read(required(folder / "config.json")),
            Config.read(folder / "generation_config.json", optional=True),
            hub,
            model.cache,
        )

    @classmethod
    def _from_ollama(cls, model: Model) -> "Checkpoint":
        from outrider.models.weights.lora import Adapter  # slow to import

        own = ollama_store.find_in_store(model.name.removeprefix(ollama_store.PREFIX))
        if model.revision is not None:
            raise OutriderError(f"{model.name} has no revisions. Drop the revision.")
        if len(own.adapters) > 1:
            raise OutriderError(f"{model.name} has several adapters, and only one can be merged.")
        found = cls.from_gguf(model, [own.weights], None)
        generation = Config(found.generation.path, found.generation.values | own.sampling)
        adapter = Adapter(own.adapters[0], is_gguf=True) if own.adapters else None
        return dataclasses.replace(found, generation=generation, adapter=adapter, ollama=own)

    @classmethod
    def _base_with(
        cls, folder: Path, hub: Repository | None, model: Model, offline: bool
    ) -> "Checkpoint":
        """Return the base model of the adapter in this folder, with that adapter."""
        from outrider.models.adapters import adapter_in, base_of  # slow to import

        adapter, name = adapter_in(folder, hub, []), base_of(folder)
        try:
            if os.path.exists(Path(name, ADAPTER_CONFIG)) or name == model.name:
                raise OutriderError("It is an adapter too.")
            base = cls._find(dataclasses.replace(model, source=name, revision=None), offline)
        except OutriderError as error:
            message = f"{model.name} is an adapter for {name[:200]}, which cannot be used. {error}"
            raise OutriderError(message) from error
        return dataclasses.replace(base, adapter=adapter)

    @classmethod
    def from_gguf(cls, model: Model, paths: list[Path], hub: Repository | None) -> "Checkpoint":
        from outrider.models.gguf.file import GgufFile  # slow to import

        file = GgufFile(paths, hub)
        folder = stored.TOKENIZERS.path(model.cache, file.tokenizer_key)
        has_tokenizer = model.tokenizer is not None or (folder / "tokenizer.json").exists()
        if file.purpose == "completion" and not has_tokenizer:
            file.write_tokenizer(folder)
            _remove_other_releases_tokenizers(folder)
        return cls(model.name, folder, file.config, file.generation, hub, model.cache, file)

    @property
    def purpose(self) -> Purpose:
        return self.gguf.purpose if self.gguf else purpose_of_folder(self.folder, self.config)

    @property
    def short_name(self) -> str:
        if self.ollama:
            return self.ollama.name.removesuffix(":latest")
        if self.gguf:
            return self.gguf.paths[0].stem
        return self.name.rpartition("/")[2] if self.hub else self.folder.name

    @property
    def label(self) -> str:
        """A name for this model's files in the cache."""
        if self.adapter:
            base = dataclasses.replace(self, adapter=None).label
            return _label(base.rpartition("-")[0], (base, str(self.adapter.path)))
        if self.gguf:
            return gguf_label(self.gguf.paths[0])
        if self.hub:
            return hub_label(self.name, self.folder)
        return _label(self.folder.name, str(self.folder))

    @property
    def full_name(self) -> str:
        """A name that finds this model from any folder."""
        if self.ollama:
            return self.ollama.source
        if self.hub:
            return f"{self.hub.name}:{self.gguf.parts[0]}" if self.gguf else self.hub.name
        return str(self.gguf.paths[0] if self.gguf else self.folder)

    @functools.cached_property
    def origins(self) -> list[str]:
        """Its name, and those of the models that it says it was made from."""
        if self.gguf:
            return [
                self.short_name,
                *self.gguf.origins,
                *(self.ollama.origins if self.ollama else ()),
            ]
        named = [self.name if self.hub else self.short_name, *_base_models(self.folder)]
        return [name for name in (*named, str(self.config.get("_name_or_path", ""))) if name]

    def origin(self) -> str:
        """Return a digest of where it comes from: a hub checkpoint's commit, or else its path."""
        return self.label.rpartition("-")[2]

    def version(self) -> str:
        """Return a name that changes whenever the bytes of the weights or the config do."""
        return self._version.name

    def former_versions(self) -> tuple[str, ...]:
        """Return what release 0.1 gave as the version of these weights.

        Those came from the files' sizes and times, which different weights can share. So they must
        not be the key of anything that an answer is computed from.
        """
        return self._version.stamps

    def has_changed(self) -> bool:
        """Whether its files have been touched since `version` was first called."""
        return self._version.is_outdated()

    @functools.cached_property
    def _version(self) -> Version:
        files = self.adapter.files if self.adapter else []
        if self.gguf or not self.hub:  # otherwise the label has the commit
            files = [self.config.path, *self.shards(), *files]
        record = stored.FILE_HASHES.path(self.cache, f"{self.label}.json")
        if not files:
            return Version(self.folder.name)
        return versions.version_of(files, record, not self.prefix)

    @functools.cached_property
    def adapted(self) -> "Mapping[str, tuple[Change, Rows]]":
        """The tensors that its adapter changes. Reading this refuses one that does not fit."""
        if self.adapter is None:
            return {}
        from outrider.models.adapters import changed_tensors

        return changed_tensors(self.adapter, self, self.gguf is not None)

    def tensors(self) -> Tensors:
        if not self.adapter:
            return self._own_tensors()
        from outrider.models.weights.lora import Merged

        return Merged(self._own_tensors(), self.adapted)

    def _own_tensors(self) -> Tensors:
        if self.gguf:
            self.shards()
            return self.gguf
        if self.shard_names[0].endswith(".safetensors"):
            quantised = self.config.text_model().section("quantization_config")
            return Shards(self.shards(), quantised.token_ids("weight_block_size"))
        with needs_extra("torch", f"Reading {self.shard_names[0]}"):
            import torch  # noqa: F401  (if it is missing, say so before the download)
        return PickledShards(self.shards())

    @property
    def has_image_settings(self) -> bool:
        return any((self.folder / name).exists() for name in file_names.IMAGE_SETTINGS)

    @property
    def is_sharded(self) -> bool:
        return not self.gguf and self._index is not None

    def has_tensor(self, name: str) -> bool:
        """Where there is a header or an index to ask, no weights are downloaded."""
        if self.gguf:
            return self.gguf.has(name)
        if self._index:
            return name in self._index.section("weight_map").values
        return self._own_tensors().has(name)

    def shards(self, with_encoders: bool = False) -> list[Path]:
        """Return the weight files, downloading them if need be."""
        if self.hub:
            self.hub.fetch(self._shard_names(True) if with_encoders else self.shard_names)
        return list(map(required, self._shard_paths))

    def is_downloaded(self) -> bool:
        return not self.hub or all(path.exists() for path in self._shard_paths)

    def download_size(self) -> int:
        """Return the bytes of weights that are not on the disk yet."""
        return self.hub.download_size(self.shard_names) if self.hub else 0

    def weights_size(self) -> int:
        paths = self._shard_paths if self.hub else self.shards()
        return max(1, self.download_size() + sum(p.stat().st_size for p in paths if p.exists()))

    def first_of(self, names: Sequence[str]) -> str | None:
        """Return the first of these files that is on the disk, or else the first on the hub."""
        here = next((name for name in names if os.path.lexists(self.folder / name)), None)
        return here or (next(filter(self.hub.has, names), None) if self.hub else None)

    @functools.cached_property
    def shard_names(self) -> list[str]:
        return self._shard_names(with_encoders=False)

    def _shard_names(self, with_encoders: bool) -> list[str]:
        """A multimodal model may have files that hold only its encoders of images and sound."""
        if self.gguf:
            return self.gguf.parts
        if (index := self._index) is None:
            return [self._first_file]
        listed = [
            shard
            for name, shard in index.section("weight_map").values.items()
            if name.startswith(self.prefix) and (with_encoders or not _ENCODER.match(name))
        ]
        if any(not isinstance(name, str) or Path(name).name != name for name in listed):
            raise damaged(index.path, "it names a file outside its folder")
        return sorted(set(listed)) or [self._first_file.removesuffix(".index.json")]

    @functools.cached_property
    def _first_file(self) -> str:
        """The name of the only file of weights, or of the index of several."""
        if (first := self.first_of(WEIGHT_FILES)) is None:
            raise _lacks("model.safetensors or pytorch_model.bin", self.folder, self.hub)
        return first

    @functools.cached_property
    def _index(self) -> Config | None:
        if not self._first_file.endswith(".json"):
            return None
        if self.hub:
            self.hub.fetch([self._first_file])
        return Config.read(self.folder / self._first_file)

    @property
    def _shard_paths(self) -> list[Path]:
        return self.gguf.paths if self.gguf else [self.folder / name for name in self.shard_names]


def gguf_label(path: Path) -> str:
    return _label(path.stem, str(path))


def hub_label(name: str, snapshot: Path) -> str:
    return _label(name.rpartition("/")[2], (name, snapshot.name))


def _label(name: str, origin: object) -> str:
    readable = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    return f"{readable[:64]}-{short_digest(origin)}"


def _base_models(folder: Path) -> list[str]:
    import yaml

    # A model card is free text, so whatever is wrong with it only means that it says nothing.
    with contextlib.suppress(OutriderError, yaml.YAMLError, ValueError, RecursionError):
        before, header, _ = read_text(folder / "README.md", "utf-8-sig").split("---\n", 2)
        card = None if before.strip() else yaml.safe_load(header)
        bases = card.get("base_model") if isinstance(card, dict) else None
        return [b for b in (bases if isinstance(bases, list) else [bases]) if isinstance(b, str)]
    return []


def _find_adapter(source: PathName, model: Model, offline: bool) -> "Adapter":
    from outrider.models.adapters import adapter_in  # slow to import

    path = Path(os.path.abspath(os.path.expanduser(source)))
    if not path.is_file():
        return adapter_in(*locate(source, None, model.cache, offline))
    is_gguf = path.suffix not in (".safetensors", ".json")
    return adapter_in(path.parent, None, [path.name] * is_gguf)


def _local_gguf(model: Model) -> list[Path]:
    """Find the parts of a GGUF file on the disk: a file of any name, or the best in a folder."""
    path = os.path.expanduser(model.name)
    if os.path.isdir(path):
        names = _names_in(Path(path))
        is_checkpoint = "config.json" in names and set(WEIGHT_FILES) & set(names)
        if is_checkpoint or not (found := file_names.matching_gguf(names, None)):
            return []
        path = os.path.join(path, found[0])
    elif not os.path.isfile(path):
        top = path.partition("/")[0]  # as in owner/repo/file.gguf
        on_hub = ":" in path or (path.count("/") > 1 and top and not os.path.exists(top))
        if on_hub or not file_names.is_gguf(path):
            return []
    if model.revision is not None:
        raise OutriderError(f"{path} is a file, which has no revisions. Drop the revision.")
    return [required(Path(os.path.abspath(part))) for part in file_names.parts_of(path)]


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise OutriderError(f"Cannot read {folder}: {first_line(error)}.") from error


def _lacks(what: str, folder: Path, hub: Repository | None) -> OutriderError:
    if hub:
        return OutriderError(f"{hub.name} has no {what}. {hub.contents()}")
    return OutriderError(f"{folder} has no {what}. {file_names.described(_names_in(folder))}")


def _remove_other_releases_tokenizers(ours: Path) -> None:
    """Each folder is named DIGEST-VERSION, with our reader's version. Version 1 wrote DIGEST."""
    for folder in ours.parent.glob("*"):
        found = re.fullmatch(r"[0-9a-f]{16,}(-\d+)?", folder.name)
        if found and not ours.name.endswith(found[1] or "-1"):
            shutil.rmtree(folder, ignore_errors=True)


def locate(
    source: PathName, revision: str | None, cache: Path, offline: bool
) -> tuple[Path, Repository | None, list[str]]:
    """Return a name's folder and, for a hub name, its repository and any GGUF file's parts."""
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        if revision is not None:
            raise OutriderError(f"{path} is a folder, which has no revisions. Drop the revision.")
        return Path(path).resolve(), None, []
    if os.path.isfile(path):
        raise OutriderError(f"{path} is a file. Name the folder that holds config.json.")
    try:
        hub, parts = find_commit(HubName.parse(os.fspath(source), revision), cache, offline)
    except OutriderError as error:
        if "/" in path or not (nearest := suggestion(path)):
            raise
        raise OutriderError(f"{error}{nearest}") from error
    return hub.folder, hub, parts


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

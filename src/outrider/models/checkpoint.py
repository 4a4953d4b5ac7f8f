"""A model's files on the disk, whether they came from a folder or from the hub."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from outrider import stored
from outrider.errors import OutriderError, needs_extra
from outrider.files.config import Config
from outrider.files.text import read_text
from outrider.models import adapters, ollama_store, versions
from outrider.models.file_names import ADAPTER_CONFIG
from outrider.models.hub.client import Repository
from outrider.models.loaded import saved
from outrider.models.location import Location, local_gguf, locate, required
from outrider.models.model import Model
from outrider.models.ollama_store import OllamaModel
from outrider.models.purpose import Purpose, purpose_of_folder, wrong_purpose
from outrider.models.versions import Version, short_digest
from outrider.models.weights.lora import Adapter, Change, Merged, Rows
from outrider.models.weights.tensors import PickledShards, Shards, Tensors

if TYPE_CHECKING:
    from outrider.models.gguf.file import GgufFile


@dataclass(frozen=True)
class Checkpoint:
    """Finding one reads only small files, or a GGUF header. Weights are fetched on demand."""

    name: str
    location: Location  # of its weights
    folder: Path  # of its tokenizer and settings; for a GGUF file, this is in our cache
    config: Config
    generation: Config
    cache: Path
    gguf: "GgufFile | None" = None
    prefix: str = ""  # if set, only the files that hold tensors with such names are fetched
    adapter: Adapter | None = None
    ollama: OllamaModel | None = None

    @classmethod
    def find(cls, model: Model, offline: bool) -> "Checkpoint":
        found = cls._find(model, offline)
        if model.adapter is None:
            return found
        if model.loaded is not None or found.adapter:
            has = "has an adapter already" if found.adapter else "is already loaded"
            raise OutriderError(f"{found.short_name} {has}, so it takes no adapter.")
        adapter = adapters.find_adapter(model.adapter, model.cache, offline)
        return dataclasses.replace(found, adapter=adapter)

    @classmethod
    def _find(cls, model: Model, offline: bool, is_base: bool = False) -> "Checkpoint":
        """`is_base` says that an adapter has named this model."""
        if (loaded := model.loaded) is not None:
            settings = getattr(loaded, "config", None), getattr(loaded, "generation_config", None)
            location = Location(saved(model.name, *settings))
        elif model.name.startswith(ollama_store.PREFIX) and not os.path.exists(model.name):
            return cls._from_ollama(model)
        else:
            location = local_gguf(model) or locate(model.name, model.revision, model.cache, offline)
        if location.gguf_parts:
            return cls.from_gguf(model, location)
        folder = location.folder
        if (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
            if is_base:
                raise OutriderError("It is an adapter too.")
            return cls._base_with(location, model, offline)
        if not os.path.lexists(folder / "config.json"):
            raise location.lacks("config.json")
        config = Config.read(required(folder / "config.json"))
        generation = Config.read(folder / "generation_config.json", optional=True)
        name = location.hub.name if location.hub else model.name
        return cls(name, location, folder, config, generation, model.cache)

    @classmethod
    def _from_ollama(cls, model: Model) -> "Checkpoint":
        own = ollama_store.find_in_store(model.name.removeprefix(ollama_store.PREFIX))
        if model.revision is not None:
            raise OutriderError(f"{model.name} has no revisions. Drop the revision.")
        if len(own.adapters) > 1:
            raise OutriderError(f"{model.name} has several adapters, and only one can be merged.")
        found = cls.from_gguf(model, Location(own.weights.parent, gguf_parts=[own.weights.name]))
        generation = Config(found.generation.path, found.generation.values | own.sampling)
        adapter = Adapter(own.adapters[0], is_gguf=True) if own.adapters else None
        return dataclasses.replace(found, generation=generation, adapter=adapter, ollama=own)

    @classmethod
    def _base_with(cls, location: Location, model: Model, offline: bool) -> "Checkpoint":
        """Return the base model of the adapter in this location, with that adapter."""
        adapter, name = adapters.adapter_in(location), adapters.base_of(location.folder)
        try:
            named = dataclasses.replace(model, source=name, revision=None)
            base = cls._find(named, offline, is_base=True)
            if base.adapter or os.path.exists(Path(name, ADAPTER_CONFIG)):
                raise OutriderError("It has an adapter already.")
        except OutriderError as error:
            message = f"{model.name} is an adapter for {name[:200]}, which cannot be used. {error}"
            raise OutriderError(message) from error
        return dataclasses.replace(base, adapter=adapter)

    @classmethod
    def from_gguf(cls, model: Model, location: Location) -> "Checkpoint":
        from outrider.models.gguf.file import GgufFile  # slow to import

        file = GgufFile([location.folder / part for part in location.gguf_parts], location.hub)
        folder = stored.TOKENIZERS.path(model.cache, file.tokenizer_key)
        has_tokenizer = model.tokenizer is not None or (folder / "tokenizer.json").exists()
        if file.purpose == "completion" and not has_tokenizer:
            file.write_tokenizer(folder)
        return cls(model.name, location, folder, file.config, file.generation, model.cache, file)

    @property
    def hub(self) -> Repository | None:
        return self.location.hub

    @property
    def purpose(self) -> Purpose:
        return self.gguf.purpose if self.gguf else purpose_of_folder(self.folder, self.config)

    def check_writes_text(self) -> None:
        """Only a GGUF file is refused here. A folder is left to the backend that loads it."""
        if self.gguf and self.purpose != "completion":
            raise wrong_purpose(self.short_name, self.purpose)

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
            return f"{self.hub.name}:{self.location.gguf_parts[0]}" if self.gguf else self.hub.name
        return str(self.gguf.paths[0] if self.gguf else self.folder)

    @functools.cached_property
    def origins(self) -> list[str]:
        """Its name, and those of the models that it says it was made from."""
        if self.gguf:
            in_ollama = self.ollama.origins if self.ollama else []
            return [self.short_name, *self.gguf.origins, *in_ollama]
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
    def adapted(self) -> Mapping[str, tuple[Change, Rows]]:
        """The tensors that its adapter changes. Reading this refuses one that does not fit."""
        if self.adapter is None:
            return {}
        return adapters.changed_tensors(self.adapter, self, self.gguf is not None)

    def tensors(self) -> Tensors:
        return Merged(self._own_tensors(), self.adapted) if self.adapter else self._own_tensors()

    def _own_tensors(self) -> Tensors:
        if self.gguf:
            self.shards()
            return self.gguf
        if self._shard_names[0].endswith(".safetensors"):
            quantised = self.config.text_model().section("quantization_config")
            return Shards(self.shards(), quantised.token_ids("weight_block_size"))
        with needs_extra("torch", f"Reading {self._shard_names[0]}"):
            import torch  # noqa: F401  (if it is missing, say so before the download)
        return PickledShards(self.shards())

    def has_tensor(self, name: str) -> bool:
        """Where there is a header or an index to ask, no weights are downloaded."""
        if self.gguf:
            return self.gguf.has(name)
        if index := self.location.index:
            return name in index.section("weight_map").values
        return self._own_tensors().has(name)

    def shards(self, with_encoders: bool = False) -> list[Path]:
        """Return the weight files, downloading them if need be."""
        if with_encoders:
            return self.location.fetch(self.location.weight_files(self.prefix, with_encoders=True))
        return self.location.fetch(self._shard_names)

    def is_downloaded(self) -> bool:
        return not self.hub or all(path.exists() for path in self._shard_paths)

    def download_size(self) -> int:
        """Return the bytes of weights that are not on the disk yet."""
        return self.hub.download_size(self._shard_names) if self.hub else 0

    def weights_size(self) -> int:
        paths = self._shard_paths if self.hub else self.shards()
        return max(1, self.download_size() + sum(p.stat().st_size for p in paths if p.exists()))

    @functools.cached_property
    def _shard_names(self) -> Sequence[str]:
        return self.location.weight_files(self.prefix)

    @property
    def _shard_paths(self) -> list[Path]:
        return [self.location.folder / name for name in self._shard_names]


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

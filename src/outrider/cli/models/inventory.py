"""The models on this machine: their downloads, and our files for each.

Downloads are in Hugging Face's cache, which other programs use too. In our own cache, the name of
every file that belongs to a model starts with that model's label.
"""

import contextlib
import dataclasses
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from outrider import stored
from outrider.architectures import ARCHITECTURES, text_config
from outrider.errors import OutriderError
from outrider.files.config import Config
from outrider.models import file_names, last_use
from outrider.models.checkpoint import gguf_label, hub_label
from outrider.models.hub.client import snapshot_folder
from outrider.models.hub.short_names import shortened, suggestion
from outrider.models.hub.snapshot import HubName
from outrider.models.model import Model
from outrider.models.ollama_store import OllamaModel, ollama_models
from outrider.models.purpose import purpose_of_folder

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo, DeleteCacheStrategy, HFCacheInfo

_LABEL = re.compile(r".*-[0-9a-f]{16}(?=[-.])")
_CONVERTED = stored.WEIGHTS.listed_folders
_TRAINED = {format.folder for format in stored.IN_CACHE if not format.rebuildable}


@dataclass
class Download:
    scan: "HFCacheInfo"
    repository: "CachedRepoInfo"
    files: list["CachedFileInfo"]

    @property
    def size(self) -> int:
        return sum({file.blob_path: file.size_on_disk for file in self.files}.values())

    def deletion(self) -> "DeleteCacheStrategy":
        """Plan to delete the whole repository, unless it holds another GGUF model too."""
        revisions = self.repository.revisions
        others = (f.file_name for r in revisions for f in r.files if f not in self.files)
        if any(name.endswith((".gguf", *file_names.WEIGHT_FILES)) for name in others):
            return self.scan.delete_files(*self.files)
        # A fork or a renamed repository has the same commits, and must not be taken for this one.
        alone = dataclasses.replace(self.scan, repos=frozenset([self.repository]))
        return alone.delete_revisions(*(revision.commit_hash for revision in revisions))


@dataclass
class StoredModel:
    name: str  # a hub name, with its file if that is GGUF, or a path
    download: Download | None = None
    files: list[Path] = field(default_factory=list)  # and folders, in our cache
    converted: Counter[str] = field(default_factory=Counter)  # bytes of those files, by format
    drafters: Sequence[str] = ()
    ollama: OllamaModel | None = None

    @property
    def trained(self) -> list[Path]:
        return [path for path in self.files if path.parent.name in _TRAINED]

    @property
    def last_used(self) -> float | None:
        return max((path.lstat().st_mtime for path in self.files), default=None)


def stored_models(cache: Path) -> list[StoredModel]:
    """List what has been loaded, and the downloads that could be. The last used comes first."""
    stored.tidy(cache)
    own, models = _files_by_label(cache), dict[str, StoredModel]()
    for name, label, download in _downloads():
        if label in own or _could_run(download):
            model = models.setdefault(name, StoredModel(name))
            download.files += model.download.files if model.download else []  # of other commits
            model.download = download
            _add_own(model, cache, label, own.pop(label, []))
    for each in ollama_models():
        models[each.source] = StoredModel(each.source, ollama=each)
    for label, files in own.items():
        use = last_use.last_use(cache, label)
        name = use.name if use else label  # earlier releases kept no record of the name
        _add_own(models.setdefault(name, StoredModel(name)), cache, label, files)
    return sorted(models.values(), key=lambda model: (-(model.last_used or 0), model.name))


def named(models: Sequence[StoredModel], name: str) -> StoredModel:
    """Find a model by any name that loads it, or by the last part of that."""
    full = Model(name).name.removesuffix(":latest")
    path = os.path.expanduser(full)
    spellings = {full.lower(), os.path.abspath(path).lower(), os.path.realpath(path).lower()}
    found = [model for model in models if model.name.lower() in spellings]
    found = found or [model for model in models if _also_means(full, model.name)]
    if len(found) > 1:
        raise OutriderError(f"{name} could mean {' or '.join(m.name for m in found)}. Name one.")
    if not found:
        nearest = suggestion(name, (shortened(model.name) for model in models))
        raise OutriderError(f"There is no {name} on this machine.{nearest} See `outrider list`.")
    return found[0]


def size_on_disk(path: Path) -> int:
    return sum(each.lstat().st_size for each in (path, *path.rglob("*")) if not each.is_dir())


def delete(path: Path) -> None:
    (shutil.rmtree if path.is_dir() and not path.is_symlink() else Path.unlink)(path)


def _also_means(asked: str, name: str) -> bool:
    repository, _, file = name.partition(":")
    with contextlib.suppress(OutriderError):  # then it is no hub name
        wanted = HubName.parse(asked, None)
        if wanted.repository.lower() in (repository.lower(), Path(repository).name.lower()):
            return not wanted.tag or bool(file_names.matching_gguf([file], wanted.tag))
    return asked == Path(name).name


def _add_own(model: StoredModel, cache: Path, label: str, files: list[Path]) -> None:
    model.files += files
    for path in files:
        if path.parent.name in _CONVERTED and path.name.startswith(f"{label}."):
            model.converted[path.name.removeprefix(f"{label}.")] += size_on_disk(path)
    if use := last_use.last_use(cache, label):
        model.drafters = use.drafters or model.drafters


def _files_by_label(cache: Path) -> dict[str, list[Path]]:
    paths = [path for path in sorted(cache.glob("*/*")) if path.suffix != ".lock"]
    telling = (path for path in paths if path.parent.name in (stored.LAST_USE.folder, *_CONVERTED))
    # Trained heads have a label too, which starts with their model's. The shorter one wins.
    labels = sorted({found[0] for path in telling if (found := _LABEL.match(path.name))}, key=len)
    files = defaultdict(list)
    for path in paths:
        if label := next((label for label in labels if path.name.startswith(label)), None):
            files[label].append(path)
    return files


def _downloads() -> Iterator[tuple[str, str, Download]]:
    """Yield each checkpoint and GGUF model in Hugging Face's cache, with its name and label."""
    from huggingface_hub import constants, errors, scan_cache_dir

    try:
        scan = scan_cache_dir(constants.HF_HUB_CACHE)
    except errors.CacheNotFound:
        return
    for repository in (each for each in scan.repos if each.repo_type == "model"):
        name = repository.repo_id
        for revision in repository.revisions:
            # The scan follows links to the cache's folder, and labels are made without that.
            folder = snapshot_folder(name, revision.commit_hash)
            files = {
                file.file_path.relative_to(revision.snapshot_path).as_posix(): file
                for file in revision.files
            }
            for first in filter(file_names.is_first_gguf, files):
                parts = [files[part] for part in file_names.parts_of(first) if part in files]
                label = gguf_label(folder / first)
                yield f"{name}:{first}", label, Download(scan, repository, parts)
            if "config.json" in files:
                others = [file for path, file in files.items() if not file_names.is_gguf(path)]
                yield name, hub_label(name, folder), Download(scan, repository, others)


def _could_run(download: Download) -> bool:
    """Leave out other programs' models, such as those for images."""
    paths = {file.file_name: file.file_path for file in download.files}
    folder = min(paths.values(), key=lambda path: len(path.parts)).parent
    if not any(name.endswith((".safetensors", ".bin")) for name in paths):
        return bool(file_names.gguf_models(paths))
    with contextlib.suppress(OutriderError):
        config = Config.read(folder / "config.json")
        is_native = text_config(config).get("model_type") in ARCHITECTURES
        return is_native or purpose_of_folder(folder, config) != "completion"
    return False

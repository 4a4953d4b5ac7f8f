"""From a hub name to one commit's folder in the hub's cache, with only the files that we read."""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from outrider.errors import OutriderError, size_text
from outrider.files.writing import write_whole
from outrider.models import file_names
from outrider.models.file_names import SMALL_FILES, WEIGHT_FILES, is_gguf, parts_of
from outrider.models.hub.client import Repository, not_readable, snapshot_folder

log = logging.getLogger("outrider.progress")

# A pointer is a small file in our cache, which says what commit and files a name has meant.
POINTERS = "snapshots-v1"
_VERSION = 2  # of a pointer. Version 1 has no number, and lacks some of the small files.
_HUB_NAME = re.compile(
    r"((https://)?(hf|huggingface)\.co/)?(?P<repository>(\w[\w.-]{0,95}/)?\w[\w.-]{0,95})"
    r"(:(?P<tag>[^/].*)|(/(tree|blob|resolve)/(?P<revision>[\w.-]+))?"
    r"(/((?P<file>[^?]+\.gguf)(\?.*)?)?)?)",
    re.ASCII | re.IGNORECASE,
)


class HubName(NamedTuple):
    repository: str
    tag: str | None  # a GGUF file's name, or its type
    revision: str | None

    @classmethod
    def parse(cls, name: str, revision: str | None) -> "HubName":
        if (found := _HUB_NAME.fullmatch(name)) is None:
            raise OutriderError(f"{name!r} is neither a folder nor a hub name such as owner/model.")
        tag = found["file"] or found["tag"]
        tag = None if (tag or "").lower() == "latest" else tag  # as Ollama writes no tag
        return cls(found["repository"], tag, revision or found["revision"])


@dataclass(frozen=True)
class HubCommit:
    """One commit of a hub model. Its small files are on the disk; its weights may not be yet."""

    name: str
    folder: Path  # named after the commit
    gguf: Sequence[str]  # the parts of the GGUF file that was chosen, if one was
    repository: Repository | None  # None if offline

    def has(self, file: str) -> bool:
        return (self.folder / file).exists() or self._online().has(file)

    def files_here(self) -> list[str]:
        return _files_in(self.folder)

    def contents(self) -> str:
        """Return a sentence that lists its files, for an error."""
        listed = self.repository and self.repository.listing
        return file_names.described(listed or self.files_here())

    def download_size(self, files: Sequence[str]) -> int:
        """Return the bytes of those files that are not here yet, as far as the hub says."""
        return sum(self._online().size_of(file) for file in self._missing(files))

    def read(self, file: str, start: int, size: int) -> bytes:
        """Return part of a file that is not here yet."""
        return self._online().read(file, start, size)

    def fetch(self, files: Sequence[str]) -> None:
        if not (missing := self._missing(files)):
            return
        size = self.download_size(missing)
        nearest = next(folder for folder in (self.folder, *self.folder.parents) if folder.exists())
        if size > (free := shutil.disk_usage(nearest).free):
            raise OutriderError(
                f"{self.name} needs {size_text(size)} of disk space, but {size_text(free)} is "
                "free. Free some, or move downloads with HF_HOME."
            )
        what = f"{self.name}:{self.gguf[0]}" if self.gguf else self.name
        log.info("Downloading %s%s.", what, f" ({size_text(size)})" if size else "")
        for file in missing:
            self._online().download(file)

    def _missing(self, files: Sequence[str]) -> list[str]:
        return [file for file in files if not (self.folder / file).exists()]

    def _online(self) -> Repository:
        if self.repository is None:
            raise _not_downloaded(self.name)
        return self.repository


def find_commit(name: HubName, cache: Path, offline: bool) -> HubCommit:
    """Return the commit that this name meant last time, or else ask the hub.

    So a cached model starts without the network, and keeps its text when its branch moves on.
    """
    offline = offline or os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    wanted = parts_of(name.tag) if name.tag else []
    key = hashlib.sha256(ascii((name.repository, name.revision, *wanted)).encode()).hexdigest()
    pointer = cache / POINTERS / f"{key[:24]}.json"

    def hub(folder: Path, files: Sequence[str], asked: Repository | None = None) -> HubCommit:
        repository = asked or Repository(name.repository, name.revision, folder.name)
        gguf = [file for file in files if is_gguf(file)]
        return HubCommit(name.repository, folder, gguf, None if offline else repository)

    known = _read_pointer(pointer)
    if known and (known.complete or offline):
        return hub(known.folder, known.files)
    try:
        if offline:
            raise _not_downloaded(name.repository)
        repository = Repository(name.repository, name.revision, known and known.folder.name)
        files = _choose_gguf(repository, name) or _download_small_files(repository)
    except OutriderError:
        if earlier := known or _downloaded_earlier(name):
            return hub(earlier.folder, earlier.files)
        raise
    folder = snapshot_folder(name.repository, str(repository.commit))
    with write_whole(pointer) as file:
        file.write(
            json.dumps({"version": _VERSION, "folder": str(folder), "files": files}).encode()
        )
    return hub(folder, files, repository)


def drop_dead_pointers(cache: Path) -> None:
    """Remove those whose files are gone."""
    for path in (cache / POINTERS).glob("*.json"):
        if _read_pointer(path) is None:
            path.unlink(missing_ok=True)


class _Pointer(NamedTuple):
    folder: Path
    files: list[str]
    complete: bool = True


def _read_pointer(path: Path) -> _Pointer | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # then there is none
        stored = json.loads(path.read_bytes())
        folder, files = Path(stored["folder"]), stored["files"]
        if files and all((folder / file).exists() for file in files):
            # The files that version 1 left out matter only to a model that has no template yet.
            complete = "version" in stored or is_gguf(files[0]) or _has_template(folder)
            return _Pointer(folder, files, complete)
    return None


def _has_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    in_config = config.exists() and b'"chat_template"' in config.read_bytes()
    return in_config or (folder / "chat_template.jinja").exists()


def _choose_gguf(repository: Repository, name: HubName) -> list[str]:
    """Return the parts of the GGUF file that a name means. A checkpoint has none."""
    tag, says_gguf = name.tag, name.repository.lower().endswith("gguf")
    if tag and is_gguf(tag) and repository.has(parts_of(tag)[0]):
        return parts_of(tag)
    is_checkpoint = not tag and repository.has("config.json")
    if is_checkpoint and not says_gguf and any(map(repository.has, WEIGHT_FILES)):
        return []
    listing = repository.listing
    guesses = file_names.usual_gguf_names(name.repository, tag) if tag or says_gguf else []
    for file in file_names.matching_gguf(listing, tag) if listing else guesses:
        if all(map(repository.has, parts_of(file))):
            return parts_of(file)
    if not tag:
        return []
    if listing is None and repository.commit is None and not repository.has("README.md"):
        raise not_readable(name.repository)
    if listing is None:
        others = "The hub does not list its files, so name one in full."
    elif models := file_names.gguf_models(listing):
        others = f"Its GGUF files: {file_names.shortened(models)}."
    else:
        others = file_names.described(listing)
    raise OutriderError(f"{name.repository} has no {tag[:100]}. {others}")


def _download_small_files(repository: Repository) -> list[str]:
    if not any(map(repository.has, SMALL_FILES)):  # the first that is found fixes the commit
        if repository.listing is None:
            raise not_readable(repository.name)
        raise OutriderError(
            f"{repository.name} has no config.json, and no GGUF file that is named like a "
            f"model. {file_names.described(repository.listing)}"
        )
    weights = next(filter(repository.has, WEIGHT_FILES), "")
    wanted = [*SMALL_FILES, weights] if weights.endswith(".json") else SMALL_FILES
    with ThreadPoolExecutor(4) as pool:
        files = [f for f, has in zip(wanted, pool.map(repository.has, wanted), strict=True) if has]
    for file in files:
        repository.download(file)
    return files


def _downloaded_earlier(name: HubName) -> _Pointer | None:
    """Find a copy that another program left in the hub's cache."""
    folder = snapshot_folder(name.repository, name.revision or "main")
    here = _files_in(folder)
    ggufs = file_names.matching_gguf(here, name.tag)
    if ggufs and (name.tag or not set(WEIGHT_FILES) & set(here)):
        return _Pointer(folder, parts_of(ggufs[0]))
    return _Pointer(folder, []) if "config.json" in here and not name.tag else None


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _not_downloaded(name: str) -> OutriderError:
    return OutriderError(
        f"{name} is not a folder and has not been downloaded. Run once without offline mode."
    )

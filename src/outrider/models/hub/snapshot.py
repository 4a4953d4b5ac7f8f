"""Deciding which commit and which files a hub name means.

The decision is stored in a *pointer*, a small file in our cache. So a model that has run once
starts without the network, and keeps its text when its branch moves on.
"""

import hashlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from outrider import stored
from outrider.errors import OutriderError
from outrider.models import file_names
from outrider.models.file_names import SMALL_FILES, WEIGHT_FILES, is_gguf, parts_of
from outrider.models.hub.client import Repository, not_readable, snapshot_folder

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


class _Pointer(NamedTuple):
    folder: Path
    files: list[str]  # a checkpoint's small files, or the parts of a GGUF file
    complete: bool = True


def find_commit(name: HubName, cache: Path, offline: bool) -> tuple[Repository, list[str]]:
    """Return a name's repository, with the parts of its GGUF file if it means one.

    A checkpoint's small files are then on the disk. Weights may not be yet.
    """
    offline = offline or os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    wanted = parts_of(name.tag) if name.tag else []
    key = hashlib.sha256(ascii((name.repository, name.revision, *wanted)).encode()).hexdigest()
    path = stored.SNAPSHOTS.path(cache, f"{key[:24]}.json")
    known = stored.SNAPSHOTS.read(path, _pointer)
    if known is None or not known.complete:
        try:
            folder = snapshot_folder(name.repository, known.folder.name) if known else None
            repository = Repository(name.repository, name.revision, offline, folder)
            gguf = _choose_gguf(repository, name)
            files = gguf or _download_small_files(repository)
        except OutriderError:
            if (known := known or _downloaded_earlier(name)) is None:
                raise
        else:
            stored.SNAPSHOTS.write(path, {"folder": str(repository.folder), "files": files})
            return repository, gguf
    repository = Repository(name.repository, name.revision, offline, known.folder)
    return repository, list(filter(is_gguf, known.files))


def drop_dead_pointers(cache: Path) -> None:
    """Remove those whose files are gone."""
    for path in (cache / stored.SNAPSHOTS.folder).glob("*.json"):
        if stored.SNAPSHOTS.read(path, _pointer) is None:
            path.unlink(missing_ok=True)


def _pointer(record: stored.Record) -> _Pointer | None:
    folder, files = Path(record["folder"]), record["files"]
    if not files or not all((folder / file).exists() for file in files):
        return None
    # The files that release 0.1 left out matter only to a model that has no template yet.
    complete = not record.get("may_lack_files") or is_gguf(files[0]) or _has_template(folder)
    return _Pointer(folder, files, complete)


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
    if repository.listing:
        candidates = file_names.matching_gguf(repository.listing, tag)
    else:
        candidates = file_names.usual_gguf_names(name.repository, tag) if tag or says_gguf else []
    for file in candidates:
        if all(map(repository.has, parts_of(file))):
            return parts_of(file)
    if tag:
        raise _no_such_gguf(repository, tag)
    return []


def _no_such_gguf(repository: Repository, tag: str) -> OutriderError:
    if (listing := repository.listing) is None:
        if repository.commit is None and not repository.has("README.md"):
            return not_readable(repository.name)
        others = "The hub does not list its files, so name one in full."
    elif models := file_names.gguf_models(listing):
        others = f"Its GGUF files: {file_names.listed(models)}."
    else:
        others = file_names.described(listing)
    return OutriderError(f"{repository.name} has no {tag[:100]}. {others}")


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
    repository.download(files)
    return files


def _downloaded_earlier(name: HubName) -> _Pointer | None:
    """Find a copy that another program left in the hub's cache."""
    folder = snapshot_folder(name.repository, name.revision or "main")
    here = file_names.files_in(folder)
    ggufs = file_names.matching_gguf(here, name.tag)
    if ggufs and (name.tag or not set(WEIGHT_FILES) & set(here)):
        return _Pointer(folder, parts_of(ggufs[0]))
    return _Pointer(folder, []) if "config.json" in here and not name.tag else None

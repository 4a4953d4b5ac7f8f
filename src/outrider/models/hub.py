"""Downloads from the Hugging Face hub, into its usual cache, of only the files that we read."""

import contextlib
import errno
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from outrider.errors import OutriderError, first_line, size_text
from outrider.files import write_whole

log = logging.getLogger("outrider.progress")

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
    "README.md",  # for its base_model
)
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_PATIENCE = 30  # seconds for the hub to describe a model


@dataclass(frozen=True)
class Snapshot:
    """One commit of a hub model. Its small files are on the disk; its weights may not be yet."""

    name: str
    folder: Path  # named after the commit
    offline: bool

    def download_size(self, files: Sequence[str]) -> int:
        """Return the bytes of those files that are not here yet."""
        missing = self._missing(files)
        if not missing:
            return 0
        if self.offline:
            raise _not_downloaded(self.name)
        with _explained(self.name):
            _, sizes = _describe(self.name, self.folder.name)
        if absent := [file for file in missing if file not in sizes]:
            raise OutriderError(
                f"{self.name} has no {absent[0]}. Outrider reads weights in safetensors form."
            )
        return sum(sizes[file] for file in missing)

    def offered(self, files: Sequence[str]) -> list[str]:
        """Return those of the files that the hub has."""
        if self.offline:
            raise _not_downloaded(self.name)
        with _explained(self.name):
            _, sizes = _describe(self.name, self.folder.name)
        return [file for file in files if file in sizes]

    def _missing(self, files: Sequence[str]) -> list[str]:
        return [file for file in files if not (self.folder / file).exists()]

    def fetch(self, files: Sequence[str]) -> None:
        if not (missing := self._missing(files)):
            return
        size = self.download_size(missing)
        with _explained(self.name):
            free = shutil.disk_usage(self.folder).free
            if size > free:
                raise OutriderError(
                    f"{self.name} needs {size_text(size)} of disk space, but {size_text(free)} is "
                    "free. Free some, or move downloads with HF_HOME."
                )
            log.info("Downloading %s%s.", self.name, f" ({size_text(size)})" if size else "")
            _download(self.name, self.folder.name, missing)


def find_snapshot(
    name: str, revision: str | None, cache: Path, offline: bool, wanted: Sequence[str] = ()
) -> Snapshot:
    """Return the commit that this name meant last time, or else ask the hub.

    So a cached model starts without the network, and keeps its text when its branch moves on.
    The `wanted` files are downloaded in place of the small ones.
    """
    if not _HUB_NAME.fullmatch(name):
        raise OutriderError(f"{name!r} is neither a folder nor a hub name such as owner/model.")
    offline = offline or os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    key = hashlib.sha256(ascii((name, revision, *wanted)).encode()).hexdigest()[:24]
    pointer = cache / "snapshots-v1" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        known = json.loads(pointer.read_bytes())
        if known["files"] and all(Path(known["folder"], file).exists() for file in known["files"]):
            return Snapshot(name, Path(known["folder"]), offline)

    try:
        if offline:
            raise _not_downloaded(name)
        with _explained(name):
            commit, sizes = _describe(name, revision)
            if absent := [file for file in wanted if file not in sizes]:
                others = ", ".join(file for file in sizes if file.endswith(".gguf"))[:600]
                raise OutriderError(
                    f"{name} has no {absent[0]}. Its GGUF files: {others or 'none'}."
                )
            files = list(wanted) or [file for file in SMALL_FILES if file in sizes]
            if not files:
                raise OutriderError(f"{name} has no config.json, so it is not a model that we run.")
            folder = _download(name, commit, files)
    except OutriderError:
        if downloaded := _downloaded_earlier(name, revision, [*wanted, "config.json"][0]):
            return Snapshot(name, downloaded, offline)
        raise
    with write_whole(pointer) as file:
        file.write(json.dumps({"folder": str(folder), "files": files}).encode())
    return Snapshot(name, folder, offline)


# huggingface_hub takes a third of a second to import, so a cached start goes without it.


def _describe(name: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """Return the commit, and the size of each file."""
    from huggingface_hub import model_info

    info = model_info(name, revision=revision, files_metadata=True, timeout=_PATIENCE)
    return str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or []}


def _download(name: str, commit: str, files: Sequence[str]) -> Path:
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(name, file, revision=commit) for file in files]
    return Path(paths[0]).parents[files[0].count("/")].absolute()


def _downloaded_earlier(name: str, revision: str | None, file: str) -> Path | None:
    """Find a copy that another program left in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(OSError, ValueError):
        path = try_to_load_from_cache(name, file, revision=revision)
        if isinstance(path, str):
            return Path(path).parents[file.count("/")]
    return None


def _not_downloaded(name: str) -> OutriderError:
    return OutriderError(
        f"{name} is not a folder and has not been downloaded. Run once without offline mode."
    )


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except OutriderError:
        raise
    except Exception as error:  # the transport's errors share no narrower base
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if isinstance(error, errors.GatedRepoError):
            message = f"{name} is gated. Accept its terms on the hub, then run `hf auth login`."
        elif isinstance(error, errors.RevisionNotFoundError):
            message = f"{name} has no such revision. Check the branch, tag or commit."
        elif getattr(response, "status_code", None) in (401, 403, 404):
            message = (
                f"{name} is neither a folder nor a model that the hub lets you read. "
                "Check the name, or run `hf auth login` if it is private."
            )
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"The disk filled up with {name}. Free some space, or move HF_HOME."
        else:
            message = (
                f"Cannot reach the hub for {name} ({first_line(error)}). "
                "Check the connection, or name a folder."
            )
        raise OutriderError(message) from error

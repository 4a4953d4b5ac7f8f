"""Fetching a model's files from the Hugging Face hub, or from a mirror of it.

huggingface_hub does the requests and keeps the cache. Its `snapshot_download` is of no use here,
as it begins by listing the repository, and a mirror may serve only the files. Even a mirror that
has a listing may omit sizes, list files that it lacks, or name another commit. So we ask for each
file by its name, and for the listing only when we cannot know the names.

huggingface_hub takes a third of a second to import, so each method imports what it needs.
"""

import contextlib
import errno
import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from outrider.errors import OutriderError, first_line, size_text
from outrider.files.failures import check_disk_space
from outrider.models import file_names

log = logging.getLogger("outrider.progress")

_TIMEOUT = 30  # seconds, for any answer but a download


class _RemoteFile(NamedTuple):
    revision: str  # under which the hub serves it
    size: int  # 0 if the hub does not say


class Repository:
    """A model on the hub, and its folder in the hub's cache. All files come from one commit."""

    def __init__(
        self, name: str, revision: str | None, offline: bool, folder: Path | None = None
    ) -> None:
        """`folder` is named after the commit. Without it, the first file that is found decides."""
        self.name, self._revision, self._offline = name, revision or "main", offline
        self._folder = folder
        self._files: dict[str, _RemoteFile | None] = {}  # the hub's answers so far

    @property
    def folder(self) -> Path:
        assert self._folder, "no file has been found yet"
        return self._folder

    @property
    def commit(self) -> str | None:
        return self._folder.name if self._folder else None

    def has(self, file: str) -> bool:
        return not self._missing([file]) or self._look_up(file) is not None

    @functools.cached_property
    def listing(self) -> list[str] | None:
        """The names of its files, or None if we are offline or the hub does not list them."""
        if self._offline:
            return None
        from huggingface_hub import errors, model_info

        revision = None if self._revision == "main" else self._revision
        with _explained(self.name), contextlib.suppress(errors.HfHubHTTPError):
            described = model_info(self.name, revision=revision, timeout=_TIMEOUT)
            return [file.rfilename for file in described.siblings or []] or None
        return None

    def contents(self) -> str:
        """Return a sentence that lists its files, for an error."""
        return file_names.described(self.listing or file_names.files_in(self.folder))

    def download_size(self, files: Sequence[str]) -> int:
        """Return the bytes of those files that are not here yet, as far as the hub says."""
        return sum(self._served(file).size for file in self._missing(files))

    def fetch(self, files: Sequence[str]) -> None:
        """Download large files, after checking that they fit and saying their size."""
        if not self._missing(files):
            return
        size = self.download_size(files)
        nearest = next(folder for folder in (self.folder, *self.folder.parents) if folder.exists())
        check_disk_space(self.name, size, nearest, "move downloads with HF_HOME")
        what = f"{self.name}:{files[0]}" if file_names.is_gguf(files[0]) else self.name
        log.info("Downloading %s%s.", what, f" ({size_text(size)})" if size else "")
        self.download(files)

    def download(self, files: Sequence[str]) -> None:
        from huggingface_hub import hf_hub_download

        for file in self._missing(files):
            revision = self._served(file).revision
            with _explained(self.name):
                hf_hub_download(self.name, file, revision=revision)

    def read(self, file: str, start: int, size: int) -> bytes:
        """Return part of a file without downloading the rest. It is shorter at the file's end."""
        from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hf_hub_url(self.name, file, revision=self._served(file).revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
        with (
            _explained(self.name),
            get_session().stream(
                "GET", url, headers=headers, timeout=_TIMEOUT, follow_redirects=True
            ) as response,
        ):
            hf_raise_for_status(response)
            unwanted = 0 if response.status_code == 206 else start  # a mirror may ignore Range
            data = bytearray()
            for piece in response.iter_bytes():
                data += piece[unwanted:]
                unwanted = max(0, unwanted - len(piece))
                if len(data) >= size:
                    break
        return bytes(data[:size])

    def _missing(self, files: Sequence[str]) -> list[str]:
        return [file for file in files if not (self._folder and (self._folder / file).exists())]

    def _served(self, file: str) -> _RemoteFile:
        if found := self._look_up(file):
            return found
        raise OutriderError(f"The hub does not serve {file} of {self.name}.")

    def _look_up(self, file: str) -> _RemoteFile | None:
        """Ask by branch first, as every mirror serves that, and by commit if the branch moved."""
        if self._offline:
            raise not_downloaded(self.name)
        if file in self._files:
            return self._files[file]
        commit, found = self._ask(file, self._revision)
        if self.commit is None and commit and found:
            self._folder = snapshot_folder(self.name, commit)
        elif self.commit and commit not in (None, self.commit):
            is_on_branch = found is not None
            commit, found = self._ask(file, self.commit)
            if is_on_branch and commit != self.commit:
                raise OutriderError(
                    f"The hub no longer serves the commit of {self.name} that was first used "
                    "here. To move to the newest, run `outrider cache remove snapshots`."
                )
        self._files[file] = found
        return found

    def _ask(self, file: str, revision: str) -> tuple[str | None, _RemoteFile | None]:
        """Return the commit that the hub names in its answer, and the file if it has it."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        with _explained(self.name):
            url = hf_hub_url(self.name, file, revision=revision)
            try:
                found = get_hf_file_metadata(url, timeout=_TIMEOUT)
            except errors.HfHubHTTPError as error:
                unknown = errors.RepositoryNotFoundError, errors.RevisionNotFoundError
                no_model = self.commit is None and isinstance(error, unknown)
                gated = isinstance(error, errors.GatedRepoError)
                if no_model or gated or error.response.status_code not in (403, 404):
                    raise
                return error.response.headers.get("X-Repo-Commit"), None
            if not found.commit_hash:
                raise ValueError("its answer names no commit")
        return found.commit_hash, _RemoteFile(revision, found.size or 0)


def snapshot_folder(name: str, revision: str) -> Path:
    """Return where the hub's cache keeps a commit, or a branch as it was last seen."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").absolute()
    with contextlib.suppress(OSError, ValueError):
        revision = (root / "refs" / revision).read_text().strip()
    return root / "snapshots" / revision


def not_downloaded(name: str) -> OutriderError:
    return OutriderError(
        f"{name} is not a folder and has not been downloaded. Run once without offline mode."
    )


def not_readable(name: str) -> OutriderError:
    return OutriderError(
        f"{name} is neither a folder nor a model that the hub lets you read. "
        "Check the name, or run `hf auth login` if it is private."
    )


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # the transport's errors share no narrower base
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if isinstance(error, errors.GatedRepoError):
            message = f"{name} is gated. Accept its terms on the hub, then run `hf auth login`."
        elif isinstance(error, errors.RevisionNotFoundError):
            message = f"{name} has no such revision. Check the branch, tag or commit."
        elif getattr(response, "status_code", None) in (401, 403, 404):
            raise not_readable(name) from error
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"The disk filled up with {name}. Free some space, or move HF_HOME."
        else:
            message = (
                f"Cannot reach the hub for {name} ({first_line(error)}). "
                "Check the connection, or name a folder."
            )
        raise OutriderError(message) from error

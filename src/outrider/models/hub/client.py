"""Requests to the Hugging Face hub, or to a mirror of it.

Only the files themselves are trusted. A mirror's description of a model may be absent, omit sizes,
list files that it does not serve, or name another commit. So it is asked for at most once, and only
when we need the names of files that we cannot guess.

huggingface_hub takes a third of a second to import, so each method imports what it needs.
"""

import contextlib
import errno
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from outrider.errors import OutriderError, first_line

_TIMEOUT = 30  # seconds, for any answer but a download


class _RemoteFile(NamedTuple):
    revision: str  # under which the hub serves it
    size: int  # 0 if the hub does not say


class Repository:
    """A model on the hub. All its files come from one commit: that of the first file found."""

    def __init__(self, name: str, revision: str | None, commit: str | None = None) -> None:
        self.name, self.commit = name, commit
        self._revision = revision or "main"
        self._files: dict[str, _RemoteFile | None] = {}

    def has(self, file: str) -> bool:
        if file not in self._files:
            with _explained(self.name):
                self._files[file] = self._look_up(file)
        return self._files[file] is not None

    def size_of(self, file: str) -> int:
        return self._remote(file).size

    @functools.cached_property
    def listing(self) -> list[str] | None:
        """The names of its files, or None if the hub does not list them."""
        from huggingface_hub import errors, model_info

        revision = None if self._revision == "main" else self._revision
        with _explained(self.name), contextlib.suppress(errors.HfHubHTTPError):
            described = model_info(self.name, revision=revision, timeout=_TIMEOUT)
            return [file.rfilename for file in described.siblings or []] or None
        return None

    def download(self, file: str) -> None:
        from huggingface_hub import hf_hub_download

        with _explained(self.name):
            hf_hub_download(self.name, file, revision=self._remote(file).revision)

    def read(self, file: str, start: int, size: int) -> bytes:
        """Return part of a file without downloading the rest. It is shorter at the file's end."""
        from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hf_hub_url(self.name, file, revision=self._remote(file).revision)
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

    def _remote(self, file: str) -> _RemoteFile:
        if self.has(file) and (found := self._files[file]):
            return found
        raise OutriderError(f"The hub does not serve {file} of {self.name}.")

    def _look_up(self, file: str) -> _RemoteFile | None:
        """Ask by branch first, as every mirror serves that, and by commit if it has moved on."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        def ask(revision: str) -> tuple[str | None, _RemoteFile | None]:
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

        commit, found = ask(self._revision)
        if self.commit is None:
            self.commit = commit if found else None
        elif commit not in (None, self.commit):
            newest, (commit, found) = found, ask(self.commit)
            if newest and commit != self.commit:
                raise OutriderError(
                    f"The hub no longer serves the commit of {self.name} that was first used here. "
                    "To move to the newest, run `outrider cache remove snapshots`."
                )
        return found


def snapshot_folder(name: str, revision: str) -> Path:
    """Return where the hub's cache keeps a commit, or a branch as it was last seen."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").absolute()
    with contextlib.suppress(OSError, ValueError):
        revision = (root / "refs" / revision).read_text().strip()
    return root / "snapshots" / revision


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
    except OutriderError:
        raise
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

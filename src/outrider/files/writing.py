"""Writing a file whole or not at all.

On Linux a file has no name while it is written, so a writer that is killed leaves nothing. Where
the system cannot do that, it is called `NAME.12345678.partial`, and its writer holds a lock on
`NAME.12345678.partial.lock`. The lock ends with the process, and so tells which are abandoned.
"""

import contextlib
import fcntl
import functools
import glob
import os
import stat
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from outrider.errors import OutriderError
from outrider.files.failures import trying_to

_OWNER_ONLY = 0o600
_OPEN_FILES = "/proc/self/fd"  # where Linux has a path for each file that we hold open
_PARTIAL = f".{'[0-9a-f]' * 8}.partial"


@contextlib.contextmanager
def write_whole(path: Path, sync: bool = True, private: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is complete and on the disk.

    A `private` file is its owner's alone from the first byte. Any other keeps the mode of the file
    that it replaces. If `path` is a link, the file that it leads to is replaced.

    Without `sync` it is quicker, for the cache's many small files: a power cut may damage the
    file, and the folder is not searched for what killed writers left.
    """
    with trying_to("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        replaced = _replaced(path)
        target = Path(os.path.realpath(path))
        if sync:
            remove_abandoned(target.parent, glob.escape(_shortened(target.name)))
        with _replacement(target, _OWNER_ONLY if private or replaced else 0o666) as file:
            yield file
            file.flush()
            if replaced and not private:
                _copy_permissions(replaced, file.fileno())
            if sync:
                os.fsync(file.fileno())


def make_private(path: Path) -> None:
    """Close a file or a folder to all but its owner. One that is missing or another's is left."""
    with contextlib.suppress(OSError):
        mode = path.stat().st_mode
        if mode & 0o077 and (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            path.chmod(mode & 0o700)


def remove_abandoned(folder: Path, pattern: str = "*", idle_seconds: float = 0) -> None:
    """Remove what killed writers left of the files whose names match `pattern`."""
    for partial in folder.glob(pattern + _PARTIAL):
        with contextlib.suppress(OSError):  # its writer lives, or it is another user's
            if idle_seconds and time.time() - partial.stat().st_mtime < idle_seconds:
                continue
            with contextlib.suppress(FileNotFoundError), _lock_of(partial).open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            _lock_of(partial).unlink(missing_ok=True)
            partial.unlink()


def _replaced(path: Path) -> os.stat_result | None:
    try:
        status = path.stat()  # this also lets the system refuse a link that it does not trust
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a pipe"
        raise OutriderError(f"Cannot write {path}: it is {kind}. Name a file.")
    return status


def _copy_permissions(replaced: os.stat_result, descriptor: int) -> None:
    mode = stat.S_IMODE(replaced.st_mode)
    try:
        os.fchown(descriptor, -1, replaced.st_gid)
    except OSError:  # we are not in that group, and ours must not get more than everyone had
        mode &= ~0o070 | (mode & 0o007) << 3
    with contextlib.suppress(OSError):  # some file systems have no modes
        os.fchmod(descriptor, mode)
    with contextlib.suppress(OSError):  # only root may give a file away
        os.fchown(descriptor, replaced.st_uid, -1)


@contextlib.contextmanager
def _replacement(target: Path, mode: int) -> Iterator[BinaryIO]:
    """Yield a new file, which can also be opened by its `name`, and then move it to `target`."""
    if (unnamed := _open_unnamed(target.parent, mode)) is not None:
        with open(f"{_OPEN_FILES}/{unnamed}", "wb", opener=lambda *_: unnamed) as file:
            yield file
            with _partial_path(target) as partial:  # a link cannot replace a file, as a rename can
                # With any `src_dir_fd`, Python links the file itself and not its entry in /proc.
                os.link(file.name, partial, src_dir_fd=unnamed)
                partial.replace(target)
    else:
        with _partial_path(target) as partial:
            with open(partial, "xb", opener=functools.partial(os.open, mode=mode)) as file:
                yield file
            partial.replace(target)


def _open_unnamed(folder: Path, mode: int) -> int | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with contextlib.suppress(OSError):  # network file systems have no such files
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


@contextlib.contextmanager
def _partial_path(target: Path) -> Iterator[Path]:
    """Yield an unused path beside `target`, which `remove_abandoned` leaves alone meanwhile."""
    partial = target.with_name(f"{_shortened(target.name)}.{uuid.uuid4().hex[:8]}.partial")
    # The lock is a file of its own, as on an SMB share a locked file cannot be opened again.
    with _lock_of(partial).open("xb") as lock:
        try:
            with contextlib.suppress(OSError):  # where nobody can lock, nobody removes the file
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield partial
        finally:
            for path in (partial, _lock_of(partial)):
                with contextlib.suppress(OSError):
                    path.unlink()


def _lock_of(partial: Path) -> Path:
    return partial.with_name(f"{partial.name}.lock")


def _shortened(name: str) -> str:
    """Leave room for an ending within the 255 bytes that a file's name may have."""
    return name if len(os.fsencode(name)) <= 200 else name[:50]

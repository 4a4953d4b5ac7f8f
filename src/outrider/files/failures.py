"""Telling the user that a file or a folder cannot be used."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from outrider.errors import OutriderError, first_line, size_text

MOVE_THE_CACHE = " Set OUTRIDER_CACHE."


@contextlib.contextmanager
def trying_to(action: str, path: Path, advice: str = "") -> Iterator[None]:
    """Turn the system's error into ours, as in "Cannot read a.txt: Permission denied."."""
    try:
        yield
    except OSError as error:
        raise OutriderError(f"Cannot {action} {path}: {first_line(error)}.{advice}") from error


def check_disk_space(who: str, size: int, folder: Path, other_way: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise OutriderError(
            f"{who} needs {size_text(size)} of disk space in {folder}, but {size_text(free)} is "
            f"free. Free some, or {other_way}."
        )

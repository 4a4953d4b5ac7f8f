"""Facts about this machine that take long to find out, and so are found out once."""

import contextlib
import hashlib
import time
from collections.abc import Callable
from pathlib import Path

from outrider.errors import OutriderError
from outrider.files.writing import write_whole
from outrider.runners import machine

FOLDER = "machine-v1"  # each file holds one whole number


def remembered(cache: Path, name: str, depends_on: object, find: Callable[[], int]) -> int:
    """The number is found anew on another machine, or when what it `depends_on` changes.

    0 stands for a failure, which may be mended, and so is kept only for a day.
    """
    key = hashlib.sha256(ascii((machine.description(), depends_on)).encode()).hexdigest()
    path = cache / FOLDER / f"{name}.{key[:16]}"
    with contextlib.suppress(OSError, ValueError):
        if (number := int(path.read_bytes())) or time.time() < path.stat().st_mtime + 86_400:
            return number
    number = find()
    with contextlib.suppress(OutriderError), write_whole(path) as file:
        file.write(b"%d" % number)
    return number

"""Facts about this machine that take long to find out, and so are found out once."""

import hashlib
import time
from collections.abc import Callable, Container
from pathlib import Path

from outrider import stored
from outrider.runners.hardware import machine


def remembered(
    cache: Path,
    name: str,
    depends_on: object,
    find: Callable[[], int],
    possible: Container[int] = range(1 << 63),
) -> int:
    """Return the number that `find` gave on this machine when `depends_on` was the same.

    0 stands for a failure. As the user may mend its cause, it is remembered only for a day.
    """
    key = hashlib.sha256(ascii((machine.description(), depends_on)).encode()).hexdigest()
    path = stored.MACHINE.path(cache, f"{name}.{key[:16]}")

    def parse(data: bytes) -> int | None:
        if number := int(data):
            return number if number in possible else None
        return 0 if time.time() < path.stat().st_mtime + 86_400 else None

    if (number := stored.MACHINE.read_bytes(path, parse)) is None:
        number = find()
        stored.MACHINE.try_write(path, b"%d" % number)
    return number

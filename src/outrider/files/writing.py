"""Writing a file whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from outrider.errors import OutriderError, first_line


@contextlib.contextmanager
def write_whole(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is complete and on the disk.

    Without `sync` it is quicker, but a power cut may damage the file.
    """
    partial = path.parent / f"{path.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OutriderError(f"Cannot write {path}: {first_line(error)}.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()

"""The planner's estimates on disk, so that a process's first request is planned like a later one.

The file is JSON, after a line with its XXH3-64 checksum. It is only ever an aid: one that cannot be
read or written is passed over, and the planner learns anew.
"""

import contextlib
import json
import math
import time
from pathlib import Path

import xxhash

from outrider.errors import OutriderError
from outrider.files.writing import write_whole
from outrider.speculation.planner.estimates import Estimates

FOLDER = "planner-v1"  # a file whose estimates have another shape is not used, and is replaced
_SECONDS_BETWEEN_WRITES = 1  # so an engine that is never closed loses little


class StoredEstimates:
    def __init__(self, cache: Path, label: str, setting: str) -> None:
        """`setting` is all that a pass's time depends on, such as the processor and threads."""
        self._setting = ascii(setting)
        self._path = cache / FOLDER / f"{label}-{xxhash.xxh3_64_hexdigest(self._setting.encode())}"
        self._written, self._changed = -math.inf, False
        self.estimates = self._read() or Estimates()

    def note_answer(self) -> None:
        self._changed = True
        if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            self.write()

    def write(self) -> None:
        if self._changed:
            self._written, self._changed = time.monotonic(), False
            body = json.dumps({"setting": self._setting} | self.estimates.dump()).encode()
            with contextlib.suppress(OutriderError), write_whole(self._path, sync=False) as file:
                file.write(_checksum(body) + b"\n" + body)

    def _read(self) -> Estimates | None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            checksum, _, body = self._path.read_bytes().partition(b"\n")
            if (
                checksum == _checksum(body)
                and (stored := json.loads(body))["setting"] == self._setting
            ):
                return Estimates.restored(stored)
        return None


def _checksum(body: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(body).encode()

"""The planner's estimates on disk, so that a process's first request is planned like a later one.

The file is JSON, after a line with its XXH3-64 checksum. If it is damaged, or its estimates
have another shape than this release's, the planner learns anew and replaces it.
"""

import json
import math
import time
from pathlib import Path

import xxhash

from outrider import stored
from outrider.speculation.planner.estimates import Estimates

_SECONDS_BETWEEN_WRITES = 1  # so an engine that is never closed loses little


class StoredEstimates:
    def __init__(self, cache: Path, label: str, setting: str) -> None:
        """`setting` is all that a pass's time depends on, such as the processor and threads."""
        self._setting = ascii(setting)
        key = xxhash.xxh3_64_hexdigest(self._setting.encode())
        self._path = stored.ESTIMATES.path(cache, f"{label}-{key}")
        self._written, self._changed = -math.inf, False
        self.estimates = stored.ESTIMATES.read_bytes(self._path, self._parse) or Estimates()

    def note_answer(self) -> None:
        self._changed = True
        if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            self.write()

    def write(self) -> None:
        if self._changed:
            self._written, self._changed = time.monotonic(), False
            body = json.dumps({"setting": self._setting} | self.estimates.dump()).encode()
            stored.ESTIMATES.try_write(self._path, _checksum(body) + b"\n" + body)

    def _parse(self, data: bytes) -> Estimates | None:
        checksum, _, body = data.partition(b"\n")
        if checksum == _checksum(body) and (record := json.loads(body))["setting"] == self._setting:
            return Estimates.restored(record)
        return None


def _checksum(body: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(body).encode()

"""The items of earlier responses, to which a later request may refer by id."""

import json
import threading
import zlib
from collections import OrderedDict

from outrider.server.errors import Json

LARGEST_STORE = 32_000_000  # bytes
_OVERHEAD = 250  # bytes that an entry takes beside its data


class ItemStore:
    """The least recently used go first. Any thread may use it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def put(self, id: str, items: list[Json]) -> None:
        data = zlib.compress(json.dumps(items).encode(), 1)
        with self._lock:
            self._entries[id] = data
            self._size += len(data) + _OVERHEAD
            while self._size > LARGEST_STORE:
                self._size -= len(self._entries.popitem(last=False)[1]) + _OVERHEAD

    def get(self, id: str) -> list[Json] | None:
        with self._lock:
            if (data := self._entries.get(id)) is None:
                return None
            self._entries.move_to_end(id)
        return list(json.loads(zlib.decompress(data)))

"""The items of earlier responses, to which a later request may refer by id."""

import json
import threading
import zlib
from collections import OrderedDict

from outrider.server.access import Caller
from outrider.server.errors import Json

LARGEST_STORE = 32_000_000  # bytes
_OVERHEAD = 250  # bytes that an entry takes beside its data


def _key(caller: Caller, id: str) -> str:
    """Behind a pool of proxies, the forwarded address changes from one request to the next."""
    return caller._replace(forwarded_for="").digest(id)


class ItemStore:
    """Each caller finds only its own. The least recently used go first. Any thread may use it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def put(self, caller: Caller, id: str, items: list[Json]) -> None:
        data = zlib.compress(json.dumps(items).encode(), 1)
        with self._lock:
            self._entries[_key(caller, id)] = data
            self._size += len(data) + _OVERHEAD
            while self._size > LARGEST_STORE:
                self._size -= len(self._entries.popitem(last=False)[1]) + _OVERHEAD

    def get(self, caller: Caller, id: str) -> list[Json] | None:
        key = _key(caller, id)
        with self._lock:
            if (data := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
        return list(json.loads(zlib.decompress(data)))

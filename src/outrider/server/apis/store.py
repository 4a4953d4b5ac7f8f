"""Earlier responses and their items, to which a later request may refer by id."""

import hashlib
import json
import threading
import zlib
from collections import OrderedDict
from typing import NamedTuple

from outrider.server.access import Caller
from outrider.server.errors import ApiError, Json

LARGEST_STORE = 32_000_000  # bytes
_OVERHEAD = 250  # bytes that an entry takes beside its data


class Stored(NamedTuple):
    items: list[Json]  # one item, or a response's whole conversation with its output
    response: Json | None = None


def home_of(id: str | None, cache_salt: object = None, instructions: object = None) -> str:
    """Return the start of a new response's id, or of the `id` of the one that it goes on from.

    Each replica of a cluster has its own store. This start tells which one a request belongs to.
    """
    digest = hashlib.sha256(ascii((cache_salt, instructions)).encode()).hexdigest()
    return (id or f"resp_{digest}")[: len("resp_") + 8]


def _key(caller: Caller, id: str) -> str:
    """Behind a pool of proxies, the forwarded address changes from one request to the next."""
    return caller._replace(forwarded_for="").digest(id)


class ItemStore:
    """Each caller finds only its own. The least recently used go first. Any thread may use it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def put(self, caller: Caller, id: str, stored: Stored) -> None:
        data = zlib.compress(json.dumps(stored).encode(), 1)
        if len(data) + _OVERHEAD > LARGEST_STORE:  # its images would only push all others out
            return
        with self._lock:
            self._entries[_key(caller, id)] = data
            self._size += len(data) + _OVERHEAD
            while self._size > LARGEST_STORE:
                self._size -= len(self._entries.popitem(last=False)[1]) + _OVERHEAD

    def get(self, caller: Caller, id: str) -> Stored | None:
        key = _key(caller, id)
        with self._lock:
            if (data := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
        return Stored(*json.loads(zlib.decompress(data)))

    def response(self, caller: Caller, id: str) -> Json:
        if not ((found := self.get(caller, id)) and found.response):
            raise ApiError(f"No response {id[:80]!r} is kept here.", "response_id", 404)
        return found.response

    def delete_response(self, caller: Caller, id: str) -> None:
        """Later responses that went on from it keep their own copies of its items."""
        ids = [id, *(item["id"] for item in self.response(caller, id)["output"])]
        with self._lock:
            for each in ids:
                if (data := self._entries.pop(_key(caller, each), None)) is not None:
                    self._size -= len(data) + _OVERHEAD

"""Earlier responses and their items, to which a later request may refer by id."""

import hashlib
import json
import threading
import zlib
from collections import OrderedDict
from collections.abc import Sized
from dataclasses import dataclass
from typing import NamedTuple

from outrider.server.access import Caller
from outrider.server.errors import ApiError, Json

LARGEST_STORE = 32_000_000  # bytes
_OVERHEAD = 200  # bytes that an entry or a record takes beside its data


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


@dataclass(slots=True)
class _Record:
    """An item or a response. Each turn repeats its conversation's items, so entries share them."""

    data: bytes  # compressed
    holders: int = 0


def _entry_size(records: Sized) -> int:
    """Count an entry's own bytes, with a pointer to each of its records."""
    return _OVERHEAD + 8 * len(records)


class ItemStore:
    """Each caller finds only its own. The least recently used go first. Any thread may use it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, list[_Record]] = OrderedDict()
        self._records: dict[bytes, _Record] = {}  # by their data
        self._size, self._lock = 0, threading.Lock()

    def put(self, caller: Caller, id: str, stored: Stored) -> None:
        owner = _key(caller, "")[:16]  # so that two callers never share a record
        values = (stored.response, *stored.items)
        packed = [zlib.compress(json.dumps([owner, each]).encode(), 1) for each in values]
        if _entry_size(packed) + sum(len(data) + _OVERHEAD for data in set(packed)) > LARGEST_STORE:
            return  # it would only push all others out
        with self._lock:
            self._entries[_key(caller, id)] = list(map(self._hold, packed))
            self._size += _entry_size(packed)
            while self._size > LARGEST_STORE:
                self._remove(next(iter(self._entries)))

    def get(self, caller: Caller, id: str) -> Stored | None:
        key = _key(caller, id)
        with self._lock:
            if (records := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
        response, *items = (json.loads(zlib.decompress(each.data))[1] for each in records)
        return Stored(items, response)

    def response(self, caller: Caller, id: str) -> Json:
        if not ((found := self.get(caller, id)) and found.response):
            raise ApiError(f"No response {id[:80]!r} is kept here.", "response_id", 404)
        return found.response

    def delete_response(self, caller: Caller, id: str) -> None:
        """Later responses that went on from it keep its items."""
        ids = [id, *(item["id"] for item in self.response(caller, id)["output"])]
        with self._lock:
            for key in {_key(caller, each) for each in ids} & self._entries.keys():
                self._remove(key)

    def _hold(self, data: bytes) -> _Record:
        record = self._records.setdefault(data, _Record(data))
        if not record.holders:
            self._size += len(data) + _OVERHEAD
        record.holders += 1
        return record

    def _remove(self, key: str) -> None:
        records = self._entries.pop(key)
        self._size -= _entry_size(records)
        for record in records:
            record.holders -= 1
            if not record.holders:
                self._size -= len(record.data) + _OVERHEAD
                del self._records[record.data]

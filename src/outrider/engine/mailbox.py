"""How the scheduler's thread hands chunks to a reader, which may be a thread or a coroutine."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable

from outrider.engine.results import Chunk, Result


class Mailbox:
    def __init__(self) -> None:
        self.cancelled = False  # set by the reader, and seen before the next step
        self.result: Result | None = None
        self.error: BaseException | None = None
        self.ended = threading.Event()  # set once the request's memory is free
        self._chunks: deque[Chunk] = deque()
        self._changed = threading.Condition()
        self._wake: Callable[[], object] | None = None

    def post(self, chunk: Chunk) -> None:
        with self._changed:
            self._chunks.append(chunk)
            self._notify()

    def end(self, last: Chunk | None, result: Result | None, error: BaseException | None) -> None:
        with self._changed:
            self._chunks.extend([last] if last else [])
            self.result, self.error = result, error
            self.ended.set()
            self._notify()

    def take(self) -> Chunk | None:
        """Wait for the next chunk, and return None after the last."""
        with self._changed:
            self._changed.wait_for(self._ready)
            if self._chunks:
                return self._chunks.popleft()
        if self.error:
            raise self.error
        return None

    async def take_async(self) -> Chunk | None:
        import asyncio  # slow to import, and already loaded wherever this runs

        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        with self._changed:
            if self._ready():
                arrived.set()
            else:
                self._wake = lambda: loop.call_soon_threadsafe(arrived.set)
        await arrived.wait()
        return self.take()

    def _ready(self) -> bool:
        return bool(self._chunks) or self.ended.is_set()

    def _notify(self) -> None:
        self._changed.notify_all()
        wake, self._wake = self._wake, None
        if wake:
            with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
                wake()

"""How the scheduler's thread hands chunks to a reader, which may be a thread or a coroutine."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence

from outrider.engine.answer.results import Chunk, Result
from outrider.errors import OutriderError
from outrider.speculation.metrics import Metrics


class Mailbox:
    def __init__(self, metrics: Metrics) -> None:
        self.metrics, self.prompt_tokens = metrics, metrics.prompt_tokens
        self.prompt: Sequence[int] = ()  # empty if the prompt is only read ahead
        self.tokens_read = 0
        self.cancelled = False
        self.result: Result | None = None
        self.error: BaseException | None = None
        self.ended = threading.Event()  # set once the request's memory is free
        self._chunks: deque[Chunk] = deque()
        self._changed = threading.Condition()
        self._wakers: list[Callable[[], object]] = []  # of the coroutines that wait
        self._cancellations: deque[Mailbox] | None = None
        self._process = os.getpid()

    def cancel(self) -> None:
        """End the request before the next step. This takes no lock, so a finalizer may call it."""
        self.cancelled = True
        if self._cancellations is not None and not self.ended.is_set():
            self._cancellations.append(self)

    def report_cancellation_to(self, queue: "deque[Mailbox]") -> None:
        self._cancellations = queue
        if self.cancelled:
            queue.append(self)

    def wait(self) -> None:
        """Sleep until the request has ended, which leaves the cores free."""
        self._check_process()
        self.ended.wait()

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
        self._check_process()
        with self._changed:
            self._changed.wait_for(self._ready)
            if self._chunks:
                return self._chunks.popleft()
        if self.error:
            raise self.error
        return None

    async def take_async(self) -> Chunk | None:
        import asyncio  # slow to import, and already loaded wherever this runs

        self._check_process()
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        while True:
            with self._changed:
                if self._ready():
                    return self.take()
                arrived.clear()
                self._wakers.append(lambda: loop.call_soon_threadsafe(arrived.set))
            await arrived.wait()

    def _check_process(self) -> None:
        if os.getpid() != self._process and not self.ended.is_set():
            raise OutriderError(
                "This stream was started before a fork, and runs only in the parent."
            )

    def _ready(self) -> bool:
        return bool(self._chunks) or self.ended.is_set()

    def _notify(self) -> None:
        self._changed.notify_all()
        wakers, self._wakers = self._wakers, []
        for wake in wakers:
            with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
                wake()

"""A stream for coroutines, which never blocks the event loop."""

import contextlib
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from outrider.engine.answer.results import Chunk, Result
from outrider.engine.answer.stream import Stream
from outrider.errors import OutriderError

if TYPE_CHECKING:
    import asyncio


class AsyncStream:
    """Chunks of an answer, for `async for`. The request starts when it is first awaited.

    Cancelling the task that started it ends the request, as does closing or dropping it.
    """

    def __init__(self, start: Callable[[], Stream]) -> None:
        self._start = start
        self._starting: asyncio.Future[Stream] | None = None
        self._is_closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if (stream := await self._started()) is None or self._is_closed:
            raise StopAsyncIteration
        return await anext(stream)

    async def result(self) -> Result:
        """Wait for the end, and return the whole answer with its metrics."""
        async for _ in self:
            pass
        if (stream := await self._started()) is None:
            raise OutriderError("The stream was closed before it began, so it has no result.")
        if self._is_closed:
            await stream.aclose()
        return stream.result()

    async def aclose(self) -> None:
        """End the request. When this returns, within one step, its pages are free."""
        self._is_closed = True
        with contextlib.suppress(OutriderError):  # then it never began
            if stream := await self._started():
                await stream.aclose()

    async def __aenter__(self) -> Self:
        await self._started()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _started(self) -> Stream | None:
        """Return None if it was closed or cancelled before it began."""
        import asyncio  # slow to import, and already loaded wherever this runs

        if self._starting is None and not self._is_closed:
            # Encoding a prompt and compiling a grammar take time. If the task is cancelled
            # meanwhile, the stream is dropped as soon as it is made, which ends its request.
            self._starting = asyncio.get_running_loop().run_in_executor(None, self._start)
            _end_with(asyncio.current_task(), await self._starting)
        if self._starting is None or self._starting.cancelled():
            return None
        return await self._starting


def _end_with(task: "asyncio.Task[Any] | None", stream: Stream) -> None:
    """A task may be cancelled while it waits for something else, and still hold the stream."""
    held = weakref.ref(stream)

    def end(ended: "asyncio.Task[Any]") -> None:
        if ended.cancelled() and (running := held()):
            running.cancel()

    if task:
        task.add_done_callback(end)
        weakref.finalize(stream, _forget, weakref.ref(task), end)


def _forget(held: "weakref.ref[asyncio.Task[Any]]", callback: Callable[[Any], None]) -> None:
    if task := held():
        task.remove_done_callback(callback)

"""A stream for coroutines, which never blocks the event loop."""

from collections.abc import Callable
from typing import Self

from outrider.engine.results import Chunk, Result
from outrider.engine.stream import Stream
from outrider.errors import OutriderError


class AsyncStream:
    """Chunks of an answer, for `async for`. The request starts when it is first awaited.

    Cancelling the task that waits on it ends the request, as does closing or dropping it.
    """

    def __init__(self, start: Callable[[], Stream]) -> None:
        self._start: Callable[[], Stream] | None = start
        self._stream: Stream | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if (stream := await self._started()) is None:
            raise StopAsyncIteration
        return await anext(stream)

    async def result(self) -> Result:
        """Wait for the end, and return the whole answer with its metrics."""
        async for _ in self:
            pass
        if self._stream is None:
            raise OutriderError("The stream was closed before it began, so it has no result.")
        return self._stream.result()

    async def aclose(self) -> None:
        """End the request. When this returns, within one step, its pages are free."""
        self._start = None
        if self._stream:
            await self._stream.aclose()

    async def __aenter__(self) -> Self:
        await self._started()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _started(self) -> Stream | None:
        import asyncio  # slow to import, and already loaded wherever this runs

        start, self._start = self._start, None
        if start:
            # Encoding a prompt and compiling a grammar take time. If the task is cancelled
            # meanwhile, the stream is dropped as soon as it is made, which ends its request.
            self._stream = await asyncio.to_thread(start)
        return self._stream

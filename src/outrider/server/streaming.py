"""Sending an answer, whole or as server-sent events, while watching for the client to hang up."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any

from fastapi import Response
from sse_starlette import EventSourceResponse
from sse_starlette.sse import AppStatus
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from outrider.engine.answer.results import Chunk
from outrider.errors import OutriderError, first_line
from outrider.server.apis.reply import KEEP_ALIVE_COMMENT, Reply
from outrider.server.bodies import CLIENT_TIMEOUT
from outrider.server.errors import BUG, STOPPING, ApiError, json_response

log = logging.getLogger("outrider")

HUNG_UP = 499  # only for the metrics and the log; nobody is there to receive it
KEEP_ALIVE = 5.0  # seconds between a stream's signs of life
PROGRESS = 0.25  # seconds between two reports on a prompt that is being read

InThread = Callable[[Callable[[], Any]], Awaitable[Any]]

# Otherwise the library would cut every stream off at SIGTERM, and we let them finish.
AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]


async def whole_response(reply: Reply, receive: Receive, in_thread: InThread) -> Response:
    async def collect() -> Response:
        answers = [
            [c async for c in _to_the_end(reply.chunks(n))] for n in range(len(reply.streams))
        ]
        response: Response = await in_thread(lambda: json_response(reply.whole(answers)))
        return response

    answer, watch = asyncio.ensure_future(collect()), asyncio.ensure_future(hang_up(receive))
    try:
        await asyncio.wait([answer, watch], return_when=asyncio.FIRST_COMPLETED)
        if answer.done():
            return answer.result()
    except Exception as error:
        raise _as_api_error(error) from error
    finally:
        answer.cancel()
        watch.cancel()
    raise ClientDisconnect


class EventResponse(EventSourceResponse):
    """It may begin while its model is still loading. A refusal then comes as an event."""

    def __init__(
        self,
        starting: "asyncio.Future[Reply]",
        path: str,
        in_thread: InThread,
        done: Callable[[int], None],
    ) -> None:
        self._starting, self._path, self._in_thread, self._done = starting, path, in_thread, done
        self._status = HUNG_UP
        media_type = (starting.result() if starting.done() else Reply).MEDIA_TYPE
        self._idle = KEEP_ALIVE_COMMENT if media_type == Reply.MEDIA_TYPE else b""
        self._alive: Callable[[], Any] = lambda: self._idle
        super().__init__(
            self._events(),
            media_type=media_type,
            ping=KEEP_ALIVE,
            ping_message_factory=lambda: self._alive(),
            send_timeout=CLIENT_TIMEOUT,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(TimeoutError, OSError):  # the client stopped reading
                await super().__call__(scope, receive, send)
        finally:
            if self._starting.done():
                self._done(self._status)
            else:  # the request holds its model and its place in the queue until then
                self._starting.add_done_callback(lambda _: self._done(self._status))

    async def _events(self) -> AsyncIterator[bytes]:
        try:
            reply = await asyncio.shield(self._starting)
        except Exception as error:
            refusal = _as_api_error(error)
            self._status = refusal.status
            yield refusal.event(self._path)
            return
        try:
            yield reply.written(reply.opening())
            self._alive = reply.keep_alive
            async with contextlib.aclosing(_merged(reply)) as chunks:
                async for each in chunks:
                    yield (
                        await self._step(reply, *each) if each else reply.written(reply.progress())
                    )
            self._alive = lambda: self._idle  # nothing may follow the closing events
            status, last = 200, await self._in_thread(lambda: reply.written(reply.closing()))
        except Exception as error:
            refusal = _as_api_error(error)
            status, last = refusal.status, reply.written(reply.failure(refusal))
        self._status = status  # first, as clients hang up as soon as they have the last event
        yield last + reply.END

    async def _step(self, reply: Reply, choice: int, chunk: Chunk) -> bytes:
        events = reply.step(choice, chunk)
        if chunk.prompt_logprobs:  # too many to write on the event loop
            return bytes(await self._in_thread(lambda: reply.written(events)))
        await asyncio.sleep(0)  # many chunks may be waiting, and so may other requests
        return reply.written(events)


async def _merged(reply: Reply) -> AsyncGenerator[tuple[int, Chunk] | None, None]:
    """Yield the chunks of all streams as they arrive, each with its stream's number.

    If it shows progress, yield None now and then until the first one.
    """
    streams, ticks = reply.streams, reply.shows_progress
    arrived: asyncio.Queue[tuple[int, Chunk] | Exception] = asyncio.Queue()

    async def read(choice: int) -> None:
        try:
            async for chunk in _to_the_end(reply.chunks(choice)):
                arrived.put_nowait((choice, chunk))
        except Exception as error:
            arrived.put_nowait(error)

    readers, running = [asyncio.create_task(read(n)) for n in range(len(streams))], len(streams)
    try:
        while running:
            try:
                arrival = await asyncio.wait_for(arrived.get(), PROGRESS if ticks else None)
            except TimeoutError:
                yield None
                continue
            if isinstance(arrival, Exception):
                raise arrival
            ticks = False
            running -= bool(arrival[1].finish_reason)
            yield arrival
    finally:
        for reader in readers:
            reader.cancel()


async def _to_the_end(stream: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
    """A stream that stops short was cancelled, which only a server that shuts down does."""
    async for chunk in stream:
        yield chunk
        if chunk.finish_reason:
            return
    raise ApiError(STOPPING, status=503)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, OutriderError):
        return error if isinstance(error, ApiError) else ApiError(str(error))
    log.error("A request failed: %s: %s.", type(error).__name__, first_line(error))
    return ApiError(BUG, status=500)


async def hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

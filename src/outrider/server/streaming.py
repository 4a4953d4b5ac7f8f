"""Sending an answer, while watching for the client to hang up."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from outrider.engine.answer.results import Chunk
from outrider.engine.answer.stream import Stream
from outrider.errors import OutriderError, first_line
from outrider.server.apis.reply import KEEP_ALIVE_COMMENT, Events, Reply
from outrider.server.bodies import CLIENT_TIMEOUT
from outrider.server.errors import BUG, STOPPING, ApiError, json_response

log = logging.getLogger("outrider")

HUNG_UP = 499  # only for the metrics and the log; nobody is there to receive it
KEEP_ALIVE = 5.0  # seconds of silence after which a stream shows that it is alive
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

InThread = Callable[[Callable[[], Any]], Awaitable[Any]]
Arrival = tuple[int, Chunk | Exception]


class AnswerResponse(Response):
    def __init__(
        self,
        reply: Reply,
        streams: Sequence[Stream],
        streamed: bool,
        in_thread: InThread,
        done: Callable[[int], None],
    ) -> None:
        super().__init__()
        self._reply, self._streams, self._streamed = reply, streams, streamed
        self._in_thread, self._done = in_thread, done

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = (
            self._send_events(send) if self._streamed else self._send_whole(scope, receive, send)
        )
        answer, watch = asyncio.ensure_future(sending), asyncio.ensure_future(hang_up(receive))
        status = HUNG_UP
        try:
            await asyncio.wait([answer, watch], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                status = answer.result()
        except (TimeoutError, OSError):
            pass  # the client stopped reading
        finally:
            answer.cancel()
            watch.cancel()
            self._done(status)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> int:
        try:
            answers = [[chunk async for chunk in _to_the_end(stream)] for stream in self._streams]
            response: Response = await self._in_thread(
                lambda: json_response(self._reply.whole(answers))
            )
        except Exception as error:
            response = _as_api_error(error).response(scope["path"])
        await asyncio.wait_for(response(scope, receive, send), CLIENT_TIMEOUT)
        return response.status_code

    async def _send_events(self, send: Send) -> int:
        async def write(text: str, more: bool = True) -> None:
            async with asyncio.timeout(CLIENT_TIMEOUT):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        status, end = 200, ""
        await send({"type": "http.response.start", "status": status, "headers": _EVENT_HEADERS})
        try:
            async with contextlib.aclosing(self._events()) as events:
                async for text in events:
                    await write(text)
        except (TimeoutError, OSError):
            raise
        except Exception as error:
            refusal = _as_api_error(error)
            status, end = refusal.status, self._written(self._reply.failure(refusal))
        await write(end + self._reply.end(), more=False)
        return status

    async def _events(self) -> AsyncGenerator[str, None]:
        reply, clock = self._reply, asyncio.get_running_loop().time
        arrived: asyncio.Queue[Arrival] = asyncio.Queue()
        readers = [asyncio.create_task(self._read(n, arrived)) for n in range(len(self._streams))]
        try:
            yield self._written(reply.opening())
            running, last_sent = len(readers), clock()
            while running:
                try:
                    async with asyncio.timeout_at(last_sent + KEEP_ALIVE):
                        choice, chunk = await arrived.get()
                except TimeoutError:
                    text = reply.keep_alive()
                else:
                    if isinstance(chunk, Exception):
                        raise chunk
                    running -= bool(chunk.finish_reason)
                    text = await self._step(choice, chunk)
                if text:
                    yield text
                    last_sent = clock()
            yield await self._in_thread(lambda: self._written(reply.closing()))
        finally:
            for reader in readers:
                reader.cancel()

    async def _step(self, choice: int, chunk: Chunk) -> str:
        events = self._reply.step(choice, chunk)
        if chunk.prompt_logprobs:
            return str(await self._in_thread(lambda: self._written(events)))
        await asyncio.sleep(0)  # many chunks may be waiting, and so may other requests
        return self._written(events)

    def _written(self, events: Events) -> str:
        return "".join(map(self._reply.written, events))

    async def _read(self, choice: int, arrived: "asyncio.Queue[Arrival]") -> None:
        try:
            async for chunk in _to_the_end(self._streams[choice]):
                arrived.put_nowait((choice, chunk))
        except Exception as error:
            arrived.put_nowait((choice, error))


async def kept_alive(starting: Awaitable[Response]) -> Response:
    """Return a stream's response, or one that stands in for it while its model is loading."""
    task = asyncio.ensure_future(starting)
    await asyncio.wait([task], timeout=KEEP_ALIVE)
    return task.result() if task.done() else _WaitingResponse(task)


class _WaitingResponse(Response):
    """It sends status 200 before the request is checked, so a refusal comes as an event."""

    def __init__(self, starting: "asyncio.Future[Response]") -> None:
        super().__init__()
        self._starting = starting

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_body(message: Message) -> None:
            if message["type"] != "http.response.start":
                await send(message)

        comment = {"type": "http.response.body", "body": KEEP_ALIVE_COMMENT.encode()}
        with contextlib.suppress(OSError):  # a hang-up, which the real response notices too
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            while not self._starting.done():
                await send(comment | {"more_body": True})
                await asyncio.wait([self._starting], timeout=KEEP_ALIVE)
        try:
            response = await self._starting
        except Exception as error:
            return await send(comment | {"body": _as_api_error(error).event(scope["path"])})
        await response(scope, receive, send_body)


async def _to_the_end(stream: Stream) -> AsyncIterator[Chunk]:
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

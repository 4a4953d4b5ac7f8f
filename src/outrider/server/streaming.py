"""Sending an answer, while watching for the client to hang up."""

import asyncio
import json
from collections.abc import Callable, Sequence

from fastapi import Response
from starlette.types import Receive, Scope, Send

from outrider.engine.results import Chunk
from outrider.errors import OutriderError
from outrider.server.bodies import CLIENT_TIMEOUT
from outrider.server.errors import ApiError, json_response
from outrider.server.requests import Choice
from outrider.server.responses import ResponseWriter

HUNG_UP = 499  # only for the metrics and the log; nobody is there to receive it
_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class StreamedResponse(Response):
    def __init__(
        self,
        reply: ResponseWriter,
        choices: Sequence[Choice],
        streamed: bool,
        done: Callable[[int], None],
    ) -> None:
        super().__init__()
        self._reply, self._streamed, self._done = reply, streamed, done
        self._streams = [choice.stream for choice in choices]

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
            for stream in self._streams:
                stream.cancel()
            self._done(status)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> int:
        try:
            answers = [[chunk async for chunk in stream] for stream in self._streams]
            response = json_response(self._reply.whole(answers))
        except OutriderError as error:
            response = ApiError(str(error)).response()
        await asyncio.wait_for(response(scope, receive, send), CLIENT_TIMEOUT)
        return response.status_code

    async def _send_events(self, send: Send) -> int:
        async def event(data: object, more: bool = True) -> None:
            body = f"data: {json.dumps(data) if more else data}\n\n".encode()
            async with asyncio.timeout(CLIENT_TIMEOUT):
                await send({"type": "http.response.body", "body": body, "more_body": more})

        status = 200
        await send({"type": "http.response.start", "status": status, "headers": _EVENT_HEADERS})
        for each in self._reply.opening():
            await event(each)
        arrived: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue()
        readers = [asyncio.create_task(self._read(n, arrived)) for n in range(len(self._streams))]
        try:
            running = len(readers)
            while running:
                index, chunk = await arrived.get()
                if isinstance(chunk, Exception):
                    raise chunk
                running -= bool(chunk.finish_reason)
                await event(self._reply.step(index, chunk))
            for each in self._reply.closing():
                await event(each)
        except OutriderError as error:
            status = 400
            await event(ApiError(str(error)).body())
        finally:
            for reader in readers:
                reader.cancel()
        await event("[DONE]", more=False)
        return status

    async def _read(
        self, index: int, arrived: "asyncio.Queue[tuple[int, Chunk | Exception]]"
    ) -> None:
        try:
            async for chunk in self._streams[index]:
                arrived.put_nowait((index, chunk))
        except Exception as error:
            arrived.put_nowait((index, error))


async def hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

"""From a request's arrival to its end: the queue, the model and the streams."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from outrider.engine.answer.stream import Stream
from outrider.server.access import Caller
from outrider.server.apis.fields import Body, Generating, Served
from outrider.server.apis.reply import Reply
from outrider.server.apis.store import ItemStore
from outrider.server.apis.tokens import Question
from outrider.server.bodies import parse, read_body
from outrider.server.errors import STOPPING, ApiError, json_response
from outrider.server.models import Models
from outrider.server.monitoring import Monitor
from outrider.server.streaming import HUNG_UP, AnswerResponse, kept_alive

T = TypeVar("T")
B = TypeVar("B", bound=Body)

_THREADS = 3  # that work on requests at once; each slows the event loop and the engines


class Service:
    def __init__(self, models: Models, most_sequences: int) -> None:
        self.models, self.monitor = models, Monitor(models)
        self._most, self._sequences = most_sequences, 0
        self._store, self._threads = ItemStore(), asyncio.Semaphore(_THREADS)
        self._streams: set[Stream] = set()
        self._has_given_up = False

    def give_up(self) -> None:
        """End every answer with its API's error."""
        self._has_given_up = True
        for stream in self._streams:
            stream.cancel()

    async def ask(self, request: Request, kind: type[Question]) -> Response:
        with contextlib.ExitStack() as held:
            fields = await self._read(request, kind, held)
            served = await self._served(fields, request.state.caller, held)
            return await self._in_thread(lambda: json_response(fields.answer(served)))

    async def answer(self, request: Request, kind: type[Generating]) -> Response:
        arrived, held, streams = time.perf_counter(), contextlib.ExitStack(), list[Stream]()

        def done(status: int) -> None:
            answers = [stream.result().metrics for stream in streams] if status == 200 else []
            for stream in streams:
                stream.cancel()
            held.close()
            self.monitor.note(status, time.perf_counter() - arrived, answers)

        async def start() -> Response:
            with _on_failure(done):
                reply = await self._start(fields, request.state.caller, streams, held)
            return AnswerResponse(reply, streams, fields.stream, self._in_thread, done)

        with _on_failure(done):
            fields = await self._read(request, kind, held)
            must_load = self.models.find(fields.model).engine is None
        return await (kept_alive(start()) if fields.stream and must_load else start())

    async def _start(
        self, fields: Generating, caller: Caller, streams: list[Stream], held: contextlib.ExitStack
    ) -> Reply:
        served = await self._served(fields, caller, held)
        translated = await self._in_thread(lambda: fields.translated(served))
        if translated.size > self._most:
            raise ApiError(f"This server holds at most {self._most} sequences. Lower n.", "n")
        self._queue(translated.size - 1, held)
        streams += await self._in_thread(lambda: translated.start(served.engine))
        self._watch(streams, held)
        return await self._in_thread(lambda: fields.reply(served, translated, streams))

    async def _read(self, request: Request, kind: type[B], held: contextlib.ExitStack) -> B:
        if request.method == "GET":
            return kind(model=request.query_params.get("model"))
        body = await read_body(request)
        self._queue(1, held)
        return await self._in_thread(lambda: parse(body, kind))

    async def _served(self, fields: Body, caller: Caller, held: contextlib.ExitStack) -> Served:
        entry = self.models.find(fields.model)
        engine = await self.models.acquire(entry)
        held.callback(entry.release)
        return Served(engine, fields.model or entry.names[0], caller, self._store)

    def _queue(self, sequences: int, held: contextlib.ExitStack) -> None:
        if self._sequences + sequences > self._most:
            message = f"The queue is full, at {self._most} sequences. Try again."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self._count(sequences)
        held.callback(self._count, -sequences)

    def _count(self, sequences: int) -> None:
        self._sequences += sequences

    def _watch(self, streams: Sequence[Stream], held: contextlib.ExitStack) -> None:
        self._streams.update(streams)
        held.callback(self._streams.difference_update, streams)
        if self._has_given_up:
            self.give_up()
            raise ApiError(STOPPING, status=503)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        async with self._threads:
            return await run_in_threadpool(work)


@contextlib.contextmanager
def _on_failure(done: Callable[[int], None]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        done(getattr(error, "status", 500 if type(error) is not ClientDisconnect else HUNG_UP))
        raise

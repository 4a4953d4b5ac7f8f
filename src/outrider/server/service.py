"""From a request's arrival to its end: the queue, the model and the streams."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fastapi import Request as HttpRequest
from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from outrider.engine.answer.stream import Stream
from outrider.engine.engine import Engine
from outrider.engine.request import Request
from outrider.errors import AnswerTooLong
from outrider.sampling.options import Sampling
from outrider.server import streaming
from outrider.server.access import Caller
from outrider.server.apis.fields import Body, Generating, Served
from outrider.server.apis.reply import Reply
from outrider.server.apis.store import ItemStore
from outrider.server.apis.tokens import Question
from outrider.server.bodies import parse, read_body
from outrider.server.errors import STOPPING, ApiError, blamed, json_response
from outrider.server.models import Models
from outrider.server.monitoring import Monitor
from outrider.server.streaming import HUNG_UP, EventResponse, whole_response

T = TypeVar("T")
B = TypeVar("B", bound=Body)

_THREADS = 3  # that work on requests at once; each slows the event loop and the engines


class Service:
    def __init__(self, models: Models, most_sequences: int) -> None:
        self.models, self.monitor = models, Monitor(models)
        self._most, self._sequences = most_sequences, 0
        self.store, self._threads = ItemStore(), asyncio.Semaphore(_THREADS)
        self._streams: set[Stream] = set()
        self._has_given_up = False

    def give_up(self) -> None:
        """End every answer with its API's error."""
        self._has_given_up = True
        for stream in self._streams:
            stream.cancel()

    async def ask(self, request: HttpRequest, kind: type[Question]) -> Response:
        with contextlib.ExitStack() as held:
            fields = await self._read(request, kind, held)
            served = await self._served(fields, request.state.caller, held)
            return await self._in_thread(lambda: json_response(fields.answer(served)))

    async def answer(self, request: HttpRequest, kind: type[Generating]) -> Response:
        arrived, held, streams = time.perf_counter(), contextlib.ExitStack(), list[Stream]()
        only_reads = False

        def done(status: int) -> None:
            is_answer = status == 200 and not only_reads
            answers = [stream.result().metrics for stream in streams] if is_answer else []
            for stream in streams:
                stream.cancel()
            held.close()
            if not only_reads:  # a page sends several of those a second
                self.monitor.note(status, time.perf_counter() - arrived, answers)

        with _on_failure(done):
            fields = await self._read(request, kind, held)
            only_reads = fields.only_reads
            must_load = self.models.find(fields.model).engine is None
            caller = request.state.caller
            starting = asyncio.ensure_future(self._start(fields, caller, streams, held))
            if fields.stream and must_load:  # a stream shows signs of life if that takes long
                await asyncio.wait([starting], timeout=streaming.KEEP_ALIVE)
            if starting.done() or not (fields.stream and must_load):
                await starting  # so a refusal has its own status
            if fields.stream:
                return EventResponse(starting, request.scope["path"], self._in_thread, done)
            response = await whole_response(starting.result(), request.receive, self._in_thread)
        done(200)
        return response

    async def _start(
        self, fields: Generating, caller: Caller, streams: list[Stream], held: contextlib.ExitStack
    ) -> Reply:
        served = await self._served(fields, caller, held)
        requests = await self._in_thread(lambda: fields.translated(served))
        if len(requests) > self._most:
            raise ApiError(f"This server holds at most {self._most} sequences. Lower n.", "n")
        self._queue(len(requests) - 1, held)
        with blamed(fields.PROMPT_FIELD, fields.OWN_NAMES):
            submit = Engine.submit_prefill if fields.only_reads else _submit
            await self._in_thread(
                lambda: streams.extend(submit(served.engine, each) for each in requests)
            )
        self._watch(streams, held)
        reply = await self._in_thread(lambda: fields.reply(served, requests, streams))
        if fields.only_reads:  # it must keep no request from its place in the queue, or its model
            held.close()
            self._watch(streams, held)
        return reply

    async def _read(self, request: HttpRequest, kind: type[B], held: contextlib.ExitStack) -> B:
        if request.method == "GET":
            return kind(model=request.query_params.get("model"))
        body = await read_body(request)
        self._queue(1, held)
        return await self._in_thread(lambda: parse(body, kind))

    async def _served(self, fields: Body, caller: Caller, held: contextlib.ExitStack) -> Served:
        entry = self.models.find(fields.model)
        engine = await self.models.acquire(entry)
        held.callback(entry.release)
        return Served(engine, fields.model or entry.names[0], caller, self.store)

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


def _submit(engine: Engine, request: Request) -> Stream:
    try:
        return engine.submit(request)
    except AnswerTooLong as error:  # agents always ask for far more than they will get
        shorter = dataclasses.replace(request.sampling or Sampling(), max_tokens=error.most)
        return engine.submit(dataclasses.replace(request, sampling=shorter))


@contextlib.contextmanager
def _on_failure(done: Callable[[int], None]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        done(getattr(error, "status", 500 if type(error) is not ClientDisconnect else HUNG_UP))
        raise

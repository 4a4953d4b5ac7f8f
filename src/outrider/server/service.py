"""From a request's arrival to its end: the queue, the model and the streams."""

import asyncio
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fastapi import Request as HttpRequest
from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from outrider.embedding.models import EncoderModel
from outrider.engine.answer.stream import Stream
from outrider.engine.engine import Engine
from outrider.engine.request import Request
from outrider.errors import AnswerTooLong
from outrider.models.purpose import Purpose, wrong_purpose
from outrider.sampling.options import Sampling
from outrider.server import streaming
from outrider.server.access import Caller
from outrider.server.apis.embeddings import Encoding
from outrider.server.apis.fields import Body, Generating, Served, Started, Timing
from outrider.server.apis.reply import Reply
from outrider.server.apis.store import ItemStore
from outrider.server.apis.tokens import Question
from outrider.server.bodies import parse, read_body
from outrider.server.errors import STOPPING, ApiError, Json, blamed, json_response
from outrider.server.models import Entry, Loaded, Models
from outrider.server.monitoring import Monitor
from outrider.server.streaming import HUNG_UP, EventResponse, whole_response
from outrider.speculation.metrics import Metrics

T = TypeVar("T")
B = TypeVar("B", bound=Body)

_CHATS_SHARE, _LONGEST_PAUSE = 4, 2.0  # times a batch of embeddings, and seconds, that chats get
_THREADS = 3  # that work on requests at once; each slows the event loop and the engines


class Service:
    def __init__(self, models: Models, most_sequences: int) -> None:
        self.models, self.monitor = models, Monitor(models)
        self._most, self._sequences = most_sequences, 0
        self.store, self._threads = ItemStore(), asyncio.Semaphore(_THREADS)
        self._streams: set[Stream] = set()
        self._has_given_up = False
        self._encoding, self._encoding_seconds = asyncio.Lock(), 0.0  # that the last batch took

    def give_up(self) -> None:
        """End every answer with its API's error."""
        self._has_given_up = True
        for stream in self._streams:
            stream.cancel()

    async def ask(self, request: HttpRequest, kind: type[Question]) -> Response:
        with contextlib.ExitStack() as held:
            fields = await self._read(request, kind, held)
            entry = await self.models.find(fields.model)
            served = await self._served(fields, entry, request.state.caller, held)
            return await self._in_thread(lambda: json_response(fields.answer(served)))

    async def answer(self, request: HttpRequest, kind: type[Generating]) -> Response:
        arrived, held, streams = time.perf_counter(), contextlib.ExitStack(), list[Stream]()
        only_reads = False

        def done(status: int) -> None:
            for stream in streams:
                stream.cancel()
            held.close()
            if not only_reads:  # a page sends several of those a second
                answers = [stream.metrics for stream in streams]
                self.monitor.note(status, time.perf_counter() - arrived, answers)

        with _on_failure(done):
            fields = await self._read(request, kind, held)
            only_reads = fields.only_reads
            entry = await self.models.find(fields.model, fields.IS_OLLAMAS)
            if answer := await self._only_load_or_unload(fields, entry):
                held.close()
                return json_response(answer)
            caller = request.state.caller
            starting = asyncio.ensure_future(self._start(fields, entry, caller, streams, held))
            # While a model loads, a stream of events shows signs of life. JSON lines have none.
            may_begin_early = fields.stream and entry.engine is None and not fields.IS_OLLAMAS
            if may_begin_early:
                await asyncio.wait([starting], timeout=streaming.KEEP_ALIVE)
            if starting.done() or not may_begin_early:
                await starting  # so a refusal has its own status
            if fields.stream:
                return EventResponse(starting, request.scope["path"], self._in_thread, done)
            response = await whole_response(starting.result(), request.receive, self._in_thread)
        done(200)
        return response

    async def encode(self, request: HttpRequest, kind: type[Encoding]) -> Response:
        """Embed or rerank, a batch at a time. While a chat runs, it gets most of the processor."""
        arrived, counts = time.perf_counter(), Metrics()

        def done(status: int) -> None:
            self.monitor.note(status, time.perf_counter() - arrived, [counts])

        with _on_failure(done), contextlib.ExitStack() as held:
            fields = await self._read(request, kind, held)
            entry = await self.models.find(fields.model, fields.IS_OLLAMAS)
            model, timing = await self._acquire(fields, entry, fields.PURPOSE, held)
            assert isinstance(model, EncoderModel)
            with blamed(fields.PROMPT_FIELD):
                job = await self._encoding_work(lambda: fields.job(model))
                for batch in job.batches():
                    if await request.is_disconnected():
                        raise ClientDisconnect
                    await self._encoding_work(functools.partial(job.run, batch))
            name, counts.prompt_tokens = fields.model or entry.names[0], job.tokens
            response = await self._in_thread(
                lambda: json_response(fields.answer(job.result(), job.tokens, name, timing))
            )
        done(200)
        return response

    async def _encoding_work(self, work: Callable[[], T]) -> T:
        async with self._encoding:  # which requests get in turn
            if self._has_given_up:
                raise ApiError(STOPPING, status=503)
            if self._streams:
                await asyncio.sleep(min(_CHATS_SHARE * self._encoding_seconds, _LONGEST_PAUSE))
            start = time.perf_counter()
            try:
                return await run_in_threadpool(work)
            finally:
                self._encoding_seconds = time.perf_counter() - start

    async def _only_load_or_unload(self, fields: Generating, entry: Entry) -> Json | None:
        unloads = fields.idle_seconds == 0
        answer = fields.empty_answer(
            fields.model or entry.names[0], "unload" if unloads else "load"
        )
        if answer and unloads and entry.stays:
            raise ApiError(f"{entry.names[0]} was named when the server started, so it stays.")
        if answer and (entry.engine or not unloads):
            await self.models.acquire(entry)
            self.models.release(entry, fields.idle_seconds)
        if answer and unloads:
            await self.models.unload_if_idle(entry)
        return answer

    async def _start(
        self,
        fields: Generating,
        entry: Entry,
        caller: Caller,
        streams: list[Stream],
        held: contextlib.ExitStack,
    ) -> Reply:
        served = await self._served(fields, entry, caller, held)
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
        reply = await self._in_thread(lambda: fields.reply(Started(served, requests[0], streams)))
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

    async def _served(
        self, fields: Body, entry: Entry, caller: Caller, held: contextlib.ExitStack
    ) -> Served:
        engine, timing = await self._acquire(fields, entry, "completion", held)
        assert isinstance(engine, Engine)
        return Served(engine, fields.model or entry.names[0], caller, self.store, timing)

    async def _acquire(
        self, fields: Body, entry: Entry, purpose: Purpose, held: contextlib.ExitStack
    ) -> tuple[Loaded, Timing]:
        """A model of the wrong kind is refused before it is loaded, if its files are at hand."""

        def check(actual: Purpose | None) -> None:
            if actual and actual != purpose:
                raise ApiError(str(wrong_purpose(entry.names[0], actual)), "model")

        arrived = time.perf_counter()
        if entry.engine is None:
            check(await run_in_threadpool(lambda: entry.description.facts.purpose))
        model = await self.models.acquire(entry)
        held.callback(self.models.release, entry, fields.idle_seconds)
        check("completion" if isinstance(model, Engine) else model.PURPOSE)
        return model, Timing(arrived, time.perf_counter() - arrived)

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

"""The routes, and who is let in."""

import hmac
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from outrider.engine.engine import Engine
from outrider.server.bodies import parse, read_body
from outrider.server.errors import ApiError, json_response
from outrider.server.fields import ChatFields, CompletionFields
from outrider.server.monitoring import Monitor
from outrider.server.requests import Choice, RequestParser
from outrider.server.responses import ResponseWriter
from outrider.server.streaming import HUNG_UP, StreamedResponse

_PLAYGROUND = Path(__file__).with_name("playground")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Settings:
    names: Sequence[str]  # that a request may give as its model; the first is listed
    most_sequences: int  # running and waiting
    api_key: str | None = None
    origins: Sequence[str] = ()


class _Service:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._parser, self._monitor = RequestParser(engine, settings.names), Monitor(engine)
        self._started = int(time.time())
        self._sequences = 0

    async def check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if (key := self._settings.api_key) is not None and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), key.encode())
        ):
            raise ApiError("The API key is wrong or missing.", status=401, code="invalid_api_key")

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatFields)

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionFields)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, name: str) -> Response:
        self._parser.check_model(name)
        return json_response(self._card())

    def metrics(self) -> Response:
        return Response(generate_latest(self._monitor.registry), media_type=CONTENT_TYPE_LATEST)

    def _card(self) -> dict[str, object]:
        card = {"id": self._settings.names[0], "object": "model", "created": self._started}
        own = {"max_context": self._engine.max_context, "drafters": self._engine.drafters}
        return card | {"owned_by": "outrider"} | own

    async def _answer(
        self, request: Request, kind: type[ChatFields | CompletionFields]
    ) -> Response:
        arrived, held, choices = time.perf_counter(), 0, list[Choice]()

        def hold(sequences: int) -> None:
            nonlocal held
            if self._sequences - held + sequences > self._settings.most_sequences:
                message = f"The queue is full, at {self._settings.most_sequences} sequences."
                raise ApiError(f"{message} Try again.", status=429, code="rate_limit_exceeded")
            self._sequences, held = self._sequences - held + sequences, sequences

        def done(status: int) -> None:
            hold(0)
            answers = [c.stream.result().metrics for c in choices] if status == 200 else []
            self._monitor.note(status, time.perf_counter() - arrived, answers)

        try:
            body = await read_body(request)
            hold(1)
            api_request = await run_in_threadpool(lambda: self._parser.parse(parse(body, kind)))
            if api_request.size > (most := self._settings.most_sequences):
                raise ApiError(f"This server holds at most {most} sequences. Lower n.", "n")
            hold(api_request.size)
            choices = await run_in_threadpool(api_request.start, self._engine)
        except BaseException as error:
            done(getattr(error, "status", 500 if type(error) is not ClientDisconnect else HUNG_UP))
            raise
        return StreamedResponse(
            ResponseWriter(self._engine, api_request, choices),
            choices,
            api_request.fields.stream,
            done,
        )


def make_app(engine: Engine, settings: Settings) -> FastAPI:
    service, app = _Service(engine, settings), FastAPI(openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(service.check_key)])
    guarded.post("/v1/chat/completions")(service.chat)
    guarded.post("/v1/completions")(service.complete)
    guarded.get("/v1/models")(service.models)
    guarded.get("/v1/models/{name:path}")(service.model)
    guarded.get("/metrics")(service.metrics)
    app.include_router(guarded)
    app.get("/health")(_health)
    app.get("/")(_page)
    app.get("/playground/{file}")(_page)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refusal)
    if settings.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


async def _health() -> Response:
    return json_response({"status": "ok"})


async def _page(file: str = "index.html") -> Response:
    for path in _PLAYGROUND.iterdir():
        if path.name == file:
            return Response(path.read_bytes(), 200, _PAGE_HEADERS, _TYPES[path.suffix])
    raise HTTPException(404)


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}. The API is under /v1.", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("The connection was closed.")
    elif not isinstance(error, ApiError):
        error = ApiError("The server failed. That is a bug; please report it.", status=500)
    return error.response()

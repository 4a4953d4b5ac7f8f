"""The routes."""

import datetime
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from outrider.engine.engine import Engine
from outrider.server import page
from outrider.server.access import admitted, check_host
from outrider.server.apis.anthropic.messages import CountBody, MessagesBody
from outrider.server.apis.embeddings import EmbedBody, EmbeddingsBody, OlderEmbedBody, RerankBody
from outrider.server.apis.infill import InfillBody
from outrider.server.apis.ollama import models as ollama_models
from outrider.server.apis.ollama.answers import GenerateBody, OllamaChatBody
from outrider.server.apis.openai.chat import ChatBody
from outrider.server.apis.openai.completions import CompletionBody
from outrider.server.apis.openai.responses import InputTokensBody, ResponsesBody
from outrider.server.apis.tokens import DetokenizeBody, TokenizeBody, TokenizerInfo
from outrider.server.description import abilities_of
from outrider.server.errors import BUG, ApiError, Json, json_response
from outrider.server.models import Entry, Models
from outrider.server.service import Service

_ANSWERS: dict[str, type] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/api/chat": OllamaChatBody,
    "/api/generate": GenerateBody,
    "/infill": InfillBody,
}
_ENCODINGS: dict[str, type] = {
    "/v1/embeddings": EmbeddingsBody,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankBody),
    "/api/embed": EmbedBody,
    "/api/embeddings": OlderEmbedBody,
}
_POSTS = [path for path in (*_ANSWERS, *_ENCODINGS) if path.startswith("/v1/")]
_QUESTIONS = {
    "/v1/messages/count_tokens": CountBody,
    "/v1/responses/input_tokens": InputTokensBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
_ADVICE = {  # by the start of a path that has no route
    "/v1/v1/": "This client adds /v1 itself, so leave that out of its base URL.",
    "/api/": "It has Ollama's chat, generate, embed, embeddings, tags, show, ps and version.",
    "/v1/": f"This server has GET /v1/models, and POST {', '.join(_POSTS)}.",
    "": "The API is under /v1.",
}

Handler = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Settings:
    most_sequences: int  # running and waiting
    api_keys: Collection[str] = ()  # of which a request needs one, if there are any
    origins: Sequence[str] = ()
    hosts: Collection[str] | None = None  # the names that it answers to beside localhost; or any


def make_app(models: Models, settings: Settings) -> FastAPI:
    """`app.state.give_up()` ends every answer with an error."""

    async def has_key(request: Request) -> None:
        request.state.caller = admitted(request, settings.api_keys)

    async def names_us(request: Request) -> None:
        check_host(request, settings.hosts)

    service = Service(models, settings.most_sequences)
    app = FastAPI(openapi_url=None, dependencies=[Depends(names_us)])
    app.state.give_up = service.give_up
    app.include_router(_api(service), dependencies=[Depends(has_key)])
    app.api_route("/health", methods=["GET", "HEAD"])(_health)
    app.include_router(page.files())
    app.include_router(page.markdown(), dependencies=[Depends(has_key)])
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refusal)
    if settings.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


def _api(service: Service) -> APIRouter:
    router, started = APIRouter(), int(time.time())
    for path, answered in _ANSWERS.items():
        router.post(path)(_handler(service.answer, answered))
    for path, asked in _QUESTIONS.items():
        router.post(path)(_handler(service.ask, asked))
    for path, encoded in _ENCODINGS.items():
        router.post(path)(_handler(service.encode, encoded))
    router.include_router(ollama_models.routes(service.models))
    router.get("/tokenizer_info")(_handler(service.ask, TokenizerInfo))

    @router.get("/v1/models")
    async def models() -> Response:
        await service.models.refresh()
        cards = [await run_in_threadpool(_card, e, started) for e in service.models.entries]
        return json_response({"object": "list", "data": cards, "has_more": False})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        entry = await service.models.find(name)
        return json_response(await run_in_threadpool(_card, entry, started))

    @router.get("/v1/responses/{id}")
    def stored_response(id: str, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise ApiError("A stored response is not streamed again. Leave out stream.", "stream")
        return json_response(service.store.response(request.state.caller, id))

    @router.delete("/v1/responses/{id}")
    def delete_response(id: str, request: Request) -> Response:
        service.store.delete_response(request.state.caller, id)
        return json_response({"id": id, "object": "response.deleted", "deleted": True})

    @router.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(service.monitor.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _handler(serve: Callable[[Request, Any], Awaitable[Response]], kind: type) -> Handler:
    async def handle(request: Request) -> Response:
        return await serve(request, kind)

    return handle


def _card(entry: Entry, started: int) -> Json:
    """It has the fields of both OpenAI's and Anthropic's, and our own."""
    name, loaded = entry.names[0], entry.engine
    engine = loaded if isinstance(loaded, Engine) else None
    abilities: list[str] = [entry.description.purpose]
    if engine:
        abilities, _ = abilities_of(engine.tokenizer, engine.sees_images)
    thinking = engine.tokenizer.dialect.thinking if engine else None
    created = datetime.datetime.fromtimestamp(started, datetime.UTC).isoformat()
    return (
        {"id": name, "object": "model", "created": started, "owned_by": "outrider"}
        | {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
        | {"loaded": loaded is not None, "drafters": engine.drafters if engine else {}}
        | {"max_context": loaded.max_context if loaded else None, "capabilities": abilities}
        | {"thinking_opens_with": thinking.open if thinking else None}
    )


async def _health() -> Response:
    return json_response({"status": "ok"})


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        path = request.scope["path"]
        advice = next(text for start, text in _ADVICE.items() if path.startswith(start))
        error = ApiError(f"{error.detail}. {advice}", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("The connection was closed.")
    elif not isinstance(error, ApiError):
        error = ApiError(BUG, status=500)
    return error.response(request.scope["path"])

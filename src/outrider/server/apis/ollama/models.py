"""Ollama's routes about models: `/api/tags`, `/api/show`, `/api/ps` and those that we refuse."""

import hashlib
import json
from collections.abc import Sequence

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from outrider.engine.engine import Engine
from outrider.server.apis.ollama.answers import KeepsAlive
from outrider.server.apis.ollama.replies import timestamp
from outrider.server.apis.reply import not_empty
from outrider.server.bodies import parse, read_body
from outrider.server.description import abilities_of
from outrider.server.errors import ApiError, Json, json_response
from outrider.server.models import Entry, Models

VERSION = "0.24.0"  # of Ollama, whose API this is; clients choose their features by it
_FOREVER = 10**10  # seconds since 1970, which Ollama's command shows as "Forever"
_OWN_SERVER = "on Ollama's own server. This one then finds the change in its store"
_COMMANDS = {
    "pull": f"Run `outrider pull NAME`, or `ollama pull NAME` {_OWN_SERVER}",
    "delete": f"Run `outrider rm NAME`, or `ollama rm NAME` {_OWN_SERVER}",
    "create": f"Run `ollama create` {_OWN_SERVER}",
    "blobs/{digest}": f"Run `ollama create` {_OWN_SERVER}",
    "copy": f"Run `ollama cp` {_OWN_SERVER}",
    "push": "Run `ollama push` on Ollama's own server",
}


class ShowBody(KeepsAlive):
    name: str | None = None  # as older clients say


def routes(models: Models) -> APIRouter:
    router = APIRouter(prefix="/api")

    @router.api_route("/version", methods=["GET", "HEAD"])
    async def version() -> Response:
        return json_response({"version": VERSION})

    @router.api_route("/tags", methods=["GET", "HEAD"])
    async def tags() -> Response:
        await models.refresh()
        listed = await run_in_threadpool(lambda: [_tag(e, models.entries) for e in models.entries])
        return json_response({"models": listed})

    @router.get("/ps")
    async def running() -> Response:
        listed = await run_in_threadpool(_running, models.entries)
        return json_response({"models": listed})

    @router.post("/show")
    async def show(request: Request) -> Response:
        body = await run_in_threadpool(parse, await read_body(request), ShowBody)
        entry = await models.find(body.model or body.name, as_ollama=True)
        return await run_in_threadpool(lambda: json_response(_shown(entry)))

    async def refuse(request: Request) -> Response:
        command = _COMMANDS[request.scope["route"].path.removeprefix("/api/")]
        raise ApiError(f"This server never changes the models on the disk. {command}.", status=501)

    for path in _COMMANDS:
        router.api_route(f"/{path}", methods=["POST", "DELETE", "HEAD"])(refuse)
    return router


def _card(entry: Entry, entries: Sequence[Entry]) -> Json:
    """One of ours goes by the first of its names that does not mean one of Ollama's."""
    taken = {each.ollama.name.lower() for each in entries if each.ollama}
    tagged = [name if ":" in name else f"{name}:latest" for name in entry.names]
    own = next((name for name in tagged if name.lower() not in taken), tagged[0])
    name, digest = own, hashlib.sha256(ascii(own).encode()).hexdigest()
    if entry.ollama:
        name, digest = entry.ollama.name, entry.ollama.digest
    return {"name": name, "model": name, "digest": digest, "details": entry.description.details}


def _tag(entry: Entry, entries: Sequence[Entry]) -> Json:
    known = entry.description.summary
    return _card(entry, entries) | {"modified_at": timestamp(known.modified), "size": known.size}


def _running(entries: Sequence[Entry]) -> list[Json]:
    return [
        _card(entry, entries)
        | {"size": entry.size, "expires_at": timestamp(min(entry.expires, _FOREVER))}
        | {"size_vram": _on_gpu(entry, model), "context_length": model.max_context}
        for entry in entries
        if (model := entry.engine)
    ]


def _on_gpu(entry: Entry, model: object) -> int:
    return entry.size - model.weight_bytes if isinstance(model, Engine) and model.on_gpu else 0


def _shown(entry: Entry) -> Json:
    known, own, engine = entry.description, entry.ollama, entry.engine
    abilities, template = (
        abilities_of(engine.tokenizer, engine.sees_images)
        if isinstance(engine, Engine)
        else known.chat
    )
    shown = {
        "modelfile": f"FROM {entry.names[0]}\n",
        "template": own.template or "{{ .Prompt }}" if own else template,
        "details": known.details,
        "model_info": known.facts.settings,
        "tensors": known.facts.tensors,
        "capabilities": abilities,
        "modified_at": timestamp(known.summary.modified),
    }
    if own is None:
        return shown
    values = [
        (name, json.dumps(each, ensure_ascii=False))
        for name, value in own.parameters.items()
        for each in (value if isinstance(value, list) else [value])
    ]
    texts = {"TEMPLATE": own.template, "SYSTEM": own.system, "LICENSE": own.license}
    lines = [f"FROM {own.name}", *(f'{key} """{text}"""' for key, text in texts.items() if text)]
    lines += [f"PARAMETER {name} {value}" for name, value in values]
    lines += [f'MESSAGE {each["role"]} """{each["content"]}"""' for each in own.messages]
    parameters = "\n".join(f"{name:30} {value}" for name, value in values)
    shown |= not_empty(system=own.system, license=own.license, messages=own.messages)
    return shown | not_empty(parameters=parameters, modelfile="\n".join(lines) + "\n")

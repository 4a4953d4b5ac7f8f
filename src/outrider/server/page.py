"""The playground's routes: its files, and the parsing of its Markdown."""

import asyncio
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from outrider.server.bodies import parse, read_body
from outrider.server.errors import json_response
from outrider.server.markdown import MarkdownBody, blocks_of

_FOLDER = Path(__file__).with_name("playground")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = [
    "default-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser refuses innerHTML and its like
]
_HEADERS = {"Content-Security-Policy": "; ".join(_POLICY), "X-Content-Type-Options": "nosniff"}


def files() -> APIRouter:
    router = APIRouter()
    paths = {path.relative_to(_FOLDER).as_posix(): path for path in _FOLDER.rglob("*.*")}

    @router.api_route("/", methods=["GET", "HEAD"])
    @router.get("/playground/{file:path}")
    async def send(file: str = "index.html") -> Response:
        path = paths.get(file)
        if path is None or path.suffix not in _TYPES:
            raise HTTPException(404)
        return Response(path.read_bytes(), 200, _HEADERS, _TYPES[path.suffix])

    return router


def markdown() -> APIRouter:
    router, one_at_a_time = APIRouter(), asyncio.Lock()  # parsing takes time from the engines

    def parsed(body: bytes) -> Response:
        return json_response({"blocks": blocks_of(parse(body, MarkdownBody).text)})

    @router.post("/playground/markdown")
    async def answer(request: Request) -> Response:
        body = await read_body(request)
        async with one_at_a_time:
            return await run_in_threadpool(parsed, body)

    return router

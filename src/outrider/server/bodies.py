"""From the bytes of a request to checked fields, within limits."""

import asyncio
import json
import re
from typing import Any, NoReturn, TypeVar

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ValidationError

from outrider.errors import first_line, size_text
from outrider.server.errors import ApiError

LARGEST_BODY, MOST_TEXT = 64_000_000, 4_000_000  # bytes, with and without its images
DEEPEST = 64  # levels of JSON
MOST_BRACKETS = 200_000  # opening ones, as each may become an object in memory
MOST_FIELDS = 100_000  # of all objects together; no other thread runs while they are parsed
CLIENT_TIMEOUT = 60  # seconds for a client to send its body, or to take a piece of the answer

# A whole string in base64 that begins as one of the formats of images does.
_IMAGE = re.compile(
    rb'(?:"|base64,)(?:iVBOR|\\?/9j|UklGR|R0lGO|Qk|SUkq|TU0A|AAAA)[\w+/=\\]{1000,}+"'
)

Fields = TypeVar("Fields", bound=BaseModel)


async def read_body(request: Request) -> bytes:
    # Any web page may post a form here without asking, but it may not post JSON.
    if (
        "origin" in request.headers
        and "json" not in request.headers.get("content-type", "").split(";")[0]
    ):
        raise ApiError("From a browser, Content-Type must be application/json.", status=415)
    too_large = ApiError(f"The body is over the limit of {size_text(LARGEST_BODY)}.", status=413)
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT):
            async for piece in request.stream():
                body += piece
                if len(body) > LARGEST_BODY:
                    raise too_large
    except TimeoutError as error:
        raise ApiError(f"The body did not arrive within {CLIENT_TIMEOUT} s.", status=408) from error
    if len(body) > MOST_TEXT and await run_in_threadpool(_text_size, body) > MOST_TEXT:
        limit = size_text(MOST_TEXT)
        raise ApiError(f"Without its images, the body is over the limit of {limit}.", status=413)
    return bytes(body)


def _text_size(body: bytearray) -> int:
    return len(body) - sum(found.end() - found.start() for found in _IMAGE.finditer(body))


def parse(body: bytes, kind: type[Fields]) -> Fields:
    too_deep = ApiError(f"The body is nested deeper than the limit of {DEEPEST} levels.")
    if body.count(b"{") + body.count(b"[") > MOST_BRACKETS:
        raise ApiError(f"The body has more than the limit of {MOST_BRACKETS:,} opening brackets.")
    if body.count(b'":') - body.count(b'\\":') > MOST_FIELDS:  # the second kind is inside strings
        raise ApiError(f"The body has more than the limit of {MOST_FIELDS:,} fields.")
    try:
        values = json.loads(body, parse_constant=_refuse)
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        raise ApiError(f"The body is not JSON: {first_line(error)}.") from error
    if not isinstance(values, dict):
        raise ApiError("The body must be a JSON object.")
    level: list[Any] = [values]
    for _ in range(DEEPEST):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for items in inside for value in items if isinstance(value, dict | list)]
    if level:
        raise too_deep
    return validated(kind, values)


def validated(kind: type[Fields], values: Any, field: str = "") -> Fields:
    """`field` is where the values stand in the body, unless they are all of it."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise _explained(error, values, field) from error


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is no number")


def _explained(error: ValidationError, values: Any, field: str) -> ApiError:
    """Of a union's failures, tell the one that got furthest into the body."""

    def path(location: tuple[int | str, ...], missing: bool) -> list[int | str]:
        steps: list[int | str] = []
        value = values
        for step in location:  # pydantic also lists the names of union members
            is_index = isinstance(value, list) and step in range(len(value))
            if is_index or (isinstance(value, dict) and step in value):
                steps.append(step)
                value = value[step]
        return [*steps, location[-1]] if missing and steps[-1:] != [location[-1]] else steps

    def rank(pair: tuple[list[int | str], Any]) -> tuple[bool, int, bool]:
        kind = pair[1]["type"]  # a value_error is one of our own, which say most
        return kind == "value_error", len(pair[0]), kind != "missing"

    failures = [(path(e["loc"], e["type"] == "missing"), e) for e in error.errors()[:100]]
    steps, failure = max(failures, key=rank)
    inside = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    param = (field + inside).lstrip(".")[:200]
    if failure["type"] in ("extra_forbidden", "none_required"):
        return ApiError(
            f"{param} is not supported. Leave it out.", param, code="unsupported_parameter"
        )
    return ApiError(f"{param}: {failure['msg'].removeprefix('Value error, ')}.", param or None)

"""Errors in OpenAI's shape."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from fastapi import Response

from outrider.errors import OutriderError

_NAMED_FIRST = ("response_format", "logit_bias", "stop", "min_tokens", "max_tokens")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(OutriderError):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kinds = {429: "rate_limit_error", 500: "server_error"}
        error = {"message": str(self), "type": kinds.get(self.status, "invalid_request_error")}
        return {"error": error | {"param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status)


def json_response(body: object, status: int = 200) -> Response:
    # Escaped to ASCII, as a message may quote text that is no valid Unicode.
    return Response(json.dumps(body), status, _HEADERS.get(status), "application/json")


@contextlib.contextmanager
def blamed(param: str | None, **aliases: str) -> Iterator[None]:
    """Give the engine's errors a field: the one that their message begins with, or else `param`."""
    try:
        yield
    except ApiError:
        raise
    except OutriderError as error:
        message = str(error)
        named = next((name for name in _NAMED_FIRST if message.startswith(name)), None)
        if named in aliases:
            message, named = message.replace(named, aliases[named], 1), aliases[named]
        code = "context_length_exceeded" if not named and "Shorten it" in message else None
        raise ApiError(message, named or param, code=code) from error

"""Errors, in the shape of the API that was called."""

import contextlib
import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import Response
from sse_starlette import ServerSentEvent

from outrider.errors import OutriderError, PromptTooLong

Json = dict[str, Any]

_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}
_ANTHROPICS_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAIS_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(OutriderError):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def for_openai(self) -> Json:
        kind = _OPENAIS_TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def for_anthropic(self) -> Json:
        """Its errors have no place for a field's name but the message."""
        message = str(self) if (self.param or "") in str(self) else f"{self.param}: {self}"
        kind = _ANTHROPICS_TYPES.get(self.status, "invalid_request_error")
        error: Json = {"type": kind, "message": message}
        if self.param == "thread":  # by this code, clients know to send the whole conversation
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}

    def for_ollama(self) -> Json:
        return {"error": str(self)}

    def body(self, path: str) -> Json:
        if path.startswith("/api/"):
            return self.for_ollama()
        return self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()

    def response(self, path: str) -> Response:
        return json_response(self.body(path), self.status)

    def event(self, path: str) -> bytes:
        """Return the error for a stream whose status has been sent. All APIs' clients raise it."""
        if path.startswith("/api/"):
            return f"{json.dumps(self.body(path))}\n".encode()
        return ServerSentEvent(json.dumps(self.body(path)), event="error", sep="\n").encode()


class ContextOverflow(ApiError):
    """Agents shorten their history when they see these very words."""

    def __init__(self, error: PromptTooLong, param: str | None) -> None:
        message = f"This model's maximum context length is {error.context} tokens. {error}"
        super().__init__(message, param, code="context_length_exceeded")
        self._error = error

    def for_anthropic(self) -> Json:
        tokens, most = self._error.tokens, self._error.most
        message = f"prompt is too long: {tokens} tokens > {most} maximum. {self._error}"
        return ApiError(message).for_anthropic()


BUG = "The server failed. That is a bug; please report it."
STOPPING = "The server is shutting down."


def json_response(body: object, status: int = 200) -> Response:
    # Escaped to ASCII, as a message may quote text that is no valid Unicode. Unlike `dumps`,
    # `dump` lets other threads run while it writes a large body.
    json.dump(body, text := io.StringIO())
    return Response(text.getvalue(), status, _HEADERS.get(status), "application/json")


@contextlib.contextmanager
def blamed(param: str | None, names: Mapping[str, str] | None = None) -> Iterator[None]:
    """Turn the engine's errors into the API's. One that names no field is about `param`.

    `names` has the API's own name for each of the engine's fields that it calls otherwise.
    """
    try:
        yield
    except ApiError:
        raise
    except OutriderError as error:
        if isinstance(error, PromptTooLong) and error.field is None:
            raise ContextOverflow(error, param) from error
        message, field = str(error), error.field
        if field and (own := {"stop_tokens": "stop_token_ids", **(names or {})}.get(field)):
            message, field = message.replace(field, own, 1), own
        raise ApiError(message, field or param) from error

"""Who is let in."""

import contextlib
import hmac
import ipaddress
from collections.abc import Collection

from fastapi import Request

from outrider.server.errors import ApiError


def check_key(request: Request, key: str | None) -> None:
    """OpenAI's clients send it as a bearer token, and Anthropic's in a header of its own."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = [token.strip() * (scheme.lower() == "bearer"), request.headers.get("x-api-key", "")]
    if key is not None and not any(hmac.compare_digest(g.encode(), key.encode()) for g in given):
        raise ApiError("The API key is wrong or missing.", status=401, code="invalid_api_key")


def check_host(request: Request, allowed: Collection[str] | None) -> None:
    """A web page can point its own name at this machine (DNS rebinding), but not hide that name."""
    host = request.headers.get("host", "localhost").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    name = name.removesuffix(".")
    if allowed is None or name in allowed or "*" in allowed or f".{name}".endswith(".localhost"):
        return
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(name)
        return
    message = (
        f"This server does not answer to the name {name[:100]!r}. To allow it, give --allow-host."
    )
    raise ApiError(message, status=403)

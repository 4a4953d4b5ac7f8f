"""Who is let in, and who they are."""

import contextlib
import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from typing import NamedTuple

from fastapi import Request

from outrider.server.errors import ApiError


class Caller(NamedTuple):
    """Who sent a request, as far as its connection and its headers say."""

    keys: tuple[str, ...]
    address: str
    forwarded_for: str  # anyone can claim it, so it only tells apart callers at one address

    def digest(self, *further: object) -> str:
        """Name the caller, or one of its users, in a way that gives away no key."""
        return hashlib.sha256(ascii((*self, *further)).encode()).hexdigest()


def admitted(request: Request, keys: Collection[str]) -> Caller:
    """Refuse a request that has none of these keys, if there are any.

    OpenAI's clients send theirs as a bearer token, and Anthropic's in a header of its own.
    """
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    is_key = scheme.lower() == "bearer" or not keys  # a proxy's login tells callers apart too
    given = {token.strip() * is_key, request.headers.get("x-api-key", "")} - {""}
    if keys:
        given = {g for g in given if any(hmac.compare_digest(g.encode(), k.encode()) for k in keys)}
        if not given:
            raise ApiError("The API key is wrong or missing.", status=401, code="invalid_api_key")
    # Each proxy appends the address that it was called from, so the last is the nearest proxy's.
    forwarded = ",".join(request.headers.getlist("x-forwarded-for")).rpartition(",")[2].strip()
    peer = request.client.host if request.client else ""
    return Caller(tuple(sorted(given)), _address(peer), _address(forwarded))


def _address(host: str) -> str:
    """Spell an address in one way. All of loopback is the empty one."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:  # some proxies add the port, which changes with each connection
        without_port = host.rpartition(":")[0].strip("[]")
        return _address(without_port) if 0 < len(without_port) < 50 else host
    address = getattr(address, "ipv4_mapped", None) or address
    return "" if address.is_loopback else str(address)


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

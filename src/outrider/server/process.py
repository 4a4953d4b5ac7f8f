"""Listening on a port until a signal, and then letting the running requests finish."""

import asyncio
import ipaddress
import logging
import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from outrider.errors import OutriderError, first_line

log = logging.getLogger("outrider.progress")

_LAST_PASS = 60  # seconds for a running pass to end, and for the errors to be sent


def bound_socket(host: str, port: int) -> socket.socket:
    """Take the port before a model is loaded, so that a busy one is reported at once."""
    try:
        *kind, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(*map(int, kind))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise OutriderError(
            f"Cannot listen on {host}:{port}: {first_line(error)}. Choose another --host or --port."
        ) from error
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, drain_seconds: int, give_up: Callable[[], None]):
        super().__init__(config)
        self._drain_seconds, self._give_up = drain_seconds, give_up

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_seconds, self._give_up)
        await super().shutdown(sockets)


def run(
    app: ASGIApp, listener: socket.socket, drain_seconds: int, give_up: Callable[[], None]
) -> None:
    """`give_up` ends the answers that still run `drain_seconds` after the signal."""
    listener.listen(2048)
    host, port = listener.getsockname()[:2]
    log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,  # or any local program could pass for a client at another address
        timeout_graceful_shutdown=drain_seconds + _LAST_PASS,
    )
    server = _Server(config, drain_seconds, give_up)
    # uvicorn raises the signal again once it has drained, which must not end in failure.
    signal.signal(signal.SIGTERM, server.handle_exit)
    server.run([listener])

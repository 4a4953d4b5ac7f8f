"""Listening on a port until a signal, and then letting the running requests finish."""

import logging
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from outrider.errors import OutriderError, first_line

log = logging.getLogger("outrider.progress")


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


def run(app: ASGIApp, listener: socket.socket, drain_seconds: int) -> None:
    listener.listen(2048)
    host, port = listener.getsockname()[:2]
    log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=drain_seconds,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has drained, which must not end in failure.
    signal.signal(signal.SIGTERM, server.handle_exit)
    server.run([listener])

"""The server's own app in each replica of Ray Serve, behind a front that passes requests on."""

import asyncio
import contextlib
import hashlib
import json
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from outrider.cluster.connection import Recipe, connected
from outrider.errors import OutriderError
from outrider.server.apis.store import home_of
from outrider.server.app import Settings, make_app
from outrider.server.bodies import CLIENT_TIMEOUT, read_body
from outrider.server.errors import STOPPING, ApiError
from outrider.server.models import Models
from outrider.server.streaming import hang_up

_ROUTER: Any = "ray.serve.experimental.consistent_hash_router:ConsistentHashRouter"
_SCOPE = ("type", "http_version", "method", "scheme", "path", "query_string", "headers", "client")


class _Replica:
    def __init__(self, recipe: Recipe, names: Sequence[str], settings: Settings) -> None:
        self._problem = ""
        try:
            self._app = make_app(Models.of(recipe(), names), settings)
        except OutriderError as error:  # Ray would only try again, and bury the message
            self._problem = str(error)

    def problem(self) -> str:
        return self._problem

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        if self._problem:
            raise OutriderError(self._problem)
        incoming, outgoing = asyncio.Queue[Message](), asyncio.Queue[Message]()
        incoming.put_nowait({"type": "http.request", "body": body})
        running = asyncio.ensure_future(self._app(scope, incoming.get, outgoing.put))
        running.add_done_callback(lambda _: outgoing.put_nowait({}))
        try:
            while message := await outgoing.get():
                yield message
        finally:
            incoming.put_nowait({"type": "http.disconnect"})


class Front:
    def __init__(self, handle: Any, lost: tuple[type[Exception], ...]) -> None:
        self._handle, self._lost = handle, lost
        self._has_given_up = asyncio.Event()

    def give_up(self) -> None:
        self._has_given_up.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def forward(message: Message) -> None:
            nonlocal begun
            await asyncio.wait_for(send(message), CLIENT_TIMEOUT)
            begun = True

        with contextlib.suppress(ClientDisconnect, TimeoutError):
            try:
                body = await read_body(Request(scope, receive))
                racing = (self._relay(scope, body, forward), hang_up(receive), self._deadline())
                tasks = list(map(asyncio.ensure_future, racing))
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
                done.pop().result()
            except ApiError as error:
                if not begun:
                    return await error.response(scope["path"])(scope, receive, send)
                await send({"type": "http.response.body", "body": error.event(scope["path"])})

    async def _deadline(self) -> None:
        await self._has_given_up.wait()
        raise ApiError(STOPPING, status=503)

    async def _relay(self, scope: Scope, body: bytes, send: Send) -> None:
        handle = self._handle.options(stream=True, session_id=_conversation(scope["path"], body))
        messages = handle.answer.remote({key: scope[key] for key in _SCOPE}, body)
        try:
            async for message in messages:
                await send(message)
        except self._lost as error:
            raise ApiError("The replica was lost. Try again.", status=503) from error
        finally:
            messages.cancel()


def _conversation(path: str, body: bytes) -> str:
    """Return what all turns of a conversation share, so that they go to the same prefix cache."""
    if path.startswith("/v1/responses/resp_"):
        return home_of(path.rpartition("/")[2])
    with contextlib.suppress(ValueError, RecursionError, AttributeError, TypeError):
        fields = json.loads(body)
        if path.startswith("/v1/responses"):  # its earlier turns may be stored, and left out here
            return home_of(*map(fields.get, ("previous_response_id", "cache_salt", "instructions")))
        messages = fields.get("messages", [])
        roles = [*(message.get("role") for message in messages), "user"]
        opening = messages[: roles.index("user") + 1] or str(fields.get("prompt"))[:256]
        return hashlib.sha256(ascii((fields.get("cache_salt"), opening)).encode()).hexdigest()
    return ""


@contextlib.contextmanager
def deployed(
    address: str, recipe: Recipe, replicas: int | None, names: Sequence[str], settings: Settings
) -> Iterator[Front]:
    with connected(address, recipe, replicas) as share:
        from ray import serve
        from ray.exceptions import RayError
        from ray.serve.config import RequestRouterConfig
        from ray.serve.exceptions import RayServeException

        quiet = {"log_level": "ERROR", "enable_access_log": False}
        serve.start(proxy_location="Disabled", logging_config=quiet)
        deployment: Any = serve.deployment(
            _Replica,
            num_replicas=share.engines,
            ray_actor_options=share.resources,
            max_ongoing_requests=settings.most_sequences + 8,  # so that our own 429 comes first
            request_router_config=RequestRouterConfig(request_router_class=_ROUTER),
            health_check_period_s=2,
            logging_config=quiet,
        )
        name = f"outrider-{uuid.uuid4().hex[:8]}"
        try:
            handle = serve.run(
                deployment.bind(share.recipe, names, settings), name=name, route_prefix=None
            )
            if problem := handle.problem.remote().result():
                raise OutriderError(problem)
            yield Front(handle, (RayError, RayServeException))
        finally:
            serve.delete(name)

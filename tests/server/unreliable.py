"""The real app behind a front that a test can make slow, broken or absent."""

import asyncio
import contextlib
import json
import math
import socket
import threading
import time

import uvicorn

from outrider.server.app import Settings, make_app

KEY = "sesame"
CHAT, MARKDOWN = "/v1/chat/completions", "/playground/markdown"


class UnreliableServer:
    def __init__(self, models):
        self.steps_allowed = math.inf  # of each answer. The rest wait until this is raised.
        self.hanging = set()  # paths that get no answer while they are in here
        self.replies = {}  # by path: the status and text that are sent in place of the app's
        self.bodies = {CHAT: [], MARKDOWN: []}
        self.steps = []  # the events that held one
        self.hang_ups = 0  # of answers that were held back
        self.port, self._models = 0, models
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def said(self):
        """The text of each message in the latest chat."""
        return [message["content"] for message in self.bodies[CHAT][-1]["messages"]]

    def start(self, key=KEY):
        self._app = make_app(self._models, Settings(8, [key] if key else []))
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        config = uvicorn.Config(self, lifespan="off", log_level="critical", interface="asgi3")
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listener)])
        self._thread.start()
        while not self._server.started:
            time.sleep(0.005)

    def vanish(self):
        """Drop every connection with no last word, and stop listening."""

        def drop():
            self._server.should_exit = self._server.force_exit = True
            for listening in self._server.servers:
                listening.close()
            for connection in list(self._server.server_state.connections):
                connection.transport.abort()

        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(drop)
            self._thread.join()

    async def _serve(self, listener):
        self._loop = asyncio.get_running_loop()
        with contextlib.closing(listener):
            await self._server.serve([listener])

    async def __call__(self, scope, receive, send):
        path, body, steps = scope["path"], bytearray(), 0

        async def receiving():
            message = await receive()
            body.extend(message.get("body", b""))
            if path in self.bodies and message.get("more_body") is False:
                fields = json.loads(body)
                self.bodies[path] += [] if fields.get("max_tokens") == 0 else [fields]  # no drafts
            self.hang_ups += message["type"] == "http.disconnect" and steps > self.steps_allowed
            return message

        async def sending(message):
            nonlocal steps
            if path == CHAT and b'"step"' in (data := message.get("body", b"")):
                steps += 1
                self.steps.append(json.loads(data.removeprefix(b"data: ")))
            while steps > self.steps_allowed:
                await asyncio.sleep(0.01)
            await send(message)

        while path in self.hanging:
            await asyncio.sleep(0.01)
        if path not in self.replies:
            return await self._app(scope, receiving, sending)
        status, text = self.replies[path]
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body", "body": text.encode()})

"""The models of one server. Each is loaded when it is asked for, and may make way for another.

Only the event loop calls this.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from fastapi.concurrency import run_in_threadpool

from outrider.chat.template import GREETING
from outrider.engine.engine import Engine
from outrider.errors import OutriderError, first_line
from outrider.server.errors import ApiError
from outrider.speculation.metrics import Metrics

log = logging.getLogger("outrider")

_REST = 30  # seconds before a model that failed is tried again, as each try may unload others


@dataclass(eq=False)
class Entry:
    names: Sequence[str]  # that a request may give; the first is listed
    load: Callable[[], Engine]
    estimate: Callable[[], int] = int  # of its weights' bytes, before it has ever been loaded
    engine: Engine | None = None
    size: int = 0
    users: int = 0
    last_used: float = 0.0
    failure: tuple[float, str] = (-math.inf, "")  # when it last failed to load, and why
    unused: asyncio.Event = field(default_factory=asyncio.Event)

    def release(self) -> None:
        self.users, self.last_used = self.users - 1, time.monotonic()
        if not self.users:
            self.unused.set()


class Models:
    def __init__(self, entries: Sequence[Entry], memory: int = 0) -> None:
        """`memory` is for the weights of all that are loaded. One alone may take more."""
        self.entries, self._memory = entries, memory
        self.unloaded_metrics = Metrics()
        self._loading = asyncio.Lock()

    @classmethod
    def of(cls, engine: Engine, names: Sequence[str]) -> Self:
        _note_template(engine)
        return cls([Entry(names, lambda: engine, engine=engine)])

    @property
    def engines(self) -> list[Engine]:
        return [engine for entry in self.entries if (engine := entry.engine)]

    def find(self, name: str | None) -> Entry:
        if not name and len(self.entries) == 1:
            return self.entries[0]
        for fold in (str, str.casefold):
            for entry in self.entries:
                if fold(name or "") in map(fold, entry.names):
                    return entry
        listed = ", ".join(repr(entry.names[0]) for entry in self.entries)
        if not name:
            raise ApiError(f"model is required. This server has {listed}.", "model")
        message = f"There is no model {name[:200]!r}. This server has {listed}."
        raise ApiError(message, "model", 404, "model_not_found")

    async def acquire(self, entry: Entry) -> Engine:
        """Return the model's engine, which stays loaded until `entry.release`."""
        if entry.engine is None:
            async with self._loading:
                entry.engine = entry.engine or await self._load(entry)
        entry.users += 1
        entry.unused.clear()
        return entry.engine

    async def _load(self, entry: Entry) -> Engine:
        failed, message = entry.failure
        if time.monotonic() < failed + _REST:
            raise ApiError(message, "model", 503, "model_not_loaded")
        try:
            await self._make_room(entry.size or await run_in_threadpool(entry.estimate))
            engine = await run_in_threadpool(entry.load)
        except Exception as error:
            cause = error if isinstance(error, OutriderError) else first_line(error)
            message = f"{entry.names[0]} could not be loaded. {cause}"
            entry.failure = time.monotonic(), message
            log.warning("%s", message)
            raise ApiError(message, "model", 503, "model_not_loaded") from error
        entry.size = engine.weight_bytes
        await run_in_threadpool(_note_template, engine)
        return engine

    async def _make_room(self, size: int) -> None:
        """Idle models go first. A busy one takes no new requests, and goes when it is done."""
        loaded = [entry for entry in self.entries if entry.engine]
        loaded.sort(key=lambda entry: (entry.users > 0, entry.last_used))
        while loaded and size + sum(entry.size for entry in loaded) > self._memory:
            leaving = loaded.pop(0)
            engine, leaving.engine = leaving.engine, None
            assert engine is not None
            if leaving.users:
                await leaving.unused.wait()
            await run_in_threadpool(engine.close)
            self.unloaded_metrics += engine.metrics
            logging.getLogger("outrider.progress").info("Unloaded %s.", leaving.names[0])


def _note_template(engine: Engine) -> None:
    try:
        engine.render(GREETING)
    except OutriderError as error:
        log.warning("Only /v1/completions will work, and no chat. %s", error)

"""The models of one server. Each is loaded when it is asked for, and may make way for another.

Only the event loop calls this.
"""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from fastapi.concurrency import run_in_threadpool

from outrider.chat.template import GREETING
from outrider.embedding.models import EncoderModel
from outrider.engine.engine import Engine
from outrider.errors import OutriderError, first_line
from outrider.models.model import Model
from outrider.models.ollama_store import OllamaModel, is_named
from outrider.server.description import Description
from outrider.server.errors import ApiError
from outrider.speculation.metrics import Metrics

log = logging.getLogger("outrider")

Loaded = Engine | EncoderModel

MOST_ENGINES = 2  # loaded at once by a server of all models, as they share the caches' memory
_REST = 30  # seconds before a model that failed is tried again, as each try may unload others
_LISTING_LASTS = 2  # seconds
_MOST_NAMED = 20  # models in an error


@dataclass(eq=False)
class Entry:
    names: Sequence[str]  # that a request may give; the first is listed
    load: Callable[[], Loaded]
    estimate: Callable[[], int] = int  # of its weights' bytes, before it has ever been loaded
    engine: Loaded | None = None
    model: Model | None = None  # by which it is described
    ollama: OllamaModel | None = None  # if it is in Ollama's store
    stays: bool = True  # if not, it is unloaded when it has been idle for a while
    size: int = 0
    users: int = 0
    last_used: float = 0.0
    keep_alive: float | None = None  # the last that a request gave since it was loaded
    expires: float = math.inf  # on the wall clock
    failure: tuple[float, str] = (-math.inf, "")  # when it last failed to load, and why
    unused: asyncio.Event = field(default_factory=asyncio.Event)

    @functools.cached_property
    def description(self) -> Description:
        return Description(self.model, self.ollama)

    @property
    def identity(self) -> object:
        """It changes when a model of Ollama's is made anew under its name."""
        return self.model, self.ollama and self.ollama.digest


class Models:
    def __init__(
        self,
        entries: Sequence[Entry],
        memory: int = 0,
        list_all: Callable[[], list[Entry]] | None = None,
        keep_alive: float = 300,
    ) -> None:
        """`memory` is for the weights of all that are loaded. One alone may take more.

        `list_all` returns the models that are on the machine now, if all of those are offered.
        """
        self.entries, self._memory = entries, memory
        self.unloaded_metrics = Metrics()
        self._list_all, self._listed_at, self._keep_alive = list_all, time.monotonic(), keep_alive
        self._loaded = [entry for entry in entries if entry.engine]  # some may be listed no more
        self._loading, self._listing = asyncio.Lock(), asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._timers: dict[Entry, asyncio.TimerHandle] = {}

    @classmethod
    def of(cls, engine: Engine, names: Sequence[str], model: Model | None = None) -> Self:
        _note_template(engine)
        size, own = engine.weight_bytes, Description(model, None).ollama
        return cls([Entry(names, lambda: engine, int, engine, model, own, size=size)])

    @property
    def engines(self) -> list[Engine]:
        return [entry.engine for entry in self._loaded if isinstance(entry.engine, Engine)]

    async def refresh(self) -> None:
        """Take in the models that have been pulled or removed meanwhile."""
        asked = time.monotonic()
        async with self._listing:
            if self._list_all is None or self._listed_at > asked:
                return
            self._listed_at, known = time.monotonic(), {e.identity: e for e in self.entries}
            entries = await run_in_threadpool(self._list_all)
            for entry in entries:
                known.setdefault(entry.identity, entry).names = entry.names
            self.entries = [known[entry.identity] for entry in entries]
            for entry in self._loaded:
                if entry not in self.entries:  # no request can name it again, or stop it
                    self._unload_soon(entry)

    async def find(self, name: str | None, as_ollama: bool = False) -> Entry:
        """On Ollama's routes, a name means the store's model before any other."""
        is_stale = time.monotonic() > self._listed_at + _LISTING_LASTS
        if (entry := self._named(name, as_ollama)) and entry.engine and not entry.ollama:
            return entry  # a listing must not delay the usual request
        if is_stale or not entry:
            await self.refresh()
        if entry := self._named(name, as_ollama):
            return entry
        names = [repr(entry.names[0]) for entry in self.entries]
        listed = ", ".join(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)
        if not name:
            raise ApiError(f"model is required. This server has {listed or 'none'}.", "model")
        message = f"There is no model {name[:200]!r}. This server has {listed or 'none'}."
        message = f"model {name[:200]!r} not found" if as_ollama else message  # clients match this
        raise ApiError(message, "model", 404, "model_not_found")

    def _named(self, name: str | None, as_ollama: bool) -> Entry | None:
        if not name:
            return self.entries[0] if len(self.entries) == 1 else None
        stores = [e for e in self.entries if e.ollama and is_named(e.ollama.name, name)]
        ours = [
            entry
            for spelling in (name, name.removesuffix(":latest"))
            for fold in (str, str.casefold)
            for entry in self.entries
            if fold(spelling) in map(fold, entry.names)
        ]
        return next(iter(stores + ours if as_ollama else ours + stores), None)

    async def acquire(self, entry: Entry) -> Loaded:
        """Return the model, which stays loaded until `release`."""
        if entry.engine is None:
            async with self._loading:
                entry.engine = entry.engine or await self._load(entry)
        entry.users += 1
        entry.unused.clear()
        return entry.engine

    def release(self, entry: Entry, keep_alive: float | None = None) -> None:
        """`keep_alive` is the seconds that it may stay idle, from now until it is unloaded.

        A negative number is forever.
        """
        entry.users, entry.last_used = entry.users - 1, time.monotonic()
        if not entry.users:
            entry.unused.set()
        if timer := self._timers.pop(entry, None):
            timer.cancel()
        if keep_alive is not None:
            entry.keep_alive = keep_alive
        seconds = self._keep_alive if entry.keep_alive is None else entry.keep_alive
        seconds = seconds if entry in self.entries else 0
        entry.expires = math.inf if entry.stays or seconds < 0 else time.time() + seconds
        if entry.expires < math.inf:
            loop = asyncio.get_running_loop()
            self._timers[entry] = loop.call_later(seconds, self._unload_soon, entry)

    async def unload_if_idle(self, entry: Entry) -> None:
        async with self._loading:
            if entry.engine and not entry.users:
                await self._unload(entry)

    def _unload_soon(self, entry: Entry) -> None:
        self._tasks.add(task := asyncio.create_task(self.unload_if_idle(entry)))
        task.add_done_callback(self._tasks.discard)

    async def _load(self, entry: Entry) -> Loaded:
        failed, message = entry.failure
        if time.monotonic() < failed + _REST:
            raise ApiError(message, "model", 503, "model_not_loaded")
        try:
            size = entry.size or await run_in_threadpool(entry.estimate)
            writes = await run_in_threadpool(lambda: entry.description.purpose) == "completion"
            await self._make_room(size, writes)
            engine = await run_in_threadpool(entry.load)
        except Exception as error:
            cause = error if isinstance(error, OutriderError) else first_line(error)
            message = f"{entry.names[0]} could not be loaded. {cause}"
            entry.failure = time.monotonic(), message
            log.warning("%s", message)
            raise ApiError(message, "model", 503, "model_not_loaded") from error
        is_on_gpu = isinstance(engine, Engine) and engine.on_gpu
        entry.size = max(size, engine.weight_bytes) if is_on_gpu else engine.weight_bytes
        if isinstance(engine, Engine):
            await run_in_threadpool(_note_template, engine)
        self._loaded.append(entry)
        if not entry.description.facts.purpose:  # its files have been downloaded only now
            del entry.description
        return engine

    async def _make_room(self, size: int, writes: bool) -> None:
        """Idle models go first. A busy one takes no new requests, and goes when it is done."""
        for entry in sorted(self._loaded, key=lambda entry: (entry.users > 0, entry.last_used)):
            is_one_too_many = writes and self._list_all and len(self.engines) >= MOST_ENGINES
            is_full = size + sum(each.size for each in self._loaded) > self._memory
            if is_full or (is_one_too_many and isinstance(entry.engine, Engine)):
                await self._unload(entry)

    async def _unload(self, entry: Entry) -> None:
        engine, entry.engine = entry.engine, None
        assert engine is not None
        self._loaded.remove(entry)
        if entry.users:
            await entry.unused.wait()
        entry.keep_alive = None
        await run_in_threadpool(engine.close)
        if isinstance(engine, Engine):
            self.unloaded_metrics += engine.metrics
        logging.getLogger("outrider.progress").info("Unloaded %s.", entry.names[0])


def _note_template(engine: Engine) -> None:
    try:
        engine.render(GREETING)
    except OutriderError as error:
        log.warning("Only /v1/completions will work, and no chat. %s", error)

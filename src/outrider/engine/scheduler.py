"""Continuous batching: which requests are in the next step, and who waits when memory is short."""

from collections import deque
from collections.abc import Callable, Iterable

from outrider.drafters.protocol import Drafter
from outrider.engine.active_drafters import release_text, remember_answer
from outrider.engine.loop import Loop
from outrider.engine.request import Request
from outrider.engine.results import Chunk
from outrider.errors import OutriderError
from outrider.runners.protocol import ModelRunner, State
from outrider.speculation.drafter import Text
from outrider.speculation.metrics import Metrics


class Scheduler:
    """Serves requests in order of arrival. Only the worker's thread calls it."""

    def __init__(self, target: ModelRunner, loop: Loop, max_sequences: int) -> None:
        self.metrics = Metrics()
        self.on_solo_answer: Callable[[Metrics, list[Drafter]], None] = lambda *_: None
        self._target = target
        self._loop = loop
        self._max_sequences = max_sequences
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def counts(self) -> tuple[int, int]:
        return len(self._running), len(self._waiting)

    def state_of(self, text: Text) -> State:
        return next(r.state for r in self._running if r.text is text and r.state)

    def add(self, requests: Iterable[Request]) -> None:
        self._waiting += requests

    def step(self) -> None:
        for request in [*self._running, *self._waiting]:
            if request.mailbox.cancelled:
                self._end(request)
        try:
            self._find_memory()
            outcomes = self._loop.step(self._running, not self._waiting) if self._running else {}
        except MemoryError:
            return self.abort(OutriderError("Memory ran out. Lower kv_memory or max_sequences."))
        for request, outcome in outcomes.items():
            if isinstance(outcome, OutriderError):
                self._end(request, error=outcome)
            elif outcome.finish_reason:
                self._end(request, last=outcome)
            else:
                request.mailbox.post(outcome)

    def abort(self, error: BaseException) -> None:
        for request in [*self._running, *self._waiting]:
            self._end(request, error=error)

    def _find_memory(self) -> None:
        """Make room for every running request's next token, then admit those who fit."""
        for request in list(self._running):
            if request.state and len(request.text.tokens) > request.state.longest:
                self._release(request)
                request.state = self._target.open(request.text.tokens[:-1], request.text.salt)
            # The oldest request always goes on, so every request ends in time.
            while request in self._running and not self._reserve(request):
                youngest = self._running.pop()
                self._release(youngest)
                self._waiting.appendleft(youngest)  # its tokens will be read again
        while self._waiting and len(self._running) < self._max_sequences:
            request = self._waiting[0]
            request.state = self._target.open(request.text.tokens[:-1], request.text.salt)
            if not request.written:
                request.metrics.cached_tokens = len(request.state.tokens)
            if self._reserve(request, at_drafters_cost=False):
                self._running.append(self._waiting.popleft())
            elif self._running:
                return self._release(request)
            else:  # a draft model loaded since has shrunk the budget
                self._end(request, error=OutriderError("The request no longer fits in kv_memory."))

    def _reserve(self, request: Request, at_drafters_cost: bool = True) -> bool:
        assert request.state is not None
        unread = len(request.text.tokens) - len(request.state.tokens)
        if request.state.reserve(unread):
            return True
        if not at_drafters_cost:
            return False
        for other in self._running:
            release_text(other.drafters, other.text)
        return request.state.reserve(unread)

    def _release(self, request: Request) -> None:
        release_text(request.drafters, request.text)
        if request.state:
            request.state.close()
            request.state = None

    def _end(
        self, request: Request, last: Chunk | None = None, error: BaseException | None = None
    ) -> None:
        (self._running if request in self._running else self._waiting).remove(request)
        self._release(request)
        if last:
            remember_answer(request.drafters, request.text)
            if request.ran_alone:
                self.on_solo_answer(request.metrics, request.drafters)
        self.metrics += request.metrics
        request.mailbox.end(last, request.result() if last else None, error)

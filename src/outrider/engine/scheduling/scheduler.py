"""Continuous batching: which requests are in the next step, and who waits when memory is short."""

import contextlib
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator

from outrider.engine.active_drafters import release_text, remember_answer
from outrider.engine.answer.mailbox import Mailbox
from outrider.engine.answer.results import Chunk, Result
from outrider.engine.scheduling.chunked_prefill import plans_for
from outrider.engine.scheduling.images import ENCODER_POLL
from outrider.engine.scheduling.reading_ahead import ReadingAhead
from outrider.engine.scheduling.sequence import RequestSequence
from outrider.errors import OutriderError
from outrider.runners.protocol import ModelRunner, ModelState
from outrider.speculation.batch import Batch, Plan
from outrider.speculation.drafter import Text
from outrider.speculation.metrics import Metrics
from outrider.speculation.planner.planner import Planner
from outrider.speculation.step import step
from outrider.tokens import shared_length

_WORTH_WAITING = 16  # tokens of a shared prefix; below this, recomputing is quicker than waiting


class Scheduler:
    """Serves requests in order of arrival. Only the worker's thread calls it."""

    def __init__(
        self,
        target: ModelRunner,
        planner: Planner,
        ahead: ReadingAhead,
        max_sequences: int,
        prefill_chunk: int,
        lone_chunk: int,
    ) -> None:
        """`lone_chunk` takes the place of `prefill_chunk` while there is only one request."""
        self._ended = Metrics()
        # Called when a request ends, just before its reader is told. A cancelled one has no result.
        # It is not called for one that has failed, or that has no token of its answer yet.
        self.on_end: Callable[[RequestSequence, Result | None], None] | None = None
        self.ahead = ahead
        self._target, self._planner = target, planner
        self._prefill_chunk, self._lone_chunk = prefill_chunk, lone_chunk
        self._limits = target.pass_limits(max_sequences, max(prefill_chunk, lone_chunk))
        self._requests: dict[Mailbox, RequestSequence] = {}  # all that have not ended
        self._cancelled: deque[Mailbox] = deque()  # which readers add to, from any thread
        self._waiting: OrderedDict[RequestSequence, None] = OrderedDict()
        # Those that wait for a running request to read a prefix that they share, and its length.
        self._following: dict[RequestSequence, tuple[RequestSequence, int]] = {}
        self._running: list[RequestSequence] = []

    @property
    def metrics(self) -> Metrics:
        return self._ended + Metrics(read_ahead_tokens=self.ahead.tokens_read)

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def counts(self) -> tuple[int, int]:
        return len(self._running), len(self._requests) - len(self._running)

    def state_of(self, text: Text) -> ModelState:
        sequences = (*self._running, *filter(None, [self.ahead.current]))
        return next(each.state for each in sequences if each.text is text and each.state)

    def add(self, requests: Iterable[RequestSequence]) -> None:
        for request in requests:
            self._requests[request.mailbox], self._waiting[request] = request, None
            request.mailbox.report_cancellation_to(self._cancelled)
            if self.ahead.busy:
                self.ahead.give_way_to(request.salt, request.text.tokens)

    def step(self) -> None:
        if self.ahead.busy:
            self.ahead.drop_cancelled()
            if self.ahead.busy and not self._requests:
                return self.ahead.step()
        for _ in range(len(self._cancelled)):
            if request := self._requests.get(self._cancelled.popleft()):
                self._cancel(request)
        for request in list(self._running):
            with self._failing([request]):
                self._keep_running(request)
        self._admit_waiting()
        for request in [request for request in self._running if request.unread]:
            with self._failing([request]):
                request.encoded = request.images.readable(request.read, len(request.text.tokens))
        prefill_rows = min(self._prefill_rows(), self._limits.prefill_rows)
        if plans := plans_for(self._running, prefill_rows):
            with self._failing(list(plans)):
                draining = len(plans) == len(self._requests)
                batch = Batch(list(plans.values()), draining, most_guesses=self._limits.guesses)
                try:
                    step(batch, self._planner, self._target)
                except Exception as error:
                    if not self._limits.allow_retry(error, batch, len(self._running)):
                        raise
                    return self._give_way()
                for request, plan in plans.items():
                    request.ran_alone &= len(plans) == 1
                    with self._failing([request]):
                        self._deliver(request, plan)
        elif self._running:
            time.sleep(ENCODER_POLL)

    def abort(self, error: BaseException) -> None:
        self.ahead.drop_all()
        for request in list(self._requests.values()):
            self._end(request, error=error)

    def _cancel(self, request: RequestSequence) -> None:
        """End a request, so that a retry can go on from what it has read.

        Some caches resume only at the end of a page of tokens. Then it reads that far first.
        """
        to_read = request.ends.round_up(request.read) - request.read
        if (
            0 < to_read <= min(request.unread, request.encoded - request.read)
            and not self._target.resumes_anywhere
        ):
            request.resume_points.add(request.read + to_read)
            self._cancelled.append(request.mailbox)
        else:
            self._end(request)

    def _prefill_rows(self) -> int:
        if len(self._requests) == len(self._running) == 1:
            (only,) = self._running
            with self._failing([only]):
                # A row with logits takes a megabyte, so those keep to the small chunks.
                is_long = only.unread > self._prefill_chunk and not only.scores_prompt
                if is_long and self._reserve(only, self._lone_chunk):
                    return self._lone_chunk
        return self._prefill_chunk

    def _deliver(self, request: RequestSequence, plan: Plan) -> None:
        request.mailbox.tokens_read = request.read
        if request.error:
            return self._end(request, error=request.error)
        if request.finished:
            return self._end(request, last=request.take_chunk(plan.tree))
        if plan.decodes:
            request.mailbox.post(request.take_chunk(plan.tree))
        if (
            request.state
            and plan.prefill
            and (plan.decodes or request.read in request.resume_points)
        ):
            request.state.share()

    def _keep_running(self, request: RequestSequence) -> None:
        """Make room for a request's next rows. The oldest always goes on, so all end in time."""
        if request.state and len(request.text.tokens) > request.state.longest:
            request.release()
            self._open(request)
        if request.state is None or self._reserve(request):
            return
        self._give_way()
        while request.state and not self._reserve(request):
            self._preempt_youngest()

    def _give_way(self) -> None:
        """Free what the drafters hold, and the requests that are beyond the limit."""
        for request in self._running:
            release_text(request.all_drafters, request.text)
        while len(self._running) > self._limits.sequences:
            self._preempt_youngest()

    def _preempt_youngest(self) -> None:
        youngest = self._running.pop()
        youngest.release()
        self._wait_first(youngest)  # its tokens will be read again

    def _admit_waiting(self) -> None:
        for request, (leader, shared) in reversed(list(self._following.items())):
            if leader.state is None or leader.read >= shared:
                del self._following[request]
                self._wait_first(request)
        while self._waiting and len(self._running) + len(self._following) < self._limits.sequences:
            request = next(iter(self._waiting))
            with self._failing([request]):
                if not self._admit(request):
                    return

    def _admit(self, request: RequestSequence) -> bool:
        """Take a request out of the queue, or return False if it has to wait for memory."""
        self._open(request)
        leader, shared = self._leader_of(request)
        if leader and leader.state and shared - request.read >= _WORTH_WAITING:
            request.release()
            if leader.read < shared:
                leader.resume_points |= leader.state.resume_points(
                    len(leader.text.tokens) - 1, [shared]
                )
                leader.awaited.add(shared)
                self._following[request] = leader, shared
                del self._waiting[request]
                return True
            leader.state.share()
            self._open(request)
        if self._reserve(request) or self._reserve_smaller_chunks(request):
            del self._waiting[request]
            self._running.append(request)
            return True
        request.release()
        if not self._running:  # a draft model loaded since has shrunk the budget
            raise OutriderError("The request no longer fits in kv_memory.")
        return False

    def _leader_of(self, request: RequestSequence) -> tuple[RequestSequence | None, int]:
        """Find the prompt being read that begins most like this one, and the tokens they share."""
        reading = (r for r in self._running if r.unread and r.salt == request.salt)
        wanted = request.text.tokens[: request.reusable]
        shared = ((r, shared_length(r.text.tokens[:-1], wanted)) for r in reading)
        leader, length = max(shared, key=lambda pair: pair[1], default=(None, 0))
        return leader, request.ends.round_down(length)

    def _open(self, request: RequestSequence) -> None:
        tokens = request.text.tokens
        request.open(self._target, tokens[:-1], request.reusable)
        if not request.written:
            request.metrics.cached_tokens = request.read
            request.metrics.used_ahead_tokens += self.ahead.expectations.used_by(
                request.salt, tokens, request.read
            )

    def _reserve(self, request: RequestSequence, chunk: int | None = None) -> bool:
        assert request.state is not None
        at_once = min(chunk or self._prefill_chunk, request.most_rows) + 1
        at_once += request.images.most_added if request.unread else 0
        without_logits = 0 if request.scores_prompt else request.unread
        return request.state.reserve(request.unread + 1, at_once, without_logits)

    def _reserve_smaller_chunks(self, request: RequestSequence) -> bool:
        """On a recurrent model, each row that is scored takes as much memory as a guess does."""
        while request.scores_prompt and not self._running and request.most_rows > 1:
            request.most_rows = max(1, min(request.most_rows, self._prefill_chunk) // 2)
            if self._reserve(request):
                return True
        return False

    def _wait_first(self, request: RequestSequence) -> None:
        self._waiting[request] = None
        self._waiting.move_to_end(request, last=False)

    @contextlib.contextmanager
    def _failing(self, requests: list[RequestSequence]) -> Iterator[None]:
        """Whatever is raised in here ends these requests, and no others."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, MemoryError):
                error = OutriderError("Memory ran out. Lower kv_memory or max_sequences.")
            for request in requests:
                self._end(request, error=error)

    def _end(
        self,
        request: RequestSequence,
        last: Chunk | None = None,
        error: BaseException | None = None,
    ) -> None:
        if self._requests.pop(request.mailbox, None) is None:
            return
        self._waiting.pop(request, None)
        self._following.pop(request, None)
        self._running = [other for other in self._running if other is not request]
        self._ended += request.metrics
        self._limits.note_ended_request(is_idle=not self._requests)
        result = request.result() if last else None
        try:
            request.release(share=error is None)  # a failed pass may have left it half done
            if last:
                remember_answer(request.all_drafters, request.text)
                cut_off = last.finish_reason == "length"
                self._planner.estimates.lengths.note(request.written, cut_off)
            if request.written and error is None and self.on_end:
                self.on_end(request, result)
        finally:
            request.mailbox.end(last, result, error)

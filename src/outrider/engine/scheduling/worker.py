"""The thread that runs an engine's scheduler and its drafters.

All that changes an engine's state happens on this thread, between steps. So callers need no locks,
and Ctrl-C, which Python raises in the main thread, never leaves a step half done.
"""

import atexit
import contextlib
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from outrider.engine.scheduling.scheduler import Scheduler
from outrider.errors import OutriderError

T = TypeVar("T")
Job = tuple[Callable[[], Any], Future[Any]]

_POLL = 0.002  # seconds

_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()
_paused_for_fork = threading.local()


class Worker:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._refusal: str | None = None  # why it takes no more jobs
        self._without_thread()
        _workers.add(self)

    def _without_thread(self) -> None:
        self._thread: threading.Thread | None = None
        self._jobs: deque[Job] = deque()
        self._wake: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._awake = False
        self._submitting, self._working = threading.Lock(), threading.RLock()
        weakref.finalize(self, self._wake.put, None).atexit = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Run a job before the next step."""
        future: Future[T] = Future()
        with self._submitting:
            if self._refusal:
                raise OutriderError(self._refusal)
            if self._thread is None:
                thread = threading.Thread(
                    target=_serve, args=[self._wake], name="outrider-engine", daemon=True
                )
                thread.start()
                self._thread = thread
            self._jobs.append((job, future))
            if not self._awake:
                self._awake = True
                self._wake.put(self._work)
        return future

    def call(self, job: Callable[[], T]) -> T:
        return job() if threading.current_thread() is self._thread else self.submit(job).result()

    def close(self, reason: str) -> None:
        """Fail all requests with this reason, and wait for the thread to end."""
        with self._submitting:
            self._refusal = self._refusal or reason
            self._wake.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _work(self) -> None:
        while True:
            with self._submitting:
                if not (self._jobs or self._scheduler.busy or self._scheduler.ahead.busy):
                    self._awake = False
                    return
            with self._working:
                for _ in range(len(self._jobs)):
                    _run(*self._jobs[0])
                    self._jobs.popleft()
                self._step()

    def _step(self) -> None:
        if self._refusal:  # not raised here, as its traceback would keep the engine in memory
            return self._scheduler.abort(OutriderError(self._refusal))
        try:
            if not self._scheduler.busy and any(other._scheduler.busy for other in list(_workers)):
                self._scheduler.ahead.drop_cancelled()
                return time.sleep(_POLL)  # reading ahead would slow another engine's request
            self._scheduler.step()
        except BaseException as error:  # readers must hear of it, or they would wait forever
            self._scheduler.abort(error)

    def _pause_if_idle(self) -> bool:
        if self._awake and not self._scheduler.busy:  # it may be reading ahead, or be about to
            with contextlib.suppress(OutriderError):
                self.call(self._scheduler.ahead.drop_all)
        # A request's reader hears of its end just before the step that ended it returns.
        return not self._scheduler.busy and self._working.acquire(timeout=1)

    def _after_fork_in_child(self, paused: bool) -> None:
        if not paused or self._scheduler.busy or self._jobs:
            self._refusal = self._refusal or (
                "This engine was busy when the process forked, so it cannot run in the child. "
                "Fork while it is idle, or make a new Engine there."
            )
        self._without_thread()


def _serve(wake: "SimpleQueue[Callable[[], None] | None]") -> None:
    """While it sleeps, the thread refers to no engine, so one that is dropped can be collected."""
    while work := wake.get():
        work()
        del work


def _run(job: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)


# Handlers run in reverse order. This makes `weakref` register its own now, so that its finalizers
# free a library's memory only after the passes have ended.
weakref.finalize(_workers, lambda: None)


@atexit.register
def _finish_steps() -> None:
    """The interpreter must not shut down under a pass that is still running."""
    for worker in list(_workers):
        worker.close("The program is exiting.")


def _before_fork() -> None:
    _paused_for_fork.workers = {worker: worker._pause_if_idle() for worker in list(_workers)}


def _after_fork(in_child: bool) -> None:
    for worker, paused in vars(_paused_for_fork).pop("workers").items():
        if in_child:
            worker._after_fork_in_child(paused)
        elif paused:
            worker._working.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(False),
    after_in_child=lambda: _after_fork(True),
)

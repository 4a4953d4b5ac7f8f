"""The thread that runs the scheduler, for as long as there is work.

All that changes an engine's state happens on this thread, between steps. So callers need no locks,
and Ctrl-C, which Python raises in the main thread, never leaves a step half done.
"""

import atexit
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from outrider.engine.scheduler import Scheduler
from outrider.errors import OutriderError

T = TypeVar("T")

_threads: set[threading.Thread] = set()
_exiting = threading.Event()


class Worker:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Run a job before the next step."""
        future: Future[T] = Future()
        with self._lock:
            self._jobs.append((job, future))
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._work, name="outrider", daemon=True)
                self._thread.start()
        return future

    def _work(self) -> None:
        _threads.add(threading.current_thread())
        while True:
            with self._lock:
                jobs, self._jobs = self._jobs, deque()
                if not jobs and not self._scheduler.busy:
                    self._thread = None
                    break
            for job, future in jobs:
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
            try:
                if _exiting.is_set():
                    raise OutriderError("The program is exiting.")
                self._scheduler.step()
            except BaseException as error:  # readers must hear of it, or they would wait forever
                self._scheduler.abort(error)
        _threads.discard(threading.current_thread())


@atexit.register
def _finish_steps() -> None:
    """The interpreter must not shut down under a pass that is still running."""
    _exiting.set()
    for thread in list(_threads):
        thread.join()

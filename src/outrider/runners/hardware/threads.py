"""The default number of threads: one for each core, less the slow cores if they do not help.

Whether they do depends on the processor. They add arithmetic, but a pass waits for its last task,
and memory may already be at its limit. So a short trial decides. The system puts busy threads on
the fast cores first, so none is pinned.
"""

import statistics
import time
from pathlib import Path

import numpy as np

from outrider import _core
from outrider.models.model import cache_folder
from outrider.runners.hardware import machine
from outrider.runners.hardware.kernel_choice import kernel_set
from outrider.runners.hardware.remembered import remembered

_WIDTH, _MATRICES = 4096, 32  # 300 MB, which no laptop's cache holds
_ROWS, _ROUNDS = 4, 5  # as in a usual tree
_CLEAR_GAIN = 1.05  # for less, the slow cores are better left to other programs


def default_threads(cache: Path | None = None) -> int:
    cores = machine.usable_cores()
    if not 0 < (fast := machine.fast_cores()) < cores:
        return cores

    def trial() -> int:
        seconds = _pass_seconds([fast, cores], kernel_set(cache))
        return cores if seconds[fast] > _CLEAR_GAIN * seconds[cores] else fast

    chosen = remembered(cache_folder(cache), "threads", (fast, cores, kernel_set(cache)), trial)
    return cores if chosen == cores else fast


def _pass_seconds(counts: list[int], kernels: str) -> dict[int, float]:
    """Time the products of a pass with each number of threads, in turn."""
    q4 = _core.Format.q4
    size, x = _core.packed_bytes(q4, _WIDTH, _WIDTH), np.ones((_ROWS, _WIDTH), np.float32)
    packed = np.full((_MATRICES, size), 0x11, np.uint8)
    matrices = [_core.Matrix(q4, _WIDTH, _WIDTH, each) for each in packed]
    times: dict[int, list[float]] = {count: [] for count in counts}
    for count in counts * _ROUNDS:
        pool, start = _core.Pool(count), time.perf_counter()
        for matrix in matrices:
            _core.multiply(kernels, pool, x, [matrix])
        times[count].append(time.perf_counter() - start)
        pool.stop()
    return {count: statistics.median(seconds) for count, seconds in times.items()}

"""The cost of a pass by its rows and threads, beside the time to merely read what it reads."""

import re
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from outrider import _core
from outrider.convert.random_model import LLAMA_8B, random_model
from outrider.errors import size_text
from outrider.models.checkpoint import Checkpoint
from outrider.runners import machine
from outrider.runners.cpu.runner import CpuRunner
from outrider.runners.protocol import ModelState
from outrider.runners.runtime import Runtime
from outrider.selftest.report import Report
from outrider.speculation.runner import Feed

READ = 0  # in place of a number of rows
_ROWS = (1, 2, 4, 8, 16)
_CONTEXT, _ROUNDS = 32, 7
_LAYER_BYTES, _MOST_LAYERS = 135e6, 8  # a gigabyte, which is more than a processor's caches hold
_DEADLINE = 80  # seconds into the report, after which no round begins


class PassTimer:
    def __init__(self, runner: CpuRunner, threads: int, context: int) -> None:
        self._runner, self._readers = runner, _core.Pool(threads)
        self._state = prefilled(runner, context)
        pages = (kind.block_bytes * kind.most_pages(context, 1) for kind in runner.attention_kinds)
        self._data = (
            runner.weights.bytes[: _weight_bytes_in_a_pass(runner)],
            np.ones(sum(pages), "B"),
        )
        self.bytes = sum(map(len, self._data))

    def seconds(self, rows: int) -> float:
        """Time one pass with logits for every row, or one `READ` of its weights and keys."""
        tokens = np.random.default_rng(0).integers(0, self._runner.vocab_size, rows).tolist()
        time.sleep(0.005)  # until any other pool's threads have stopped spinning
        start = time.perf_counter()
        if rows == READ:
            for data in self._data:
                _core.read_through(self._readers, data)
        else:
            self._runner.forward([Feed.chain(self._state, tokens, outputs=rows)])
            self._state.commit([])
        return time.perf_counter() - start


def prefilled(runner: CpuRunner, length: int) -> ModelState:
    state = runner.open([])
    state.reserve(length + 64)
    for start in range(0, length, runner.lone_chunk):
        chunk = range(start, min(start + runner.lone_chunk, length))
        runner.forward([Feed.chain(state, chunk)])
        state.commit(range(len(chunk)))
    return state


def _weight_bytes_in_a_pass(runner: CpuRunner) -> int:
    """One row reads only its chosen experts, and next to nothing of a table of embeddings."""
    architecture, total = runner.architecture, 0.0
    experts = getattr(architecture, "experts", None)
    for name, places in runner.weights.placements.items():
        share = experts.chosen / experts.count if experts and re.match(r"\d+\.\d+\.", name) else 1
        if not name.endswith("embedding") or name == getattr(architecture, "head", None):
            total += share * sum(place.size for place in places)
    return int(total)


def time_passes(report: Report, folder: Path, default: int) -> None:
    layers = max(1, min(_MOST_LAYERS, int(machine.usable_memory() / 4 / _LAYER_BYTES)))
    layers = 1 if machine.kernel_set() == "portable" else layers  # which is many times slower
    shape = LLAMA_8B | {"num_hidden_layers": layers, "vocab_size": 4096}
    model, timers = random_model(folder / "large", shape), dict[int, PassTimer]()
    for threads in thread_counts(default, machine.usable_cores(), machine.fast_cores()):
        runner = CpuRunner(Checkpoint.find(model, offline=True), model, Runtime(threads))
        timers[threads] = PassTimer(runner, threads, _CONTEXT)
    times = {(threads, rows): list[float]() for threads in timers for rows in (READ, *_ROWS)}
    for _ in range(_ROUNDS):
        for (threads, rows), seconds in times.items():
            seconds.append(timers[threads].seconds(rows))
        if report.seconds > _DEADLINE:
            break
    size, rounds = timers[default].bytes, len(times[default, READ])
    report.show(
        f"{layers} of Llama-3.1-8B's layers at Q4_K_M ({size_text(size)}). Each figure is the "
        f"median of {rounds} rounds. Further rows are given against one.\n"
    )
    table = [["threads", "memory, GB/s", "1 row, ms", "against reading"]]
    table[0] += [f"{rows} rows" for rows in _ROWS[1:]]
    for threads in timers:
        read, one, *more = (statistics.median(times[threads, rows]) for rows in (READ, *_ROWS))
        name = f"{threads}{' (default)' * (threads == default)}"
        ratios = [f"{ratio:.2f}x" for ratio in (one / read, *(each / one for each in more))]
        table.append([name, f"{size / read / 1e9:.1f}", f"{1000 * one:.1f}", *ratios])
    report.table(table)


def thread_counts(default: int, cores: int, fast: int) -> Sequence[int]:
    """Return one, all, the fast ones, and the halvings between."""
    return sorted({1, default, min(fast, cores), *(cores >> n for n in range(4))} - {0})

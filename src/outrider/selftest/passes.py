"""The cost of a pass by its rows and threads, against this machine's roofline.

A pass cannot be faster than merely reading its weights and keys, nor than multiplying as many
pairs of bytes in vector registers. The larger of those two times is its limit.
"""

import re
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from outrider import _core
from outrider.convert.random_model import LLAMA_8B, random_model
from outrider.errors import size_text
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.runners.cpu.runner import CpuRunner
from outrider.runners.cpu.weights import Placement
from outrider.runners.hardware import machine
from outrider.runners.hardware.kernel_choice import kernel_set
from outrider.runners.protocol import ModelRunner, ModelState
from outrider.runners.runtime import Runtime
from outrider.selftest.report import Report
from outrider.speculation.runner import Feed

READ, ARITHMETIC = 0, -1  # in place of a number of rows: the two limits, for one row
ROWS, CONTEXT, ROUNDS = (1, 2, 4, 8, 16), 32, 7
_LAYER_BYTES, _MOST_LAYERS = 135e6, 8  # a gigabyte, which is more than a processor's caches hold
_DEADLINE = 80  # seconds into the report, after which no round begins


class PassTimer:
    def __init__(self, runner: CpuRunner, threads: int, context: int) -> None:
        self._runner, self._readers = runner, _core.Pool(threads)
        self._state = prefilled(runner, context)
        pages = (kind.block_bytes * kind.most_pages(context, 1) for kind in runner.attention_kinds)
        used = list(_weights_in_a_pass(runner))
        weight_bytes = int(sum(share * place.size for share, place in used))
        self._data = runner.weights.bytes[:weight_bytes], np.ones(sum(pages), "B")
        self.bytes = sum(map(len, self._data))
        self.products = sum(
            share * place.weight.outputs * (place.weight.inputs or 0) for share, place in used
        )

    def seconds(self, rows: int) -> float:
        """Time one pass with logits for every row, or one of the two limits."""
        time.sleep(0.008)  # until any other pool's threads have stopped spinning
        if rows not in (READ, ARITHMETIC):
            return pass_seconds(self._runner, self._state, rows)
        start = time.perf_counter()
        if rows == ARITHMETIC:
            pairs = _core.multiply_in_registers(kernel_set(), self._readers)
            return (time.perf_counter() - start) * self.products / pairs
        for data in self._data:
            _core.read_through(self._readers, data)
        return time.perf_counter() - start


def pass_seconds(runner: ModelRunner, state: ModelState, rows: int) -> float:
    tokens = np.random.default_rng(0).integers(0, runner.vocab_size, rows).tolist()
    state.reserve(rows)
    start = time.perf_counter()
    runner.forward([Feed.chain(state, tokens, outputs=rows)])
    state.commit([])
    return time.perf_counter() - start


def share_of_roofline(seconds: Mapping[int, float], rows: int) -> float:
    """Given the times by rows and those of both limits, return 1 for a pass at its limit."""
    return max(seconds[READ], rows * seconds[ARITHMETIC]) / seconds[rows]


def prefilled(runner: ModelRunner, length: int) -> ModelState:
    state = runner.open([])
    state.reserve(length)
    for start in range(0, length, runner.lone_chunk):
        chunk = range(start, min(start + runner.lone_chunk, length))
        runner.forward([Feed.chain(state, chunk)])
        state.commit(range(len(chunk)))
    return state


def _weights_in_a_pass(runner: CpuRunner) -> Iterator[tuple[float, Placement]]:
    """Yield each weight with the share of it that one row reads.

    A row reads only its chosen experts, and next to nothing of a table of embeddings.
    """
    architecture = runner.architecture
    experts = getattr(architecture, "experts", None)
    for name, places in runner.weights.placements.items():
        share = experts.chosen / experts.count if experts and re.match(r"\d+\.\d+\.", name) else 1
        if not name.endswith("embedding") or name == getattr(architecture, "head", None):
            yield from ((share, place) for place in places)


def large_model(folder: Path) -> tuple[Model, int]:
    """Return some of Llama-3.1-8B's layers with random weights, and how many they are."""
    layers = max(1, min(_MOST_LAYERS, int(machine.usable_memory() / 4 / _LAYER_BYTES)))
    layers = 1 if kernel_set() == "portable" else layers  # which is many times slower
    shape = LLAMA_8B | {"num_hidden_layers": layers, "vocab_size": 4096}
    return random_model(folder / "large", shape), layers


def time_passes(report: Report, folder: Path, default: int) -> None:
    model, layers = large_model(folder)
    timers: dict[int, PassTimer] = {}
    for threads in thread_counts(default, machine.usable_cores(), machine.fast_cores()):
        runner = CpuRunner(Checkpoint.find(model, offline=True), model, Runtime(threads))
        timers[threads] = PassTimer(runner, threads, CONTEXT)
    sizes = (READ, ARITHMETIC, *ROWS)
    times = {(threads, rows): list[float]() for threads in timers for rows in sizes}
    for _ in range(ROUNDS):
        for (threads, rows), seconds in times.items():
            seconds.append(timers[threads].seconds(rows))
        if report.seconds > _DEADLINE:
            break
    size, rounds = timers[default].bytes, len(times[default, READ])
    report.show(
        f"{layers} of Llama-3.1-8B's layers at Q4_K_M ({size_text(size)}). A pass is given in "
        f"milliseconds, as the median of {rounds} rounds. After it comes how near it is to the "
        "roofline: the best time to read its bytes or to multiply them, whichever is longer. "
        "Higher is better. Few rows can come near 100%, and many rows near 80%.\n"
    )
    table = [["threads", "memory, GB/s", "8-bit products, billions/s", "1 row"]]
    table[0] += [f"{rows} rows" for rows in ROWS[1:]]
    for threads, timer in timers.items():
        typical = {rows: statistics.median(times[threads, rows]) for rows in ROWS}
        typical |= {limit: min(times[threads, limit]) for limit in (READ, ARITHMETIC)}
        name = f"{threads}{' (default)' * (threads == default)}"
        rates = [timer.bytes / typical[READ], timer.products / typical[ARITHMETIC]]
        passes = [f"{1000 * typical[n]:.1f} ({share_of_roofline(typical, n):.0%})" for n in ROWS]
        table.append([name, *(f"{rate / 1e9:.1f}" for rate in rates), *passes])
    report.table(table)


def thread_counts(default: int, cores: int, fast: int) -> Sequence[int]:
    """Return one, all, the fast ones, and the halvings between."""
    return sorted({1, default, min(fast, cores), *(cores >> n for n in range(4))} - {0})

"""How a step scales with threads, on a model with Llama-3.1-8B's shape and random q4 weights.

By default it is a simulation, for machines with few cores. Whole steps run on one thread, with
their work divided as for many. Each task is timed, and the pool's rules are replayed over those
times. It knows nothing of shared memory bandwidth. With --measure, the threads really run.
"""

import argparse
import heapq
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.passes import measure
from benchmarks.setting import load_backend
from outrider import Drafter, Engine, Guess, Model, Sampling
from outrider.convert.random_model import LLAMA_8B, random_model
from outrider.selftest.passes import prefilled

CONTEXT, PREFILL = 256, 256


class Constant(Drafter):
    """Fills each tree, and is hardly ever right."""

    name = "constant"

    def guess(self, text, path):
        return [Guess(7, 0.5), Guess(8, 0.3)]


def replayed(tasks: np.ndarray, threads: int) -> float:
    """Return when the last task ends, under the rules of csrc/executor/pool.cpp."""
    starts = [len(tasks) * thread // threads for thread in range(threads + 1)]
    shares = [list(tasks[first:end])[::-1] for first, end in itertools.pairwise(starts)]
    distances = [0, *(2**n for n in range((threads - 1).bit_length()))]
    free, last = [(0.0, thread) for thread in range(threads)], 0.0
    while free:
        now, thread = heapq.heappop(free)
        owners = [
            (thread + d) % threads for d in (distances if thread else [*distances, *range(threads)])
        ]
        if share := next((shares[owner] for owner in owners if shares[owner]), None):
            taken = [share.pop() for _ in range(max(1, len(share) // 4))]
            heapq.heappush(free, (now + sum(taken), thread))
        last = max(last, now)
    return last


def losses(recordings, start: float, end: float, threads: int, barrier: float) -> list[float]:
    """Return the shares of a step's time that go to serial work, barriers and uneven tasks."""
    operations = [np.diff([each.start, *each.ends]) for each in recordings]
    work = sum(tasks.sum() for tasks in operations)
    # A task that this machine interrupted would hold up every simulated thread. So operations of
    # the same size, which are the same in each layer, all get each task's median time.
    kinds: dict[tuple[int, int], list[np.ndarray]] = {}
    for tasks in operations:
        kinds.setdefault((len(tasks), round(np.log2(np.median(tasks)))), []).append(tasks)
    typical = [(np.median(same, axis=0), len(same)) for same in kinds.values()]
    even = sum(count * tasks.sum() for tasks, count in typical) / threads
    uneven = sum(count * replayed(tasks, threads) for tasks, count in typical) - even
    parts = [end - start - work, barrier * len(operations), uneven]
    return [part / (even + sum(parts)) for part in parts]


def simulate(model: Model, threads: int, barrier: float) -> None:
    for name, guesses in (("plain", 0), ("8 rows", 7)):
        engine = Engine(model, threads=threads, drafters=Constant(), draft_tokens=guesses)
        pool, scheduler, steps = engine._parts.runtime.pool, engine._parts.scheduler, []
        pool.stop()
        pool.record()

        def step(run=scheduler.step, pool=pool, steps=steps) -> None:
            start = time.monotonic()
            run()
            steps.append((start, time.monotonic(), pool.take_recordings()))

        scheduler.step = step
        prompt = list(range(CONTEXT if guesses == 0 else 16))
        engine.generate(prompt, Sampling(temperature=0.7, seed=0, max_tokens=12))
        engine.close()
        shares = [
            losses(found, start, end, threads, barrier) for start, end, found in steps if found
        ]
        cases = {"prefill": shares[0]} if guesses == 0 else {}
        for case, parts in (cases | {name: np.median(shares[2:9], axis=0)}).items():
            cells = " | ".join(f"{share:.1%}" for share in [*parts, sum(parts)])
            print(f"| {threads} | {case} | {cells} |", flush=True)


def measure_threads(model: Model, counts: list[int]) -> None:
    print(
        "| Threads | read, ms | 1 row | 8 rows | 16 rows | Prefill, tokens/s |\n" + "|---" * 6 + "|"
    )
    for threads in counts:
        times = measure(model, threads, 32, [0, 1, 8, 16], 5)
        backend, length = load_backend(model, threads), min(PREFILL, 48 * threads)
        start = time.perf_counter()
        prefilled(backend, length)
        cells = [*map(statistics.median, times.values()), length / (time.perf_counter() - start)]
        print(f"| {threads} |", " | ".join(f"{cell:.1f}" for cell in cells), "|", flush=True)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--threads", type=int, nargs="+", default=[8, 16, 64])
    flags.add_argument("--measure", action="store_true")
    flags.add_argument("--barrier", type=float, default=3, help="microseconds to start and end one")
    flags.add_argument("--folder", type=Path, help="where to keep the model's 10 GB between runs")
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(
            args.folder or Path(folder),
            LLAMA_8B,
            lambda name, inputs, sensitive: "Q8_0" if sensitive else "Q4_0",
        )
        if args.measure:
            return measure_threads(model, args.threads)
        print("| Threads | Step | Serial | Barriers | Uneven tasks | Lost |\n" + "|---" * 6 + "|")
        for threads in args.threads:
            simulate(model, threads, args.barrier / 1e6)


if __name__ == "__main__":
    main()

"""The cost of a pass by its rows, beside the time to merely read its weights and keys."""

import re
import statistics
import time

import numpy as np

from benchmarks.gguf_files import our_model
from benchmarks.setting import load_backend, parser, prefilled
from outrider import Model, _core
from outrider.speculation.runner import Feed


def weight_bytes_in_a_pass(backend) -> int:
    """One row reads only its chosen experts, and next to nothing of a table of embeddings."""
    architecture, total = backend.architecture, 0
    for name, places in backend.weights._placements.items():
        size = sum(place.size for place in places)
        if re.match(r"\d+\.\d+\.", name):
            size *= architecture.experts.chosen / architecture.experts.count
        total += 0 if name.endswith("embedding") and name != architecture.head else size
    return int(total)


def measure(model: Model, threads: int, context: int, sizes: list[int], rounds: int):
    """Return milliseconds by rows, once per round. Size 0 stands for the plain read."""
    backend = load_backend(model, threads)
    state, readers = prefilled(backend, context), _core.Pool(threads)
    keys = np.ones(
        sum(k.block_bytes * k.most_pages(context, 1) for k in backend._kinds()), np.uint8
    )
    weights = backend.weights.bytes[: weight_bytes_in_a_pass(backend)]
    tokens = np.random.default_rng(0).integers(0, backend.vocab_size, max(sizes)).tolist()
    times = {size: [] for size in sizes}
    for _ in range(rounds):
        for size in sizes:
            time.sleep(0.005)  # until the other pool's threads have stopped spinning
            start = time.perf_counter()
            if size:
                backend.forward([Feed.chain(state, tokens[:size], outputs=size)])
                state.commit([])
            else:
                _core.read_through(readers, weights)
                _core.read_through(readers, keys)
            times[size].append(1000 * (time.perf_counter() - start))
    return times


def print_curves(curves: dict[str, dict[int, list[float]]]) -> None:
    sizes = list(next(iter(curves.values())))
    print("| Rows | read |", " | ".join(map(str, sizes[1:])), "|")
    print("|---" * (len(sizes) + 1) + "|")
    for name, times in curves.items():
        medians = [statistics.median(times[size]) for size in sizes]
        ratios = [statistics.median(np.divide(times[size], times[1])) for size in sizes]
        print(f"| {name}, ms |", " | ".join(f"{ms:.1f}" for ms in medians), "|")
        print(f"| {name}, against 1 row |", " | ".join(f"{r:.2f}" for r in ratios), "|")


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--weights", nargs="+", default=["q8", "q4"])
    flags.add_argument("--context", type=int, default=128)
    flags.add_argument("--rows", type=int, nargs="+", default=[2, 3, 4, 6, 8, 12, 16])
    flags.add_argument("--rounds", type=int, default=15)
    args = flags.parse_args()
    sizes = [0, *sorted({1, *args.rows} - {0})]
    curves = {
        weights: measure(
            our_model(args.model, weights), args.threads, args.context, sizes, args.rounds
        )
        for weights in args.weights
    }
    print_curves(curves)


if __name__ == "__main__":
    main()

"""The cost of a pass by its rows, beside the time to merely read its weights and keys."""

import statistics

import numpy as np

from benchmarks.gguf_files import our_model
from benchmarks.setting import load_backend, parser
from outrider import Model
from outrider.selftest.passes import PassTimer


def measure(model: Model, threads: int, context: int, sizes: list[int], rounds: int):
    """Return milliseconds by rows, once per round. Size 0 stands for the plain read."""
    timer = PassTimer(load_backend(model, threads), threads, context)
    found = [[1000 * timer.seconds(size) for size in sizes] for _ in range(rounds)]
    return dict(zip(sizes, map(list, zip(*found, strict=True)), strict=True))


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

"""The cost of a pass by its rows, against the roofline of this machine."""

import statistics

from benchmarks.gguf_files import our_model
from benchmarks.setting import load_backend, parser
from outrider import Model
from outrider.selftest.passes import ARITHMETIC, READ, PassTimer, share_of_roofline
from outrider.tables import markdown


def measure(model: Model, threads: int, context: int, sizes: list[int], rounds: int):
    """Return milliseconds by rows, once per round. A size may also be one of the two limits."""
    timer = PassTimer(load_backend(model, threads), threads, context)
    found = [[1000 * timer.seconds(size) for size in sizes] for _ in range(rounds)]
    return dict(zip(sizes, map(list, zip(*found, strict=True)), strict=True))


def print_curves(curves: dict[str, dict[int, list[float]]]) -> None:
    counts = [size for size in next(iter(curves.values())) if size > 0]
    table = [["Rows", "read", "multiply a row", *map(str, counts)]]
    for name, times in curves.items():
        ms = {size: statistics.median(each) for size, each in times.items()}
        passes = [f"{ms[rows]:.1f} ({share_of_roofline(ms, rows):.0%})" for rows in counts]
        table.append([name, f"{ms[READ]:.1f}", f"{ms[ARITHMETIC]:.1f}", *passes])
    print(markdown(table))


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--weights", nargs="+", default=["q8", "q4"])
    flags.add_argument("--context", type=int, default=128)
    flags.add_argument("--rows", type=int, nargs="+", default=[1, 2, 3, 4, 8, 16])
    flags.add_argument("--rounds", type=int, default=15)
    args = flags.parse_args()
    sizes = [READ, ARITHMETIC, *args.rows]
    curves = {
        weights: measure(
            our_model(args.model, weights), args.threads, args.context, sizes, args.rounds
        )
        for weights in args.weights
    }
    print_curves(curves)


if __name__ == "__main__":
    main()

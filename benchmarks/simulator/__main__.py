"""The planner against plain decoding, the best fixed setting, and one that knows the future."""

import argparse
from pathlib import Path

from benchmarks.simulator.replay import CURVES, WORKLOADS, clairvoyant, fixed_settings, replay
from benchmarks.simulator.texts import TEXTS, made_up, recorded
from outrider.tables import markdown


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--tokens", type=int, default=2000)
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--traces", type=Path, nargs="*", default=[], help="recorded ones, to add")
    args = flags.parse_args()
    traces = {name: made_up(name, args.tokens, args.seed) for name in TEXTS}
    traces |= {path.stem: recorded(path) for path in args.traces}

    rows, ratios = [["plain; best fixed; clairvoyant", *CURVES]], []
    for name, trace in traces.items():
        fixed, cells = fixed_settings(trace), []
        for curve in CURVES.values():
            speedup = replay(trace, curve, seed=args.seed).speedup(curve)
            others = 1, max(work.speedup(curve) for work in fixed), clairvoyant(trace, curve)
            ratios.append([speedup / other for other in others])
            cells.append("; ".join(f"{ratio:.3f}" for ratio in ratios[-1]))
        rows.append([name, *cells])
    print(markdown(rows))
    rivals = ("plain decoding", "the best fixed setting", "the clairvoyant")
    for rival, column in zip(rivals, zip(*ratios, strict=True), strict=True):
        print(
            f"Against {rival}: at worst {min(column):.3f}x, mean {sum(column) / len(column):.3f}x"
        )
    for name, workload in list(WORKLOADS.items())[1:]:
        speedups = {
            f"{text}, {shape}": replay(trace, curve, seed=args.seed, workload=workload).speedup(
                curve
            )
            for text, trace in traces.items()
            for shape, curve in CURVES.items()
        }
        worst, mean = min(speedups, key=speedups.get), sum(speedups.values()) / len(speedups)
        print(f"With {name}: at worst {speedups[worst]:.3f}x ({worst}), mean {mean:.3f}x")


if __name__ == "__main__":
    main()

"""How `outrider batch` scales: with ten times the rows, and with a second Ray worker."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.setting import DRAFT, parser


def run(folder: str, model: str, rows: int, *flags: object) -> tuple[float, int, float]:
    """Return the seconds, the peak bytes, and the rows per second from a fifth of the job on."""
    name = f"{time.time_ns()}"
    lines = (f"Order {n}: the {n % 7 + 2} lamps that we\n" for n in range(rows))
    Path(folder, f"{name}.txt").write_text("".join(lines))
    command = [sys.executable, "-m", "outrider", "batch", model, f"{name}.txt", f"{name}.jsonl"]
    start = time.perf_counter()
    arguments = list(map(str, [*command, "--raw", *flags]))
    with subprocess.Popen(arguments, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        marks = {line.strip(): time.perf_counter() for line in process.stderr}
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("\n".join(marks))
    # Workers hand in whole blocks, so both marks lie at the end of one from each.
    steady = 0.6 * rows / (marks["Answering: 80%."] - marks["Answering: 20%."])
    return time.perf_counter() - start, 1024 * usage.ru_maxrss, steady


def main() -> None:
    flags = parser(__doc__)
    flags.set_defaults(model=DRAFT)
    flags.add_argument("--rows", type=int, default=160)
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        plain = ["--max-tokens", 4, "--threads", args.threads]
        run(folder, args.model, 20, *plain)  # converts the weights
        few, many = (run(folder, args.model, n * args.rows, *plain) for n in (1, 10))
        print(f"10x the rows: {many[0] / few[0]:.1f}x the time, {many[1] / few[1]:.2f}x the memory")
        ray = ["--max-tokens", 12, "--threads", 1, "--max-sequences", 8, "--ray", "local"]
        one, two = (run(folder, args.model, n * args.rows, *ray, "--workers", n)[2] for n in (1, 2))
        print(f"Ray: {one:.1f} rows a second with one worker, {two:.1f} with two: {two / one:.2f}x")


if __name__ == "__main__":
    main()

"""`outrider generate` from the outside: its time to the first token, and its peak memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.setting import parser


def generate(args, cache: str, tokens: int) -> tuple[float, int]:
    """Return the seconds until the first byte of text, and the peak resident bytes."""
    command = [sys.executable, "-m", "outrider", "generate", args.model, "Why is the sky blue?"]
    command += ["--weights", args.weights, "--threads", str(args.threads), "--cache-dir", cache]
    start = time.perf_counter()
    process = subprocess.Popen(
        [*command, "--max-tokens", str(tokens)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    process.stdout.read(1)
    seconds = time.perf_counter() - start
    process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed: {' '.join(command)}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--weights", default="q8")
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        seconds, converting = generate(args, cache, 64)
        _, warm = generate(args, cache, 64)
        files = list(Path(cache).rglob("*.q[48]"))
        print(f"Weights: {sum(file.stat().st_size for file in files) / 1e6:.0f} MB")
        print(f"Peak memory: {converting / 1e6:.0f} MB converting, {warm / 1e6:.0f} MB warm")
        print(f"First token with conversion: {seconds:.1f} s")
        cats, firsts = [], []
        for _ in range(7):
            start = time.perf_counter()
            subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)
            cats.append(time.perf_counter() - start)
            firsts.append(generate(args, cache, 1)[0])
    cat, first = statistics.median(cats), statistics.median(firsts)
    print(f"First token, warm: {first:.2f} s; cat: {cat:.2f} s; 3 x cat + 1: {3 * cat + 1:.2f} s")


if __name__ == "__main__":
    main()

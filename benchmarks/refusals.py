"""How quickly the server refuses huge bodies, in how much memory, and whether /health waits."""

import json
import threading
import time

import psutil

from benchmarks.setting import parser, real_text
from tests.serving import serving

BODIES = {
    "a prompt of 3.6 million characters, with n=16": lambda: {
        "messages": [{"role": "user", "content": (real_text() * 400)[:3_600_000]}],
        "n": 16,
    },
    "1,200,000 bad messages": lambda: {"messages": [3] * 1_200_000},
    "190,000 empty messages": lambda: {"messages": [{}] * 190_000},
    "100,000 unknown fields": lambda: dict.fromkeys(map(str, range(100_000)), 1),
    "250,000 unknown fields": lambda: dict.fromkeys(map(str, range(250_000)), 1),
}


def measure(server, body: str) -> str:
    process, memory, answer = psutil.Process(server.process.pid), [], []
    before = process.memory_info().rss

    def post() -> None:
        answer.extend([server.call("/v1/chat/completions", body).status, time.perf_counter()])

    with server.health_checks(every=0.005) as waits:
        start = time.perf_counter()
        (posting := threading.Thread(target=post)).start()
        while posting.is_alive() or not memory:
            memory.append(process.memory_info().rss - before)
            time.sleep(0.002)
    return (
        f"{answer[0]} after {answer[1] - start:.2f} s, with {max(memory) / 1e6:.0f} MB more; "
        f"/health waited at most {max(waits):.2f} s"
    )


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    with serving(args.model, "--threads", args.threads, "--drafters", "none") as running:
        for name, make in BODIES.items():
            print(f"{name}: {measure(running, json.dumps(make()))}")

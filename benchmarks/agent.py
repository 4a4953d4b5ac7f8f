"""A coding agent's loop through `/v1/chat/completions`, beside a peer's server on the same file.

Each server gets its own earlier answers back, as from a real agent. The servers take turns.
"""

import contextlib
import json
import time
from pathlib import Path

from benchmarks.gguf_files import gguf_file
from benchmarks.peer_server import PeerServer
from benchmarks.setting import parser, real_text
from outrider import Engine
from outrider.tables import markdown
from tests.serving import serving

SYSTEM_TOKENS, CONTEXT, LONGEST_ANSWER = 2000, 8192, 320
RULES = "You are a coding agent. When asked to change a file, reply with the whole changed file."
FILES = {
    "stock.py": """class Stock:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        self.items[name] -= count
        if self.items[name] == 0:
            del self.items[name]

    def total(self):
        return sum(self.items.values())

    def report(self):
        lines = [f"{name}: {count}" for name, count in sorted(self.items.items())]
        return "\\n".join(lines)
""",
    "tides.py": """import csv


def read_tides(path):
    with open(path) as file:
        rows = list(csv.DictReader(file))
    return [(row["time"], float(row["height"])) for row in rows]


def highest(tides):
    best = tides[0]
    for tide in tides:
        if tide[1] > best[1]:
            best = tide
    return best


def above(tides, level):
    return [time for time, height in tides if height > level]
""",
}
TURNS = [
    ("stock.py", "Rename the attribute items to counts."),
    ("stock.py", "Make remove raise a ValueError if there are too few."),
    ("tides.py", "Open the file with the encoding utf-8."),
    ("stock.py", "Add a method has(name)."),
    ("tides.py", "Write highest with the built-in max."),
    ("tides.py", "Add a function below, like above."),
    ("stock.py", "Give the class a docstring."),
    ("tides.py", "Rename read_tides to load_tides."),
    ("stock.py", "Make add refuse a negative count."),
    ("tides.py", "Add type annotations."),
]


def system_prompt(file: Path) -> str:
    with Engine(file, drafters="none") as engine:
        tokens = engine.encode(f"{RULES}\n\nNotes on Python:\n{real_text()}")[:SYSTEM_TOKENS]
        return b"".join(map(engine.bytes_of, tokens)).decode(errors="ignore")


def questions() -> list[str]:
    """A file is shown when it is first needed."""
    unread = dict(FILES)
    return [
        (f"This is {name}:\n```python\n{unread.pop(name)}```\n" if name in unread else "")
        + f"Change {name}. {change}"
        for name, change in TURNS
    ]


def ask(post, messages: list[dict], most: int = LONGEST_ANSWER, **more) -> tuple[str, int, float]:
    body = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": most}
    start = time.perf_counter()
    answer = post("/v1/chat/completions", body | {"repeat_penalty": 1, **more})
    text, seconds = answer["choices"][0]["message"]["content"], time.perf_counter() - start
    return text, answer["usage"]["completion_tokens"], seconds


@contextlib.contextmanager
def ours(file: Path, threads: int, *flags):
    with serving(file, "--threads", threads, "--no-think", *flags) as server:
        yield lambda path, body: json.loads(server.call(path, body).text)


def loop(file: Path, system: str, args) -> None:
    with contextlib.ExitStack() as running:
        posts = {"Outrider": running.enter_context(ours(file, args.threads))}
        if args.peer_server:
            peer = PeerServer(args.peer_server, file, file, args.threads, CONTEXT)
            settings = {f"server {each}": each.split() for each in args.server_flags or [""]}
            servers = running.enter_context(peer.started(settings))
            posts |= {name: server.post for name, server in servers.items()}
        chats = {name: [{"role": "system", "content": system}] for name in posts}
        turns = {name: [] for name in posts}
        for question in questions()[: args.turns]:
            for name, post in posts.items():
                chats[name].append({"role": "user", "content": question})
                turns[name].append(ask(post, chats[name]))
                chats[name].append({"role": "assistant", "content": turns[name][-1][0]})
    whole = {name: sum(seconds for _, _, seconds in own) for name, own in turns.items()}
    rows = [["", "tokens written", "first turn, s", "all turns, s", "against Outrider's time"]]
    for name, own in turns.items():
        written, ratio = sum(count for _, count, _ in own), whole[name] / whole["Outrider"]
        rows.append([name, str(written), f"{own[0][2]:.1f}", f"{whole[name]:.1f}", f"{ratio:.2f}x"])
    print(markdown(rows), flush=True)


def restart(file: Path, system: str, args) -> None:
    """A salt of its own makes the first run cold, whatever the cache holds."""
    first, other = (
        [{"role": "system", "content": system}, {"role": "user", "content": question}]
        for question in (TURNS[0][1], TURNS[1][1])
    )
    salt, runs = str(time.time()), []
    for _ in range(2):
        with ours(file, args.threads) as post:
            timed, more = (ask(post, first, most, cache_salt=salt) for most in (1, 64))
            ask(post, other, 1, cache_salt=salt)  # the second conversation has it kept
            runs.append((timed[2], more[0]))
    (cold, text), (warm, again) = runs
    print(
        f"First token: {cold:.1f} s cold, and {warm:.2f} s after a restart: {warm / cold:.3f}x, "
        f"with {'the same' if text == again else 'ANOTHER'} text"
    )


if __name__ == "__main__":
    measures = {"loop": loop, "restart": restart}
    flags = parser(__doc__)
    flags.add_argument("--weights", default="Q4_K_M")
    flags.add_argument("--turns", type=int, default=len(TURNS))
    flags.add_argument("--measures", nargs="+", choices=measures, default=list(measures))
    flags.add_argument("--peer-server", type=Path, help="a built llama.cpp-style server")
    flags.add_argument("--server-flags", action="append", help="one mode, as --server-flags=-rtr")
    arguments = flags.parse_args()
    model = gguf_file(arguments.model, arguments.weights)
    for measure in arguments.measures:
        measures[measure](model, system_prompt(model), arguments)

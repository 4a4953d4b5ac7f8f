"""A built llama.cpp-style server as a peer. It listens on loopback, and is timed by its own clock.

Each mode is a server of its own. Those that are not answering are stopped by a signal, so that
their threads take no time from the one that is.
"""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from outrider.bench.comparison import Answer, Mode

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Refused(Exception):
    """The server did not start with some flags."""


def candidate_flags(program: Path, draft: Path) -> dict[str, list[list[str]]]:
    """Return the settings to search, by mode. ik_llama.cpp and llama.cpp spell them differently."""
    usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    drafting = [(3, 0.5), (6, 0.6)]  # the most guesses, and the least confidence
    if "--run-time-repack" in usage:
        drafts = [
            ["-md", str(draft), "--spec-type", f"draft:n_max={n},p_min={p}"] for n, p in drafting
        ]
        suffixes = [
            ["--spec-type", f"suffix:n_max={n},suffix_min_match_len={least}"]
            for n, least in [(7, 2), (15, 4)]
        ]
        simple = ["--spec-type", "ngram-simple:n_max=7,ngram_size_n=3,ngram_size_m=7"]
        return {"plain": [[], ["-rtr"]], "n-gram": [*suffixes, simple], "draft": drafts}
    drafts = [
        [
            "-md",
            str(draft),
            "--spec-type",
            "draft-simple",
            "--spec-draft-n-max",
            str(n),
            "--spec-draft-p-min",
            str(p),
        ]
        for n, p in drafting
    ]
    lookups = [
        [
            "--spec-type",
            "ngram-simple",
            "--spec-ngram-simple-size-n",
            str(n),
            "--spec-ngram-simple-size-m",
            str(m),
        ]
        for n, m in [(3, 7), (4, 15)]
    ]
    return {"plain": [[]], "n-gram": lookups, "draft": drafts}


class Server:
    def __init__(self, command: list[str], options: dict) -> None:
        self._options = options
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._address = f"http://127.0.0.1:{port}"
        with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
            listening = ["--host", "127.0.0.1", "--port", str(port)]
            self._process = subprocess.Popen(
                [*command, *listening], stdout=log, stderr=log, cwd=folder
            )
            while not self._is_ready():
                if self._process.poll() is not None:
                    log.seek(0)
                    raise Refused(" ".join(log.read().splitlines()[-2:]))
                time.sleep(0.1)
        self._process.send_signal(signal.SIGSTOP)

    def complete(self, prompt: list[int], max_tokens: int) -> dict:
        request = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, **self._options}
        return self.post("/completion", request | {"cache_prompt": False, "repeat_penalty": 1})

    def post(self, path: str, request: dict) -> dict:
        body = json.dumps(request).encode()
        self._process.send_signal(signal.SIGCONT)
        try:
            with _DIRECT.open(self._address + path, body) as response:
                return json.load(response)
        finally:
            self._process.send_signal(signal.SIGSTOP)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _is_ready(self) -> bool:
        with contextlib.suppress(OSError), _DIRECT.open(f"{self._address}/health", timeout=5):
            return True
        return False


class PeerServer:
    def __init__(
        self, program: Path, target: Path, draft: Path, threads: int, context: int, **options
    ) -> None:
        """`options` go into every request."""
        self._options = options
        self._command = [str(program.resolve()), "-m", str(target), "-t", str(threads)]
        self._command += ["-c", str(context), "-np", "1", "--cache-ram", "0"]
        self._candidates = candidate_flags(program, draft)

    def best_flags(self, prompts: list[list[int]], max_tokens: int) -> dict[str, list[str]]:
        """Choose each mode's setting by whole time. The other modes build on the best plain one."""
        best = {"plain": []}
        for mode, candidates in self._candidates.items():
            settings = {" ".join(flags): [*best["plain"], *flags] for flags in candidates}
            with self.started(settings) as servers:
                seconds = dict.fromkeys(servers, 0.0)
                for prompt in prompts:
                    for name, server in servers.items():
                        timings = server.complete(prompt, max_tokens)["timings"]
                        seconds[name] += (timings["prompt_ms"] + timings["predicted_ms"]) / 1000
            for name, spent in seconds.items():
                print(f"{mode} with {name or 'no flags'}: {spent:.1f} s", file=sys.stderr)
            if seconds:
                best[mode] = settings[min(seconds, key=seconds.get)]
        if "draft" in best and "n-gram" in best and ":" in best["n-gram"][-1]:  # ik's stages chain
            best["both"] = [*best["n-gram"], *best["draft"][len(best["plain"]) :]]
        return best

    @contextlib.contextmanager
    def modes(
        self, flags: dict[str, list[str]], max_tokens: int, encode: Callable[[str], list[int]]
    ) -> Iterator[dict[str, Mode]]:
        def mode(server: Server) -> Mode:
            def answer(prompt: list[int]) -> Answer:
                result = server.complete(prompt, max_tokens)
                timings, count = result["timings"], result["tokens_predicted"]
                # Only text comes back. Its tokens stand in for the server's, at the server's count.
                tokens = (encode(result["content"]) + [-1] * count)[:count]
                seconds = timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000
                guesses = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
                return Answer(tokens, *seconds, None, *guesses)

            return answer

        with self.started(flags) as servers:
            yield {f"server {name}": mode(server) for name, server in servers.items()}

    @contextlib.contextmanager
    def started(self, settings: dict[str, list[str]]) -> Iterator[dict[str, Server]]:
        servers = {}
        with contextlib.ExitStack() as running:
            for name, flags in settings.items():
                try:
                    servers[name] = Server([*self._command, *flags], self._options)
                except Refused as error:
                    print(f"The server does not start with {name}: {error}", file=sys.stderr)
                    continue
                running.callback(servers[name].close)
                servers[name].complete([1000, 1001], 2)
            yield servers

"""Ollama as a peer, with a store and a loopback port of its own. It is timed by its own clock.

It cannot be told to forget, so it alone may reuse the start of an earlier prompt.
"""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from outrider.bench.comparison import Answer, Mode
from outrider.models.text.tokenizer import Tokenizer

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def ollama_mode(
    program: Path, file: Path, tokenizer: Tokenizer, threads: int, context: int, max_tokens: int
) -> Iterator[Mode]:
    options = {"num_thread": threads, "num_ctx": context, "num_predict": max_tokens}
    options |= {"temperature": 0, "repeat_penalty": 1}
    with _serving(program, file) as address:

        def answer(prompt: list[int]) -> Answer:
            request = {"model": "peer", "prompt": _spelt(tokenizer, prompt), "options": options}
            body = json.dumps(request | {"raw": True, "stream": False, "keep_alive": -1})
            with _DIRECT.open(f"http://{address}/api/generate", body.encode()) as response:
                result = json.load(response)
            assert result["prompt_eval_count"] == len(prompt), "it read other tokens"
            # Only text comes back. Its tokens stand in for Ollama's, at Ollama's count.
            count = result["eval_count"]
            tokens = (tokenizer.encode(result["response"]) + [-1] * count)[:count]
            return Answer(
                tokens, result["prompt_eval_duration"] / 1e9, result["eval_duration"] / 1e9
            )

        yield answer


def _spelt(tokenizer: Tokenizer, tokens: list[int]) -> str:
    return b"".join(
        tokenizer.spelling(token).encode()
        if tokenizer.is_special(token)
        else tokenizer.bytes_of(token)
        for token in tokens
    ).decode()


@contextlib.contextmanager
def _serving(program: Path, file: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "{}:{}".format(*free.getsockname())
    with tempfile.TemporaryDirectory() as home:
        own = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_HOST": address}
        own |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_FLASH_ATTENTION": "1"}
        how = {"env": os.environ | own, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = subprocess.Popen([program, "serve"], **how)
        try:
            while subprocess.run([program, "list"], **how).returncode:
                assert server.poll() is None, "Ollama did not start"
                time.sleep(0.2)
            Path(home, "Modelfile").write_text(f"FROM {file}\n")
            subprocess.run([program, "create", "peer"], cwd=home, check=True, **how)
            yield address
        finally:
            server.terminate()
            server.wait()

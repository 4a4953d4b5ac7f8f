"""The real hub client, against a hub of our own on the loopback interface."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from outrider import Model
from outrider.jobs.converting.job import write_gguf

COMMIT = "c" * 40


@pytest.fixture
def hub(folder):
    (folder / "training_args.bin").write_bytes(b"never needed")
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            status, headers = 200, {}
            if "/us/gated" in self.path:
                status, body, headers = 403, b"", {"X-Error-Code": "GatedRepo"}
            elif "/us/tiny" not in self.path:
                status, body, headers = 404, b"", {"X-Error-Code": "RepoNotFound"}
            elif "/revision/lost" in self.path:
                status, body, headers = 404, b"", {"X-Error-Code": "RevisionNotFound"}
            elif self.path.startswith("/api/"):
                files = [{"rfilename": f.name, "size": f.stat().st_size} for f in folder.iterdir()]
                body = json.dumps({"id": "us/tiny", "sha": COMMIT, "siblings": files}).encode()
            else:
                body = (folder / self.path.rpartition("/")[2]).read_bytes()
                headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server.server_port, requests
        server.shutdown()


def generate(port, home, *arguments):
    settings = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1"}
    settings |= {"HF_HOME": str(home / "hf"), "OUTRIDER_CACHE": str(home / "ours")}
    command = [sys.executable, "-m", "outrider", "generate", *arguments, "Hi", "--max-tokens", "4"]
    return subprocess.run(command, env=settings, capture_output=True, text=True)


def test_only_needed_files_are_fetched_and_a_second_start_asks_for_nothing(hub, tmp_path):
    port, requests = hub
    first = generate(port, tmp_path, "us/tiny")
    assert first.returncode == 0, first.stderr
    assert any("model.safetensors" in path for path in requests)
    assert not any("training_args" in path for path in requests)
    requests.clear()
    second = generate(port, tmp_path, "us/tiny")
    assert (second.stdout, second.returncode, requests) == (first.stdout, 0, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["us/unknown"], "Check the name"),
        (["us/gated"], "is gated"),
        (["us/tiny", "--revision", "lost"], "no such revision"),
        (["us/tiny", "--offline"], "has not been downloaded"),
        (["./no/such/folder"], "neither a folder nor a hub name"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_line(hub, tmp_path, arguments, message):
    run = generate(hub[0], tmp_path, *arguments)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert message in run.stderr


def test_a_hub_that_does_not_answer_gets_one_line(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        run = generate(deaf.getsockname()[1], tmp_path, "us/tiny")
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert "Cannot reach the hub" in run.stderr


def test_one_gguf_file_is_fetched_from_a_repository(hub, folder, tmp_path):
    port, requests = hub
    write_gguf(Model(folder), folder / "tiny-Q8_0.gguf")
    assert "Its GGUF files: tiny-Q8_0.gguf" in generate(port, tmp_path, "us/tiny:other.gguf").stderr
    assert generate(port, tmp_path, "us/tiny:tiny-Q8_0.gguf").returncode == 0
    assert {path.rpartition("/")[2] for path in requests if "/resolve/" in path} == {
        "tiny-Q8_0.gguf"
    }

"""Running the commands and code of a page of the manual as they stand.

Only sizes are changed: the smallest model stands in for the larger ones, and training is cut short.
"""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
ELSEWHERE = re.compile(r"^(pip install|make|python3 -m venv|\. \.venv)\b.*\n", re.MULTILINE)
SMALLER = {r"smollm3\b|smollm2(:1\.7b)?(?![:\w])": "smollm2:135m", "--minutes 45": "--minutes 1"}


def is_runnable(name, text):
    """The benchmarks need a quiet machine and a peer, and test_install.py installs."""
    blocks = (ELSEWHERE.sub("", block) for _, block in BLOCK.findall(text))
    return any(blocks) and name != "performance.md"


@contextlib.contextmanager
def server(command, port, folder):
    with subprocess.Popen(
        f"exec {command.partition('#')[0]} --port {port}", shell=True, cwd=folder
    ) as process:
        try:
            while process.poll() is None and subprocess.call(
                ["curl", "-s", f"127.0.0.1:{port}/health"]
            ):
                time.sleep(0.2)
            assert process.poll() is None, command
            yield
        finally:
            process.terminate()


def run_page(text, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    shutil.copy(CHECKOUT / "README.md", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    text, program = text.replace("127.0.0.1:8000", f"127.0.0.1:{port}"), ""
    for pattern, smaller in SMALLER.items():
        text = re.sub(pattern, smaller, text)

    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True, input=b"Hi\n", timeout=900)

    with contextlib.ExitStack() as serving:
        for language, block in BLOCK.findall(text):
            if language == "python":  # a page's blocks build on each other
                run(sys.executable, "-c", program := program + block)
                continue
            for part in re.split(r"(?m)^(outrider serve .*)", ELSEWHERE.sub("", block)):
                if part.startswith("outrider serve"):
                    serving.close()
                    serving.enter_context(server(part, port, tmp_path))
                else:
                    run("bash", "-eo", "pipefail", "-c", part)

"""The manual's commands and code run as they stand, page by page, and its links lead somewhere.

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

import pytest

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CONTRIBUTING.md", *sorted(CHECKOUT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# test_install.py installs. The benchmarks need a quiet machine, and a peer.
RUNNABLE = [p for p in PAGES if BLOCK.search(p.read_text()) and p.name != "performance.md"]
ELSEWHERE = re.compile(r"^(pip install|make|python3 -m venv|\. \.venv)\b.*\n", re.MULTILINE)
SMALLER = {r"smollm3\b|smollm2(:1\.7b)?(?![:\w])": "smollm2:135m", "--minutes 45": "--minutes 1"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text())
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, f"{name}#{anchor}"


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


@pytest.mark.full
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_commands_and_code_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    shutil.copy(CHECKOUT / "README.md", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    text, program = page.read_text().replace("127.0.0.1:8000", f"127.0.0.1:{port}"), ""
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

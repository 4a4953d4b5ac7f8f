"""The real Codex, OpenCode and Aider, set up as docs/clients.md says, on a scripted model."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from outrider import Engine
from outrider.cache.kinds import PAGE_SLOTS
from outrider.server.app import Settings
from outrider.server.models import Models
from outrider.tokens import shared_length
from tests import scripted
from tests.full.fetched import CACHE, from_npm, from_pypi
from tests.manual import CHECKOUT
from tests.server.test_agents import call

pytestmark = [pytest.mark.full, pytest.mark.download]

QUESTION, ANSWER = "What does the logbook say?", "It says: calm."


class Desk:
    """A fresh home and a project, with a server whose model answers by `script.answer`."""

    def __init__(self, engine, url, home, closed_port, monkeypatch):
        self.url, self.home, self.project = url, home, home / "project"
        self.script, self._turns = scripted.Script(engine, monkeypatch), []
        # Whatever an agent sends to any other host goes to this proxy, where nothing listens.
        proxies = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{closed_port}")
        proxies["no_proxy"] = "127.0.0.1"
        self._environment = proxies | {name.upper(): value for name, value in proxies.items()}
        self._environment |= {"PATH": os.environ["PATH"], "HOME": str(home), "DO_NOT_TRACK": "1"}
        self.project.mkdir()
        (self.project / "logbook.txt").write_text("Calm at 06:10.\n")
        subprocess.run(["git", "init", "--quiet"], cwd=self.project, check=True)
        submit = engine.submit

        def noting(request):
            stream = submit(request)
            fields = {"chat_template_kwargs": request.chat_template_kwargs, "tools": request.tools}
            if QUESTION in str(request.prompt) and self.is_turn(request):
                self._turns.append((engine.encode(request.prompt, **fields), stream))
            return stream

        self.is_turn = lambda request: bool(request.tools)  # and not, say, a request for a title
        monkeypatch.setattr(engine, "submit", noting)

    def set_up(self, language, path, more=""):
        page = (CHECKOUT / "docs" / "clients.md").read_text()
        (block,) = re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block.replace("http://127.0.0.1:8000", self.url) + more)

    def run(self, *command, **environment):
        ended = subprocess.run(
            command,
            cwd=self.project,
            env=self._environment | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    def assert_each_turn_reuses_the_last(self, turns):
        assert len(self._turns) == turns
        for (earlier, _), (tokens, stream) in zip(self._turns, self._turns[1:], strict=False):
            shared, cached = shared_length(earlier, tokens), stream.result().metrics.cached_tokens
            print(f"Of {len(tokens):,} tokens, {shared:,} are shared and {cached:,} reused.")
            assert cached >= shared - PAGE_SLOTS > 1000


@pytest.fixture
def desk(tmp_path, monkeypatch):
    engine = Engine(scripted.save_model(tmp_path, context=131_072))  # its tokens are bytes
    CACHE.mkdir(parents=True, exist_ok=True)
    with (
        scripted.served_here(Models.of(engine, ["smollm3"]), Settings(32)) as url,
        # Codex does not set its sandbox up in a home under the system's temporary folder.
        tempfile.TemporaryDirectory(dir=CACHE, ignore_cleanup_errors=True) as home,
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        yield Desk(engine, url, Path(home), closed.getsockname()[1], monkeypatch)


_QUIET_CODEX = f"""
[analytics]
enabled = false
[feedback]
enabled = false
[features]
apps = false
plugins = false
daemon_auto_start = false
daemon_updates = false
[mcp_servers.tides]
command = {json.dumps(sys.executable)}
args = [{json.dumps(str(Path(__file__).with_name("tide_server.py")))}]
required = true
default_tools_approval_mode = "approve"
"""


def test_codex_runs_a_command_and_an_mcp_servers_tool_and_answers(desk):
    desk.set_up("toml", desk.home / ".codex" / "config.toml", _QUIET_CODEX)
    desk.script(
        "<think>Read it.</think>" + call("exec_command", cmd="cat logbook.txt"),
        "Now the tide." + call("mcp__tides__high_tide", port="Cork"),
        ANSWER,
    )
    codex = from_npm("@openai/codex", "codex")
    assert ANSWER in desk.run(codex, "exec", "-c", "check_for_update_on_startup=false", QUESTION)
    history = desk.script.prompts[-1].partition(QUESTION)[2]
    assert "Calm at 06:10." in history and "In Cork it is at 14:35." in history, history
    desk.assert_each_turn_reuses_the_last(3)


def test_opencode_reads_a_file_and_answers(desk):
    def answer(prompt):
        if "Calm at 06:10." in prompt or '"name": "read"' not in prompt:
            return ANSWER
        return call("read", filePath=str(desk.project / "logbook.txt"))

    desk.set_up("json", desk.project / "opencode.json")
    desk.script.answer = answer
    off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
    quiet = {f"OPENCODE_DISABLE_{name}": "1" for name in off}
    assert ANSWER in desk.run(from_npm("opencode-ai", "opencode"), "run", QUESTION, **quiet)
    assert "Calm at 06:10." in desk.script.prompts[-1]
    desk.assert_each_turn_reuses_the_last(2)


def test_aider_applies_an_edit(desk):
    desk.set_up("yaml", desk.home / ".aider.conf.yml")
    desk.is_turn = lambda request: True
    desk.script("logbook.txt\n```\nStormy.\n```\n", ANSWER)
    quiet = ["--no-analytics", "--no-check-update", "--no-show-model-warnings", "--no-auto-commits"]
    quiet += ["--no-show-release-notes", "--no-gitignore", "--yes-always"]
    aider = from_pypi("aider-chat", "aider")
    for question in (f"{QUESTION} Make it stormy.", QUESTION):
        said = desk.run(aider, *quiet, "--restore-chat-history", "-m", question, "logbook.txt")
    assert (desk.project / "logbook.txt").read_text() == "Stormy.\n" and ANSWER in said
    desk.assert_each_turn_reuses_the_last(2)

"""`chat` as a person uses it: in a terminal, on a model whose answers are scripted."""

import contextlib
import io
import itertools
import json
import sys

import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.chat.replies.parts import Part
from outrider.cli.chat import rendering
from outrider.engine.answer.results import Chunk
from tests.literal import LITERAL
from tests.terminal import PASTE, Terminal, terminal

# The command itself, with each pass slowed down, and scripted answers in its last argument.
SCRIPTED = """
import sys, time, types
from outrider import Engine
from outrider.cli import main
from outrider.cli.chat import rendering
from outrider.runners.cpu.runner import CpuRunner
from tests.scripted import Script

*sys.argv, answers = sys.argv
script = Script(Engine(sys.argv[2], threads=1), types.SimpleNamespace(setattr=setattr))
script(*answers.split("|||"))
rendering._LONG_WAIT = 0.1
forward = CpuRunner.forward
CpuRunner.forward = lambda runner, feeds: (
    time.sleep(0.25 if len(feeds[0].tokens) > 150 else 0.002) or forward(runner, feeds)
)
main()
"""
DONE = "per second"
ANSWER = """# Tides

Two **high** tides,
one <b>moon</b>: [see](http://tides.example).

```python
def tide():
    return 1
```

1. Ebb
2. Flood

| a | b |
|---|---|
| 1 | 2 |

The end \x1b[2J&#27;."""


@pytest.fixture
def chat(marked, tmp_path, monkeypatch):
    @contextlib.contextmanager
    def started(*answers, flags=()):
        command = [sys.executable, "-c", SCRIPTED, "chat", marked, "--threads", 1, *flags]
        with terminal([*command, "--drafters", "none", "|||".join(answers)]) as shown:
            shown.wait_for_prompt("/help")
            yield shown

    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    return started


def messages(shown, path):
    shown.type(f"/save {path}\r")
    shown.wait_for_prompt("Saved")
    return [message["content"] for message in json.loads(path.read_text())["messages"]]


def test_typing_pasting_history_and_ctrl_c(chat, tmp_path):
    with chat("One.", "Two.", "Three.", "word " * 700, "Five.") as shown:
        shown.type(PASTE.format("/undo\r\rline 3\r") + "and more\r")
        shown.wait_for_prompt(DONE)
        shown.type('/set system """\rBe\rbrief.\r"""\r')
        shown.wait_for_prompt("Set:")
        shown.type('"""  a\rb"""\r')
        shown.wait_for_prompt(DONE, 2)
        shown.type("unwanted\x03")
        shown.wait_for_prompt("unwanted")
        shown.type("bc\x01a\x05\x1b\rd\r")  # Ctrl-A, Ctrl-E and Alt-Enter
        shown.wait_for_prompt(DONE, 3)
        shown.type("Go on\r")
        shown.wait_for("word word")
        shown.type("next\x03")
        shown.wait_for(lambda text: text.endswith("Stopped.\n> next"))
        shown.type("\x15")  # Ctrl-U
        shown.type("\x1b[A")
        shown.wait_for(lambda text: text.endswith("> Go on"))
        shown.type("!\r")
        shown.wait_for_prompt("Five.")
        system, *earlier, stopped, question, answer = messages(shown, tmp_path / "chat.json")
        shown.type("\x04")
        assert shown.process.wait() == 0
    assert system == "Be\nbrief."
    assert earlier[::2] == ["/undo\n\nline 3\nand more", "  a\nb", "abc\nd", "Go on"]
    assert 9 <= len(stopped) < 3500 and (question, answer) == ("Go on!", "Five.")
    assert (tmp_path / "cache/history-v1/chat").stat().st_mode & 0o777 == 0o600
    with chat() as shown:
        shown.type("\x12line")  # Ctrl-R
        shown.wait_for("and more")


def test_markdown_thinking_the_progress_bar_and_keys_during_an_answer(chat, tmp_path):
    with chat(f"<think>Hm, tides.</think>{ANSWER}", "Yes.", flags=["--no-history"]) as shown:
        shown.type(PASTE.format("sea " * 250) + "\r")
        shown.wait_for("Reading")
        shown.type(PASTE.format("early\rwords"))
        shown.wait_for(lambda text: DONE in text and text.endswith("> early\n  words"))
        shown.type("\r")
        shown.wait_for_prompt("Yes.")
        assert messages(shown, tmp_path / "chat.json")[2] == "early\nwords"
    assert "Reading" not in shown.text and shown.text.count("early") == 1
    assert "\x1b[2mHm, tides." in shown.raw and "\x1b[1mhigh" in shown.raw
    assert "\n\nTwo high tides,\none <b>moon</b>: see (http://tides.example).\n\n" in shown.text
    assert "\n\ndef tide():\n    return 1\n\n" in shown.text
    assert "The end \\x1b[2J" in shown.text and "\x1b[2J" not in shown.raw
    assert not (tmp_path / "cache/history-v1").exists()


def drawn(pieces, monkeypatch):
    """Return the lines that a small terminal shows after these pieces of an answer."""

    class Output(io.StringIO):
        isatty, send = lambda _: True, None

    with monkeypatch.context() as patch:
        for name, value in {"TERM": "xterm", "COLUMNS": "40", "LINES": "8"}.items():
            patch.setenv(name, value)
        patch.setattr(rendering, "_FRAME", 0)
        patch.setattr(rendering, "_DRAWING_SHARE", 1e9)
        patch.setattr(sys, "stdout", output := Output())
        rendering.write_markdown(Chunk([], None, parts=[Part("content", p)]) for p in pieces)
    shown = Terminal(output, 8, 40)
    pyte.Stream(shown.screen).feed(output.getvalue().replace("\n", "\r\n"))
    return shown.text


def test_no_character_of_a_sum_a_name_or_a_path_vanishes(monkeypatch):
    for text in [*LITERAL, r"\(x^2 * y_1 * z\)", "\\[\na\n- b\n\\]"]:
        assert drawn([text], monkeypatch).split() == text.split()
    assert drawn(["1990. a\n1995. b"], monkeypatch).split() == ["1990", "a", "1995", "b"]


LONG = f"{ANSWER}\n\n```\n" + "x = 1\n\n" * 12 + "```\n" + "- an item\n" * 12 + "\n" + "word " * 90


def test_an_answer_looks_the_same_however_it_is_split(monkeypatch):
    whole = drawn([LONG], monkeypatch)

    @settings(max_examples=12)
    @given(st.sets(st.integers(1, len(LONG) - 1), max_size=12))
    def check(cuts):
        ends = [0, *sorted(cuts), len(LONG)]
        pieces = [LONG[start:end] for start, end in itertools.pairwise(ends)]
        assert drawn(pieces, monkeypatch) == whole

    check()


def test_typing_is_taken_while_the_model_loads_and_is_read_before_enter(
    marked, tmp_path, monkeypatch
):
    go, read = tmp_path / "go", tmp_path / "read"
    waiting = f"""
import pathlib
from outrider.engine.scheduling.reading_ahead import ExpectedPrompt
start, end = Engine.__init__, ExpectedPrompt.end
def slowly(*given, **options):
    while not pathlib.Path({str(go)!r}).exists():
        time.sleep(0.02)
    start(*given, **options)
Engine.__init__ = slowly
noted = pathlib.Path({str(read)!r})
ExpectedPrompt.end = lambda p: noted.write_text(str(p.mailbox.tokens_read)) and end(p)
main()"""
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    script = SCRIPTED.replace("\nmain()", waiting)
    with terminal(
        [sys.executable, "-c", script, "chat", marked, "--drafters", "none", "Yes."]
    ) as shown:
        shown.wait_for(">")
        shown.type(PASTE.format("The tide " * 30 + "\nis"))
        shown.wait_for("  is")
        go.touch()
        shown.wait_for("/help")
        shown.type(" high?")
        shown.wait_for(lambda _: read.exists() and int(read.read_text() or 0) > 280)
        shown.type("\r")
        shown.wait_for_prompt(DONE)
        assert shown.text.count("is high?") == shown.text.count("> The tide") == 1
        assert messages(shown, tmp_path / "c.json") == ["The tide " * 30 + "\nis high?", "Yes."]

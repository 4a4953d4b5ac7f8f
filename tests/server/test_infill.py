"""llama.cpp's `/infill`, as its editor plugins call it."""

import json

import httpx2
import pytest

from outrider import Engine
from outrider.cache.kinds import PAGE_SLOTS
from outrider.server.app import Settings
from tests import scripted
from tests.inside import settle

FROM_LLAMA_VIM = {
    **{"n_predict": 128, "stop": [], "top_k": 40, "top_p": 0.9, "stream": False},
    **{"samplers": ["top_k", "top_p", "infill"], "cache_prompt": True, "id_slot": 0},
    **{"t_max_prompt_ms": 500, "t_max_predict_ms": 100_000},
    "response_fields": ["content", "timings/prompt_n", "tokens_cached", "truncated"],
}


@pytest.fixture(scope="module")
def engine(marked):
    return Engine(marked, threads=1, drafters="lookup", draft_tokens=4)


@pytest.fixture(scope="module")
def ask(engine):
    with scripted.served_here(engine, Settings(8)) as url:

        def ask(prefix="a = ", suffix="\nb", **body):
            body |= {"input_prefix": prefix, "input_suffix": suffix}
            return httpx2.post(f"{url}/infill", json=body, trust_env=False)

        yield ask


@pytest.fixture
def writes(engine, monkeypatch):
    return scripted.Script(engine, monkeypatch)


def test_extra_files_are_read_and_looked_up(ask, engine, writes):
    writes("total = sum(prices) + tax(prices)")
    files, before = [{"filename": "a.py", "text": "total = sum(prices) - 1"}], engine.metrics
    answer = ask("x\n", prompt="    ", input_extra=files, **FROM_LLAMA_VIM).json()
    assert answer.keys() == set(FROM_LLAMA_VIM["response_fields"])
    assert answer["content"] == "total = sum(prices) + tax(prices)"
    assert writes.prompts[0].endswith("- 1<|fim_prefix|>x\n    <|fim_suffix|>\nb<|fim_middle|>")
    accepted, drafted = engine.metrics.accepted, engine.metrics.drafted
    assert 0 < accepted - before.accepted < drafted - before.drafted


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_ends_where_it_leaves_the_block(ask, writes, stream):
    writes("1\n    b = 2\n\n      c\n  d = 3\n")
    reply = ask(n_indent=4, stream=stream)
    events = [json.loads(line[6:]) for line in reply.text.split("\n\n") if line] if stream else []
    *_, last = events = events or [reply.json()]
    assert "".join(event["content"] for event in events) == "1\n    b = 2\n\n      c\n"
    assert (last["stop"], last["stop_type"]) == (True, "limit")


def test_once_its_time_is_up_an_answer_ends_with_its_line(ask, writes):
    writes("one two three\nfour five six seven eight")
    assert ask(t_max_predict_ms=1e-6).json()["content"] == "one two three\n"


def test_typing_on_reuses_the_pages_before_the_cursor(ask, engine):
    files = [{"text": "import this\n" * 8}]
    ask("", "", input_extra=files, n_predict=0)
    settle(engine)
    assert ask("y" * 100, input_extra=files, n_predict=1).json()["tokens_cached"] >= 96
    answer = ask("y" * 101, input_extra=files, n_predict=1).json()
    assert answer["timings"]["prompt_n"] < PAGE_SLOTS + 8 < 200 < answer["tokens_evaluated"]


def test_a_long_file_loses_what_is_far_from_the_cursor(ask, engine, writes):
    writes("x")
    long = "far " * engine.max_context
    reply = ask(f"{long}near", f"close{long}", input_extra=[{"text": long}]).json()
    assert reply["content"] == "x" and reply["truncated"]
    assert "near<|fim_suffix|>close" in writes.prompts[0]

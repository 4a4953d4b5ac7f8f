"""Ollama's API, with its Python client and LangChain's; and a server that offers all models."""

import asyncio
import json
import math
import time

import httpx2
import ollama
import pytest

from outrider import Engine, Model, Sampling
from outrider.convert.job import write_gguf
from outrider.server.apis.ollama.answers import seconds_of
from outrider.server.app import Settings
from outrider.server.models import Entry, Models
from tests import scripted
from tests.ollama_store import CHATML, add_model
from tests.serving import serving

HELLO = [{"role": "user", "content": "Hello"}]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Cork"}}\n</tool_call>'


def tide(port: str) -> str:
    """Look up the tide.

    Args:
        port: Its name
    """


@pytest.fixture(scope="module")
def engine(marked):
    return Engine(marked, threads=1, drafters="none")


@pytest.fixture(scope="module")
def url(engine):
    with scripted.served_here(engine, Settings(8)) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    return ollama.Client(url, trust_env=False)


@pytest.fixture
def writes(engine, monkeypatch):
    return scripted.Script(engine, monkeypatch)


def post(url, path, **body):
    return httpx2.post(url + path, json={"model": "m"} | body, trust_env=False)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_thinks_calls_and_reads_the_result(client, writes, stream):
    def answer(messages):
        reply = client.chat("m:latest", messages, tools=[tide], think=True, stream=stream)
        return list(reply) if stream else [reply]

    writes(f"<think>Hm.</think>{CALL}", "It is low.")
    *_, last = replies = answer(HELLO)
    assert "".join(each.message.thinking or "" for each in replies) == "Hm."
    (call,) = [call for each in replies for call in each.message.tool_calls or ()]
    assert (call.function.name, call.function.arguments) == ("tide", {"port": "Cork"})
    assert (last.done, last.done_reason) == (True, "stop")
    assert last.total_duration > last.prompt_eval_duration + last.eval_duration > 0
    said = {"role": "assistant", "tool_calls": [call]}
    replies = answer([*HELLO, said, {"role": "tool", "content": "0.4 m", "tool_name": "tide"}])
    assert "".join(each.message.content for each in replies) == "It is low."
    assert "Cork" in writes.prompts[1] and "0.4 m" in writes.prompts[1]


def test_options_and_format_are_ours(client, engine):
    options = {"temperature": 0.5, "top_k": 9, "top_p": 0.8, "seed": 3}
    reply = client.chat("m", HELLO, options=options | {"num_predict": 12, "num_ctx": 64, "odd": 1})
    expected = engine.generate(HELLO, Sampling(max_tokens=12, **options))
    assert (reply.message.content, reply.eval_count) == (expected.content, len(expected.tokens))
    assert reply.prompt_eval_count == len(engine.encode(HELLO))
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    reply = client.generate("m", "Hi", format=schema, think=False, options={"seed": 1})
    assert json.loads(reply.response).keys() == {"a"}


def test_generate_has_a_system_a_context_raw_text_and_a_suffix(client, writes):
    writes("One.", "Two.", "Three.", "x")
    first = client.generate("m", "Count", system="Be brief.")
    assert client.generate("m", "More", context=first.context).response == "Two."
    assert writes.prompts[1].startswith(f"{writes.prompts[0]}One.") and "brief" in writes.prompts[0]
    assert client.generate("m", "Two.", raw=True).context is None and writes.prompts[2] == "Two."
    assert client.generate("m", "a", suffix="b").response == "x"
    assert writes.prompts[3] == "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"


def test_langchain_binds_tools_and_streams(url, writes):
    from langchain_ollama import ChatOllama  # slow to import

    writes(CALL, "It is low.")
    model = ChatOllama(model="m", base_url=url, validate_model_on_init=True)
    assert model.bind_tools([tide]).invoke("Hello").tool_calls[0]["args"] == {"port": "Cork"}
    assert "".join(chunk.content for chunk in model.stream("Hello")) == "It is low."


def test_a_stream_is_json_lines_and_an_error_is_a_string(url, writes):
    writes("Hi.")
    reply = post(url, "/api/chat", messages=HELLO, logprobs=True, top_logprobs=1)
    lines = list(map(json.loads, reply.text.splitlines()))
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert [line["done"] for line in lines] == [False] * 3 + [True]
    assert lines[0]["logprobs"][0].keys() == {"token", "logprob", "bytes", "top_logprobs"}
    for path, body, status, words in [
        ("/api/chat", {"model": "other"}, 404, "model 'other' not found"),
        ("/api/chat", {"messages": HELLO, "options": {"mirostat": 2}}, 400, "mirostat"),
        ("/api/chat", {"keep_alive": "soon"}, 400, "keep_alive"),
        ("/api/generate", {"keep_alive": 0}, 400, "it stays"),
        ("/api/embed", {"input": "a"}, 400, "writes text"),
        ("/api/pull", {}, 501, "outrider pull"),
    ]:
        reply = post(url, path, **body)
        assert reply.status_code == status and words in reply.json()["error"]


@pytest.mark.parametrize(
    ("given", "seconds"), [(30, 30), (0.5, 0.5), ("1h30m", 5400), ("250ms", 0.25), ("-1m", -1)]
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert seconds_of(given) == seconds


def test_without_names_all_models_are_offered_and_unloaded_when_idle(
    target, draft, tmp_path, monkeypatch
):
    for name in ("OLLAMA_MODELS", "OUTRIDER_CACHE", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    write_gguf(Model(target), file := tmp_path / "m.gguf")
    add_model(tmp_path / "OLLAMA_MODELS", "pirate:latest", file, template=CHATML, system="Arr.")

    def loaded():
        return sorted(each.model for each in client.ps().models)

    with serving(None, "--threads", 1, key=None, name=None) as server:
        client, few = ollama.Client(server.url, trust_env=False), {"num_predict": 2}
        assert [each.model for each in client.list().models] == ["pirate:latest"] and not loaded()
        assert client.show("pirate").capabilities == ["completion", "tools"]
        assert server.call("/v1/completions", {"model": str(draft), "prompt": "a"}).status == 404
        Engine(draft, drafters="none")
        add_model(tmp_path / "OLLAMA_MODELS", "late:1b", file)
        assert client.generate(draft.name, "a", options=few, keep_alive=-1).eval_count == 2
        assert server.client.completions.create(model="pirate", prompt="a").choices
        assert loaded() == [f"{draft.name}:latest", "pirate:latest"]
        assert client.generate("pirate", keep_alive=0).done_reason == "unload"
        assert client.chat("late:1b", keep_alive="50ms").done_reason == "load"
        while len(loaded()) > 1:
            time.sleep(0.02)
        assert loaded() == [f"{draft.name}:latest"]
        add_model(tmp_path / "OLLAMA_MODELS", "pirate:latest", file, system="Made anew.")
        client.list()
        assert "Made anew." in client.show("pirate").modelfile


class Idle:
    """Stands in for a loaded model."""

    weight_bytes, is_closed = 0, False

    def close(self):
        self.is_closed = True


def test_keep_alive_holds_for_later_requests_until_the_model_is_unloaded():
    async def expiries():
        models, found = Models([entry := Entry(["m"], Idle, stays=False)]), []
        for keep_alive in (-1, None):
            await models.acquire(entry)
            models.release(entry, keep_alive)
            found.append(entry.expires)
        await models.unload_if_idle(entry)
        await models.acquire(entry)
        models.release(entry)
        return [*found, entry.expires - time.time()]

    assert asyncio.run(expiries()) == [math.inf, math.inf, pytest.approx(300, abs=30)]


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_model_that_is_listed_no_more_is_unloaded_once_it_is_idle(is_busy):
    async def remove():
        models = Models([entry := Entry(["m"], Idle, stays=False)], list_all=list)
        model = await models.acquire(entry)
        if not is_busy:
            models.release(entry, -1)
        await models.refresh()
        if is_busy:
            await asyncio.sleep(0.05)
            assert not model.is_closed
            models.release(entry, -1)
        while not model.is_closed:
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(remove(), 30))


def test_a_system_message_is_not_lost_beside_a_context(client, writes):
    writes("One.", "Two.")
    client.generate("m", "More", system="Be brief.", context=client.generate("m", "Count").context)
    assert "Be brief." in writes.prompts[1]


def test_a_repeat_last_n_of_minus_1_overrides_the_models_window(client, engine, monkeypatch):
    asked, submit = [], engine.submit
    monkeypatch.setattr(engine, "submit", lambda request: asked.append(request) or submit(request))
    for options in ({}, {"repeat_last_n": -1}):
        client.chat("m", HELLO, options=options | {"num_predict": 1})
    assert [each.sampling.repetition_window for each in asked] == [None, engine.max_context]


def test_think_counts_beside_a_context(marked, monkeypatch):
    source = scripted.template(opening="{{ '<think>' if enable_thinking }}")
    engine = Engine(Model(marked, chat_template=source), threads=1, drafters="none")
    script = scripted.Script(engine, monkeypatch)
    script("One.", "Hm.</think>Two.")
    with scripted.served_here(engine, Settings(8)) as url:
        client = ollama.Client(url, trust_env=False)
        first = client.generate("m", "Count", think=False)
        second = client.generate("m", "More", think=True, context=first.context)
    assert script.prompts[1].endswith("More<|stop|><|turn|>assistant: <think>")
    assert (second.thinking, second.response) == ("Hm.", "Two.")
    assert second.context == engine.encode(f"{script.prompts[1]}Hm.</think>Two.<|stop|>")

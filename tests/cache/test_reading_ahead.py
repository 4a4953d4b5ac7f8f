"""Prompts that are read before they are sent."""

import functools
import os
import threading
import time

import httpx2
import pytest

from outrider import Engine, Model, OutriderError
from outrider.cache import instructions
from outrider.engine.scheduling.reading_ahead import MOST_OF_A_CLIENT
from outrider.server.app import Settings
from tests import scripted, tiny
from tests.cache.test_reuse import TEXT
from tests.engine.test_same_output import PAGE_BYTES
from tests.engine.test_scheduling import exactly
from tests.inside import drafters_of, runner_of, scheduler_of, settling

ESSAY = " ".join(f"w{n * n % 97}" for n in range(150))
SYSTEM = {"role": "system", "content": ESSAY * 3}
SCORED = exactly(8, logprobs=0, temperature=1, seed=0)
# As the templates of models that think, it drops an earlier answer's thinking.
FORGETTING = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return tiny.save(tiny.random_llama(max_position_embeddings=1024), tmp_path_factory.mktemp("m"))


def user(text):
    return {"role": "user", "content": text}


class Turnstile:
    """Holds each pass of an engine until it is let through, and notes its rows."""

    def __init__(self, engine):
        self.rows, self._arrived, self._go = [], threading.Semaphore(0), threading.Semaphore(0)
        runner = runner_of(engine)
        forward = runner.forward

        def held(feeds):
            self.rows.append(sum(len(feed.tokens) for feed in feeds))
            self._arrived.release()
            assert self._go.acquire(timeout=60)
            return forward(feeds)

        runner.forward = held

    def wait_in_pass(self, after=0):
        for _ in range(after):
            assert self._arrived.acquire(timeout=60)
            self._go.release()
        assert self._arrived.acquire(timeout=60)

    def open(self):
        self._go.release(10_000)


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_prompt_that_was_read_while_it_was_typed_needs_only_its_end(long_model, backend):
    engine, fresh = (Engine(long_model, drafters="none", backend=backend) for _ in range(2))
    for typed in ("", "Wh", "Why is th"):
        assert engine.prefill([user(f"{ESSAY} {typed}")]).wait(60)
    chat = [user(f"{ESSAY} Why is that?")]
    result, expected = (each.generate(chat, SCORED, read_ahead=False) for each in (engine, fresh))
    assert result.tokens == expected.tokens
    assert backend == "torch" or result.logprobs == expected.logprobs
    metrics = result.metrics
    assert metrics.prompt_tokens - metrics.cached_tokens < 30
    assert metrics.cached_tokens == metrics.used_ahead_tokens < engine.metrics.read_ahead_tokens


def test_a_draft_model_reads_along(roomy, draft):
    engine = Engine(roomy, drafters=f"model:{draft}", draft_tokens=3)
    (drafter,) = drafters_of(engine)
    engine.prefill(TEXT[:130]).wait()
    rows, forward = [], drafter._runner.forward
    drafter._runner.forward = lambda feeds: rows.append(len(feeds[0].tokens)) or forward(feeds)
    result = engine.generate(TEXT[:130], exactly(30))
    assert result.tokens == engine.generate(TEXT[:130], exactly(30), drafters="none").tokens
    assert 0 < max(rows) < 10 and result.metrics.drafted


def test_a_request_waits_for_one_short_chunk_and_the_reading_goes_on_afterwards(long_model):
    engine = Engine(long_model, drafters="none", draft_tokens=0)  # so that it knows no timings
    gate, reading = Turnstile(engine), engine.prefill(TEXT)
    gate.wait_in_pass(after=3)
    stream = engine.stream([9, 9, 9], exactly(1))
    gate.open()
    stream.result()
    assert reading.wait(60) and reading.tokens_read == len(TEXT) - 1
    assert gate.rows[:4] == [16] * 4 and gate.rows[4] <= 3 and sum(gate.rows) == 3 + len(TEXT) - 1


def test_a_newer_prompt_replaces_the_older_of_its_conversation_and_a_client_has_only_a_few(roomy):
    engine = Engine(roomy, drafters="none", draft_tokens=0)
    gate, older = Turnstile(engine), engine.prefill(TEXT[:500], cache_salt="other")
    gate.wait_in_pass()
    newer = engine.prefill([*TEXT[:490], 7, 7], cache_salt="other")
    many = [engine.prefill([2 + n] * 100) for n in range(MOST_OF_A_CLIENT + 2)]
    many[-1].cancel()
    gate.open()
    assert all(each.wait(60) for each in (older, newer, *many))
    assert (older.tokens_read, newer.tokens_read) == (16, 491)
    assert [each.tokens_read for each in many] == [0, 0, 99, 99, 99, 0]


def test_it_evicts_nothing_that_a_request_has_used_since(roomy):
    engine = Engine(roomy, drafters="none", kv_memory=12 * PAGE_BYTES)
    engine.generate([3] * 100, exactly(1))
    gate, reading = Turnstile(engine), engine.prefill(TEXT[:370])
    gate.wait_in_pass()
    stream = engine.stream([4] * 100, exactly(1))
    gate.open()
    stream.result()
    assert reading.wait(60) and 200 < reading.tokens_read < 300
    cached = [engine.generate([n] * 100, exactly(1)).metrics.cached_tokens for n in (4, 3)]
    assert cached == [99, 0]


def test_a_prompt_that_cannot_fit_is_dropped_and_a_wrong_one_is_refused(target):
    engine = Engine(target, drafters="none", kv_memory=3 * PAGE_BYTES)
    for prompt in ("a" * 100_000, TEXT[:200], []):
        if prompt:
            assert (reading := engine.prefill(prompt)).wait(0) and not reading.tokens_read
        with pytest.raises(OutriderError):
            engine.generate(prompt)
    with pytest.raises(OutriderError, match="role"):
        engine.prefill([{"content": "Hi"}])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_closing_or_forking_drops_it(roomy):
    engine = Engine(roomy, drafters="none", threads=1)
    forward = runner_of(engine).forward
    runner_of(engine).forward = lambda feeds: time.sleep(0.05) or forward(feeds)
    reading = engine.prefill(TEXT)
    if not (child := os.fork()):
        try:
            os._exit(len(engine.generate("Hi", exactly(2)).tokens))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert reading.wait(0) and reading.tokens_read < 800
    reading = engine.prefill(TEXT)
    engine.close()
    assert reading.wait(0) and reading.tokens_read < 800


@pytest.fixture
def thinker(long_model, monkeypatch):
    engine = Engine(
        Model(long_model, chat_template=f"{{# <think> #}}{FORGETTING}"),
        drafters="none",
        prefill_chunk=48,
    )
    engine.script = scripted.Script(engine, monkeypatch)
    engine.script.answer = lambda prompt: [
        *engine.encode(f"<think>Hm.</think>{ESSAY[:150]}"),
        *engine.end_tokens,
    ]
    return engine


@pytest.fixture
def ask(thinker):
    options = {"headers": {"x-api-key": "sesame"}, "trust_env": False}
    with scripted.served_here(thinker) as url, httpx2.Client(base_url=url, **options) as client:
        path = "/v1/chat/completions"
        client.ask = lambda chat, **body: client.post(path, json={"messages": chat} | body).json()
        yield client


def unread(answer):
    return (
        answer["usage"]["prompt_tokens"] - answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    )


@pytest.mark.sweep("families")
def test_the_next_turn_reads_only_its_new_message(thinker, ask):
    chat, question = [], "And then?"
    alone = len(thinker.encode([user(question)]))
    for turn in range(3):
        with settling(thinker):
            answer = ask.ask(chat := [*chat, user(question)])
        assert unread(answer) < alone or not turn
        assert answer["choices"][0]["message"]["reasoning_content"] == "Hm."
        chat.append(answer["choices"][0]["message"])
    assert thinker.metrics.used_ahead_tokens > 200
    assert "outrider_used_ahead_tokens_total 0.0" not in ask.get("/metrics").text


@pytest.mark.sweep("families")
def test_next_turns_are_not_read_for_a_client_that_does_not_go_on_until_it_does(thinker):
    def read_ahead_after(chat):
        before = thinker.metrics.read_ahead_tokens
        with settling(thinker):
            result = thinker.generate(chat)
        chat.append(result.message)
        return thinker.metrics.read_ahead_tokens > before

    chats = [[user(f"{number}?")] for number in range(5)]
    assert list(map(read_ahead_after, chats)) == [True, True, True, False, False]
    assert read_ahead_after([*chats[-1], user("More.")])


@pytest.mark.sweep("families")
@pytest.mark.parametrize("salt", [None, "mine"])
def test_a_draft_is_reused_only_to_a_pages_end_where_strangers_may_share_it(thinker, ask, salt):
    answer = ask.ask([user(ESSAY[:100])], max_tokens=0, cache_salt=salt)
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == (
        "length",
        0,
    )
    usage = ask.ask([user(ESSAY[:100])], max_tokens=1, cache_salt=salt)["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert cached == (usage["prompt_tokens"] - 1 if salt else 64)


@pytest.mark.sweep("families")
def test_every_api_reads_ahead_at_a_limit_of_no_tokens(thinker, ask):
    for number, (path, body) in enumerate(
        [("responses", {"max_output_tokens": 0}), ("messages", {"max_tokens": 0})] * 2
    ):
        chat, before = [user(f"{number} {ESSAY[:100]}")], thinker.metrics.read_ahead_tokens
        answer = ask.post(
            f"/v1/{path}", json=body | {"input": chat, "messages": chat, "stream": number > 1}
        )
        assert answer.status_code == 200 and '"output_tokens": 0' in answer.text
        assert thinker.metrics.read_ahead_tokens > before + 32
    assert "error" not in ask.ask([user("a" * 9000)], max_tokens=0)


@pytest.mark.sweep("families")
def test_a_retry_goes_on_where_the_cancelled_request_stopped(thinker, ask):
    gate, body = Turnstile(thinker), {"messages": [user(ESSAY)], "max_tokens": 1}
    with ask.stream("POST", "/v1/chat/completions", json=body | {"stream": True}):
        gate.wait_in_pass(after=3)
    while not scheduler_of(thinker)._cancelled:
        time.sleep(0.005)
    stopped_at = sum(gate.rows)
    gate.open()
    usage = ask.ask([user(ESSAY)], max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > stopped_at - 32 > 0


@pytest.mark.sweep("families")
def test_a_stream_tells_how_much_of_its_prompt_has_been_read(thinker, ask):
    gate, body = Turnstile(thinker), {"messages": [user(ESSAY)], "max_tokens": 1, "stream": True}
    with ask.stream(
        "POST", "/v1/chat/completions", json=body | {"return_progress": True}
    ) as answer:
        gate.wait_in_pass(after=1)
        lines = answer.iter_lines()
        assert any(f'"processed": {gate.rows[0]}' in line for line in lines)
        gate.open()
        assert "data: [DONE]" in lines


class TestSystemPromptsOnTheDisk:
    @pytest.fixture(params=["llama", "gemma4_text", "qwen3_5_text"])
    def cached(self, request, tmp_path):
        """Return a function that starts an engine, asks it once and counts the cached tokens."""
        folder = tiny.save(
            tiny.RANDOM_MODELS[request.param](max_position_embeddings=4096), tmp_path / "m"
        )

        def cached(question, system=SYSTEM, **options):
            model = Model(folder, cache_dir=tmp_path)
            with Engine(model, prompt_cache="system", drafters="none") as engine:
                result = engine.generate([system, user(question)], SCORED, **options)
                engine_tokens = engine.encode([system])[:-3]
            cached.logprobs = result.logprobs
            cached.length = len(engine_tokens)
            return result.metrics.cached_tokens

        cached.files = lambda: sorted(tmp_path.glob("instructions-v1/*/*"))[1:]
        return cached

    def test_one_is_kept_once_two_conversations_have_begun_with_it(self, cached):
        assert (cached(f"1{ESSAY}"), cached(f"1{ESSAY}"), cached.files()) == (0, 0, [])
        expected = cached.logprobs
        assert cached(f"2{ESSAY}") == 0 and cached.files()
        assert not any(file.stat().st_mode & 0o077 for file in cached.files())
        assert cached.length - 32 < cached(f"1{ESSAY}") <= cached.length  # and nothing of a user's
        assert cached.logprobs == expected and cached("3", cache_salt="other") == 0

    @pytest.mark.sweep("not kept")
    def test_a_short_one_is_not(self, cached):
        assert [cached(text, {"role": "system", "content": ESSAY}) for text in "123"] == [0, 0, 0]

    @pytest.mark.sweep("not kept")
    def test_the_files_keep_to_their_share_of_the_disk(self, cached, monkeypatch):
        monkeypatch.setattr(instructions, "SHARE_OF_DISK", 1e-12)
        assert ([cached(text) for text in "123"], cached.files()) == ([0, 0, 0], [])


def test_typing_leaves_little_more_in_the_cache_than_sending_does(long_model):
    typed, sent = (Engine(long_model, drafters="none") for _ in range(2))
    for length in range(0, 200, 2):
        typed.prefill([user(ESSAY[:length])]).wait()
    for engine in (typed, sent):
        metrics = engine.generate([user(ESSAY[:200])], exactly(1), read_ahead=False).metrics
        assert (metrics.prompt_tokens - metrics.cached_tokens < 15) == (engine is typed)
    assert typed.status().kv_bytes <= 2 * sent.status().kv_bytes


def test_another_conversation_with_the_same_system_prompt_leaves_it_alone(roomy):
    engine = Engine(roomy, drafters="none")
    gate, reading = Turnstile(engine), engine.prefill(TEXT)
    gate.wait_in_pass()
    stream = engine.stream([*TEXT[:200], 7], exactly(1))
    gate.open()
    assert stream.result() and reading.wait(60) and reading.tokens_read == len(TEXT) - 1


def test_it_takes_no_place_in_the_servers_queue(roomy):
    engine = Engine(roomy, drafters="none")
    gate, body = Turnstile(engine), {"messages": [user(ESSAY)], "stream": True}
    with (
        scripted.served_here(engine, Settings(1)) as url,
        httpx2.Client(base_url=url, trust_env=False) as client,
    ):
        ask = functools.partial(client.stream, "POST", "/v1/chat/completions")
        with ask(json=body | {"max_tokens": 0}), ask(json=body | {"max_tokens": 1}) as real:
            gate.open()
            assert real.status_code == 200

"""Coroutines, functions as tools, classes as formats, and scores."""

import asyncio
import datetime
import json
import threading
from typing import Literal

import pydantic
import pytest
import torch
import transformers

from outrider import Engine, OutriderError, Sampling
from tests import scripted
from tests.inside import runner_of

CHAT = [{"role": "user", "content": "Hi"}]
ENDLESS = Sampling(min_tokens=4000, max_tokens=4000)


class Tide(pydantic.BaseModel):
    port: Literal["Cork", "Brest"]
    high: bool
    day: datetime.date


class Picky(pydantic.BaseModel):
    on: bool

    @pydantic.field_validator("on")
    @classmethod
    def never(cls, _):
        raise ValueError("no value will do")


def high_tide(port: Literal["Cork", "Brest"], days_ahead: int = 0) -> str:
    """When is high tide?"""
    return f"14:35 in {port}"


@pytest.fixture(scope="module")
def engine(marked):
    return Engine(marked, threads=1, draft_tokens=3)


def test_coroutines_get_the_same_answers(target, draft, plain):
    engine, sampling = (
        Engine(target, drafters=f"model:{draft}", draft_tokens=3),
        Sampling(max_tokens=30),
    )

    async def streamed():
        async with engine.astream("b", sampling) as stream:
            return "".join([chunk.text async for chunk in stream]), await stream.result()

    async def both():
        return await asyncio.gather(engine.agenerate("a", sampling), streamed())

    first, (text, second) = asyncio.run(both())
    assert first.text == plain.generate("a", sampling).text
    assert text == second.text == plain.generate("b", sampling).text
    assert 0 < engine.metrics.accepted < engine.metrics.drafted
    with pytest.raises(OutriderError, match="empty"):
        asyncio.run(engine.agenerate(""))


@pytest.mark.parametrize("moment", ["preparing", "answering"])
def test_cancelling_ends_the_request(engine, monkeypatch, moment):
    reached, go_on, mailboxes = threading.Event(), threading.Event(), []

    def start(*arguments, start=engine._start):
        mailboxes.append(start(*arguments))
        reached.set()
        assert moment == "answering" or go_on.wait(30)  # the event loop must be free meanwhile
        return mailboxes[0]

    async def cancelled():
        task = asyncio.create_task(engine.agenerate("a", ENDLESS))
        await asyncio.to_thread(reached.wait)
        await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        go_on.set()

    monkeypatch.setattr(engine, "_start", start)
    asyncio.run(cancelled())
    assert mailboxes[0].ended.wait(30) and mailboxes[0].result is None


def test_a_stream_ends_with_its_task_or_when_another_task_closes_it(engine):
    async def read(stream, reading):
        async for _ in stream:
            reading.set()
            await asyncio.sleep(60)

    async def check():
        stream, reading = engine.astream("a", ENDLESS), asyncio.Event()
        task = asyncio.create_task(read(stream, reading))
        await reading.wait()
        task.cancel()
        await asyncio.wait([task])
        with pytest.raises(OutriderError, match="closed before it ended"):
            await stream.result()

        stream, reading = engine.astream("a", ENDLESS), asyncio.Event()
        task = asyncio.create_task(read(stream, reading))
        await asyncio.sleep(0)  # it is being started
        await stream.aclose()
        await task
        assert not reading.is_set()

        stream = engine.astream("a" * 5000)
        for _ in range(2):
            with pytest.raises(OutriderError, match="Shorten it"):
                await stream.result()

    asyncio.run(check())
    assert not engine.status().running


def test_a_functions_nested_class_takes_no_other_keys(engine):
    def note(tide: Tide): ...

    assert engine.render(CHAT, tools=[note]).count('"additionalProperties": false') == 2


def test_a_plain_function_is_a_tool_and_its_result_goes_back(engine, monkeypatch):
    call = '<tool_call>\n{"name": "high_tide", "arguments": {"port": "Cork"}}\n</tool_call>'
    (script := scripted.Script(engine, monkeypatch))(f"<think>Look.</think>{call}", "At 14:35.")
    result = engine.generate(CHAT, tools=[high_tide], tool_choice=high_tide)
    assert (result.reasoning, result.parsed) == ("Look.", None)
    answer = high_tide(**json.loads(result.tool_calls[0].arguments))
    chat = [*CHAT, result.message, {"role": "tool", "content": answer}]
    assert engine.generate(chat, tools=[high_tide]).message == {
        "role": "assistant",
        "content": "At 14:35.",
    }
    for told in ("When is high tide?", '"enum": ["Cork", "Brest"]', '"required": ["port"]'):
        assert told in script.prompts[0]
    assert '"arguments": {"port": "Cork"}' in script.prompts[1]


def test_a_function_that_cannot_be_a_tool_is_named(engine):
    def waits(event: threading.Event): ...
    def sums(*numbers: int): ...

    for tool, cause in [(waits, "waits cannot"), (sums, "by its own name"), (lambda: 1, "no name")]:
        with pytest.raises(OutriderError, match=cause):
            engine.generate(CHAT, tools=[tool])


@pytest.mark.parametrize("seed", range(3))
def test_a_class_is_a_format_even_for_a_random_model(plain, seed):
    result = plain.generate("a", Sampling(response_format=Tide, temperature=1, seed=seed))
    assert result.parsed == Tide.model_validate_json(result.text)
    as_schema = Sampling(response_format=Tide.model_json_schema() | {"additionalProperties": False})
    assert plain.generate("a", as_schema).parsed.keys() == {"port", "high", "day"}


def test_an_answer_that_cannot_be_parsed_says_why_and_keeps_its_text(plain):
    cut = plain.generate("a", Sampling(response_format=Tide, max_tokens=2))
    refused = plain.generate("a", Sampling(response_format=Picky))
    for result, cause in [(cut, "Raise max_tokens"), (refused, "no value will do")]:
        assert result.text.startswith("{")
        with pytest.raises(OutriderError, match=cause):
            _ = result.parsed
    with pytest.raises(OutriderError, match="dict, which is no pydantic"):
        Sampling(response_format=dict)


def test_scores_equal_transformers_whatever_is_cached(target):
    engine, text = Engine(target, weights="bf16", threads=1), "the type of an object is"
    chat = [{"role": "user", "content": "a long question " * 9}]
    prompt, alone = engine.encode(chat), engine.score(text)
    cold, warm = (engine.score(text, after=chat, top=2) for _ in range(2))
    assert cold == warm and len(cold.logprobs[0].top) == 2
    assert engine.metrics.cached_tokens >= len(prompt) - 1

    reference = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    for score, before in [(alone, engine.encode(text)[:1]), (cold, prompt)]:
        tokens = before + [each.token for each in score.logprobs]
        logprobs = reference(torch.tensor([tokens])).logits[0].log_softmax(-1)
        wanted = [logprobs[n - 1, tokens[n]].item() for n in range(len(before), len(tokens))]
        assert [each.logprob for each in score.logprobs] == pytest.approx(wanted, abs=0.05)
        assert score.total == pytest.approx(sum(wanted), rel=0.01) and score.perplexity > 1
    assert b"".join(engine.bytes_of(each.token) for each in cold.logprobs).decode() == text
    with pytest.raises(OutriderError, match="no token to score"):
        engine.score("", after=chat)


def test_a_stream_says_how_much_of_its_prompt_is_read(marked, monkeypatch):
    engine, seen, started = Engine(marked, prefill_chunk=40, threads=1), [], threading.Event()

    runner = runner_of(engine)

    def forward(feeds, forward=runner.forward):
        started.wait()
        seen.append(stream.prompt_tokens_read)
        return forward(feeds)

    monkeypatch.setattr(runner_of(engine), "forward", forward)
    stream = engine.stream("a" * 100, Sampling(max_tokens=1))
    started.set()
    stream.result()
    assert [*seen, stream.prompt_tokens_read] == [0, 40, 80, 100]

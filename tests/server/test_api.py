import functools
import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from openai.types import Completion, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_params

from outrider import Sampling
from outrider.server.apis.foreign import _CANNOT_AFFECT_THE_ANSWER
from outrider.server.apis.openai.chat import ChatBody
from outrider.server.apis.openai.completions import CompletionBody
from tests.serving import serving

CHAT, PATH = [{"role": "user", "content": "the secret type"}], "/v1/chat/completions"
ENDLESS = {"model": "m", "prompt": "a", "max_tokens": 30000, "min_tokens": 30000}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    hungry: bool


@pytest.fixture
def chat(server):
    return functools.partial(server.client.chat.completions.create, model="m", messages=CHAT)


def test_whole_and_streamed_answers_equal_the_engines(chat, plain):
    options = {"seed": 3, "max_tokens": 40, "top_p": 0.9, "presence_penalty": 0.5}
    options |= {"frequency_penalty": 0.2, "stop": ["zz"], "logit_bias": {1: -100, 70: 2}}
    extra = {"top_k": 30, "min_p": 0.01}
    expected = plain.generate(CHAT, Sampling(temperature=1, logprobs=2, **options, **extra))
    options |= {"extra_body": extra, "logprobs": True, "top_logprobs": 2, "n": 2}
    whole = ChatCompletion.model_validate(chat(**options).to_dict())
    first, second = whole.choices
    assert first.message.content == expected.text != second.message.content
    assert [e.logprob for e in first.logprobs.content] == [e.logprob for e in expected.logprobs]
    assert whole.usage.completion_tokens == 80
    assert whole.usage.prompt_tokens == len(plain.encode(CHAT))

    *chunks, last = chat(**options, stream=True, stream_options={"include_usage": True})
    deltas = [ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0] for chunk in chunks]
    for choice in whole.choices:
        own = [delta for delta in deltas if delta.index == choice.index]
        assert "".join(delta.delta.content or "" for delta in own) == choice.message.content
        assert [e for d in own[1:] for e in d.logprobs.content] == choice.logprobs.content
        assert own[-1].finish_reason == choice.finish_reason == "length"
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_completions_take_text_tokens_and_lists(server, plain):
    create = functools.partial(server.client.completions.create, model="m", temperature=0)
    one, two = (plain.generate(p, Sampling(max_tokens=16)).text for p in ("one", "two"))
    whole = Completion.model_validate(create(prompt=["one", "two"], logprobs=1).to_dict())
    assert [choice.text for choice in whole.choices] == [one, two]
    assert len(whole.choices[0].logprobs.top_logprobs) == 16
    chunks = create(prompt=plain.encode("one"), echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "one" + one


def test_parts_the_developer_role_and_either_limit_are_read(chat, plain):
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    found = chat(
        messages=[{"role": "developer", "content": parts}, *CHAT],
        max_completion_tokens=9,
        temperature=0,
    )
    expected = plain.generate(
        [{"role": "system", "content": "Be \nbrief."}, *CHAT], Sampling(max_tokens=9)
    )
    assert found.choices[0].message.content == expected.text


def test_a_prediction_is_counted_and_a_salt_keeps_clients_apart(chat):
    def usage(salt, **more):
        extra = {"cache_salt": salt, "drafters": "lookup"}
        letters = dict.fromkeys(range(66, 92), 100)  # so that text encodes to the same tokens
        answer = chat(seed=1, max_tokens=60, logit_bias=letters, extra_body=extra, **more)
        return answer.choices[0].message.content, answer.usage

    text, _ = usage("one")
    assert usage("one")[1].prompt_tokens_details.cached_tokens > 0
    _, other = usage("two", prediction={"type": "content", "content": text[:30] + "!" + text[31:]})
    assert other.prompt_tokens_details.cached_tokens == 0
    assert other.completion_tokens_details.accepted_prediction_tokens > 10
    assert other.completion_tokens_details.rejected_prediction_tokens > 0


def test_parse_gives_a_pydantic_model(server):
    answer = server.client.chat.completions.parse(model="m", messages=CHAT, response_format=Pet)
    assert isinstance(answer.choices[0].message.parsed, Pet)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Pet"}}])
def test_a_required_call_is_held_to_its_schema_and_can_be_answered(server, chat, choice):
    options = {"tools": [openai.pydantic_function_tool(Pet)], "tool_choice": choice, "seed": 2}
    whole = chat(**options).choices[0]
    calls = whole.message.tool_calls
    assert whole.finish_reason == "tool_calls" and whole.message.content is None
    assert Pet.model_validate_json(calls[0].function.arguments)
    with server.client.chat.completions.stream(model="m", messages=CHAT, **options) as stream:
        said = stream.get_final_completion().choices[0].message
    assert [c.function.arguments for c in said.tool_calls] == [c.function.arguments for c in calls]
    result = {"role": "tool", "tool_call_id": calls[0].id, "content": "fed"}
    assert chat(messages=[*CHAT, said, result], max_tokens=2).usage.prompt_tokens > 60


def test_every_field_of_the_openai_package_is_read_or_refused_on_purpose():
    refused = {"audio", "moderation", "web_search_options"}
    theirs = chat_params.CompletionCreateParamsBase.__annotations__.keys()
    known = ChatBody.model_fields.keys() | _CANNOT_AFFECT_THE_ANSWER
    assert theirs - known >= refused and len(theirs & known) >= 31
    theirs = completion_create_params.CompletionCreateParamsBase.__annotations__.keys()
    assert theirs <= CompletionBody.model_fields.keys() | _CANNOT_AFFECT_THE_ANSWER


def schema(strict=False, **values):
    return {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"schema": values, "strict": strict},
        }
    }


@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"model": "../other"}, 404, "model"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"max_tokens": True}, 400, "max_tokens"),
        ({"n": 17}, 400, "n"),
        ({"n": 7}, 400, "n"),
        ({"stop": [1]}, 400, "stop[0]"),
        ({"stop": [""]}, 400, "stop"),
        ({"messages": None}, 400, "messages"),
        ({"messages": [{"content": "Hi"}]}, 400, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "é" * 20000}]}, 400, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "messages[0].content[0]",
        ),
        ({"logit_bias": {"999": 1}}, 400, "logit_bias"),
        ({"reasoning_effort": "huge"}, 400, "reasoning_effort"),
        ({"mirostat": 2}, 400, "mirostat"),
        ({"tools": [{"type": "function"}]}, 400, "tools[0]"),
        (schema(**{"$ref": "#"}), 400, "response_format"),
        ({"drafters": "model:/etc"}, 400, "drafters"),
        ({"drafters": "lookup(memory=9)"}, 400, "drafters"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"response_format": {"type": "lark", "grammar": ""}}, 400, "response_format"),
        (schema(strict=True, type="array", uniqueItems=True), 400, "response_format"),
        (schema(**{"$ref": "other.json"}), 400, "response_format"),
    ],
)
def test_a_bad_field_is_named(server, change, status, param):
    response = server.call(PATH, {"model": "m", "messages": CHAT, "max_tokens": 1} | change)
    assert (response.status, json.loads(response.text)["error"]["param"]) == (status, param)


@pytest.mark.parametrize(
    "body",
    ["{", "[]", b"\xff", '{"n": NaN}', "[" * 10**5, '{"a":' * 70 + "1" + "}" * 70],
    ids=range(6),
)
def test_a_malformed_body_is_refused(server, body):
    response = server.call(PATH, body)
    assert response.status == 400 and "The body" in json.loads(response.text)["error"]["message"]


def test_the_door(server):
    assert server.call(PATH, "", **{"Content-Length": "99999999"}).status == 413
    assert server.call(PATH, "{}", Origin="http://elsewhere.test").status == 415
    for path, status in {"/v1/models": 401, "/metrics": 401, "/health": 200, "/x": 404}.items():
        response = server.call(path, Authorization="Bearer é", Origin="http://elsewhere.test")
        assert response.status == status and not response.getheader("Access-Control-Allow-Origin")
    assert server.client.models.retrieve("m") == server.client.models.list().data[0]


def test_a_full_queue_refuses_and_hanging_up_frees_everything(server, chat):
    held = [server.send("/v1/completions", ENDLESS | {"n": 3, "stream": s}) for s in (True, False)]
    server.wait_for(lambda m: (m["running"], m["waiting"]) == (4, 2))
    with pytest.raises(openai.RateLimitError) as refusal:
        chat(max_tokens=1)
    assert refusal.value.response.headers["Retry-After"] == "1"
    for connection in held:
        connection.close()
    metrics = server.wait_for(lambda m: not m["running"] and not m["waiting"])
    assert metrics["kv_bytes"] == metrics["cached_kv_bytes"] and metrics["requests_total 499"] == 2
    assert 0 < metrics["drafter_accepted_total lookup"] < metrics["drafter_drafted_total lookup"]
    assert chat(max_tokens=1).choices
    assert not {"secret", "Traceback"} & set(server.log.read_text().split())


def test_the_log_has_the_counts_of_an_answer_that_was_hung_up_on(server):
    start = len(server.log.read_text())
    connection = server.send("/v1/completions", ENDLESS | {"stream": True})
    assert connection.getresponse().readline().startswith(b"data:")
    connection.close()
    line = r"499 in .* s: (\d+) prompt tokens, (\d+) written"
    server.wait_for(lambda m: not m["running"] and re.search(line, server.log.read_text()[start:]))
    assert all(map(int, re.search(line, server.log.read_text()[start:]).groups()))


def test_sigterm_lets_an_answer_finish(roomy):
    with serving(roomy, "--cors", "http://friend.test", "--threads", 1) as server:
        response = server.call("/v1/models", Origin="http://friend.test")
        assert response.getheader("Access-Control-Allow-Origin") == "http://friend.test"
        body = ENDLESS | {"max_tokens": 2000, "min_tokens": 2000, "stream": True}
        response = server.send("/v1/completions", body).getresponse()
        server.process.terminate()
        assert b'"length"' in response.read()
        assert server.process.wait(30) == 0


def test_after_the_drain_every_request_gets_its_apis_error(roomy):
    endless = {"max_tokens": 30000, "min_tokens": 30000, "messages": CHAT}
    bodies = {PATH: endless, "/v1/messages": endless}
    bodies["/v1/responses"] = {"input": "a", "min_tokens": 30000}
    with serving(roomy, "--drain-seconds", 1, "--max-sequences", 2, "--threads", 1) as server:
        held = {
            (path, stream): server.send(path, body | {"stream": stream})
            for path, body in bodies.items()
            for stream in (False, True)
        }
        server.wait_for(lambda m: (m["running"], m["waiting"]) == (2, 4))
        server.process.terminate()
        for (path, stream), connection in held.items():
            text = (response := connection.getresponse()).read().decode()
            assert response.status == (200 if stream else 503) and "shutting down" in text
            assert ("overloaded_error" in text) == (path == "/v1/messages")
        assert server.process.wait(30) == 0 and "Traceback" not in server.log.read_text()

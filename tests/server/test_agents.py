"""The Responses and Messages APIs, through the packages that people use, on a scripted model."""

import json
import time

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from outrider import Engine, Model, Sampling
from outrider.server import streaming
from outrider.server.apis import store
from outrider.server.models import Entry, Models
from tests import clients, scripted
from tests.inside import runner_of

CHAT = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"ship": {"type": "string"}}, "required": ["ship"]}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


ALL_KINDS = f"<think>Hm.</think>So:{call('f', ship='A')}\n{call('f', ship='B')}"


class Ship(pydantic.BaseModel):
    ship: str


@pytest.fixture(scope="module")
def responses(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0).responses


@pytest.fixture(scope="module")
def anthropic():
    """It takes seconds to import, so only the worker that runs these tests does that."""
    import anthropic

    return anthropic


@pytest.fixture(scope="module")
def messages(anthropic, url):
    return anthropic.Anthropic(base_url=url, api_key="sesame", max_retries=0).messages


def events_of(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line[:7] == "data: {"]


@pytest.mark.sweep
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", clients.CLIENTS)
def test_a_task_with_two_tools_runs_to_its_answer(url, writes, client, stream):
    first, second = call("find_harbour", ship="Aurora"), call("high_tide", harbour="Cork")
    writes(f"<think>First the ship.</think>{first}", f"Now the tide.{second}", "At 14:35.")
    assert client(url, clients.tools_for(calls := []), stream) == "At 14:35."
    assert calls == [("find_harbour", "Aurora"), ("high_tide", "Cork")]
    history = writes.prompts[-1].partition(clients.QUESTION)[2]
    marks = ("find_harbour", "tool: Cork", "Now the tide.", "high_tide", "tool: 14:35")
    assert sorted(marks, key=history.index) == list(marks)


def test_a_response_and_its_events_pass_the_clients_types_and_agree(post, writes):
    writes(ALL_KINDS, ALL_KINDS)
    body = {"input": "Hi", "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]}
    whole = Response.model_validate(post("/v1/responses", **body).json())
    given = events_of(post("/v1/responses", **body, stream=True))
    events = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_python, given))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for response in (whole, events[-1].response):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "So:")
        assert [json.loads(each.arguments)["ship"] for each in calls] == ["A", "B"]
        assert response.usage.output_tokens_details.reasoning_tokens >= 3
    deltas = [event.delta for event in events if event.type.endswith("delta")]
    assert "".join(deltas) == 'Hm.So:{"ship": "A"}{"ship": "B"}' and len(deltas) > 6
    usage = events[-1].response.usage
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1


def test_a_message_and_its_events_pass_the_clients_types_and_agree(
    anthropic, post, messages, writes
):
    writes(*[ALL_KINDS] * 3)
    body = {"model": "m", "max_tokens": 500, "messages": CHAT}
    body["tools"] = [{"name": "f", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}]
    whole = anthropic.types.Message.model_validate(post("/v1/messages", **body).json())
    for event in events_of(post("/v1/messages", **body, stream=True)):
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    with messages.stream(**body) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Hm.", "So:", "tool_use")
        assert [each.input for each in calls] == [{"ship": "A"}, {"ship": "B"}]
    del body["max_tokens"]
    assert streamed.usage.input_tokens == 1
    assert streamed.usage.cache_read_input_tokens + 1 == messages.count_tokens(**body).input_tokens


def test_both_apis_give_structured_output_after_a_thought(responses, messages, writes):
    writes(*['<think>Hm.</think>{"ship": "A"}'] * 2)
    assert responses.parse(model="m", input="Hi", text_format=Ship).output_parsed.ship == "A"
    found = messages.parse(model="m", max_tokens=99, messages=CHAT, output_format=Ship)
    assert found.parsed_output.ship == "A"


def test_an_answer_that_is_cut_off_or_stopped_says_so(responses, messages, writes):
    writes(*["One, two, three."] * 3)
    response = responses.create(model="m", input="Hi", max_output_tokens=4)
    assert (response.status, response.output_text) == ("incomplete", "One,")
    assert messages.create(model="m", max_tokens=4, messages=CHAT).stop_reason == "max_tokens"
    found = messages.create(model="m", max_tokens=99, messages=CHAT, stop_sequences=["x", " two"])
    assert (found.stop_reason, found.stop_sequence) == ("stop_sequence", " two")


def test_a_last_message_of_the_assistants_is_continued(post, messages, writes):
    writes("three", "three")
    begun = [*CHAT, {"role": "assistant", "content": "One, two, "}]
    messages.create(model="m", max_tokens=9, messages=begun)
    post("/v1/chat/completions", messages=begun, continue_final_message=True)
    assert [prompt.endswith("assistant: One, two, ") for prompt in writes.prompts] == [True] * 2


def test_earlier_responses_and_items_are_kept_within_a_bound(responses, writes, monkeypatch):
    writes("Paris.", "Rome.", "Oslo.", "Bern.", "Riga.")
    first = responses.create(model="m", input="France?", instructions="Be brief.")
    second = responses.create(model="m", input="Italy?", previous_response_id=first.id)
    assert "France?" in writes.prompts[1] and "Paris." in writes.prompts[1]
    assert "Be brief." not in writes.prompts[1]
    responses.create(
        model="m", input=[*CHAT, {"type": "item_reference", "id": second.output[0].id}]
    )
    assert "Rome." in writes.prompts[2] and "Paris." not in writes.prompts[2]
    unstored = responses.create(model="m", input="Hi", store=False)
    monkeypatch.setattr(store, "LARGEST_STORE", 1000)
    responses.create(model="m", input="Hi")
    for gone in (unstored, first):
        with pytest.raises(openai.NotFoundError) as refusal:
            responses.create(model="m", input="Hi", previous_response_id=gone.id)
        assert refusal.value.param == "previous_response_id"


SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = [{"role": "user", "content": [{"type": "input_image"}]}]


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"input": IMAGE}, "input[0].content[0]"),
        ({"input": [{"type": "compaction_trigger"}]}, "input[0].type"),
        ({"input": []}, "input"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice"),
    ],
)
def test_what_responses_lacks_is_named(post, change, param):
    response = post("/v1/responses", **{"input": "Hi"} | change)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "is hosted"),
        ({"messages": IMAGE}, "messages[0].content[0] is a part of type 'image'"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": [{"role": "user", "content": "a" * 5000}]}, "prompt is too long: 50"),
    ],
)
def test_what_messages_lacks_is_named(anthropic, messages, change, named):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        messages.create(**{"model": "m", "max_tokens": 5, "messages": CHAT} | change)
    assert refusal.value.body["type"] == "error" and named in refusal.value.body["error"]["message"]


def test_a_wrong_key_gets_anthropics_error(anthropic, url):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        anthropic.Anthropic(base_url=url, api_key="no").messages.count_tokens(
            model="m", messages=CHAT
        )
    assert refusal.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("length", [5000, 300_000, 3_000_000])
@pytest.mark.parametrize(
    ("path", "field"),
    [("responses", "input"), ("chat/completions", "messages"), ("completions", "prompt")],
)
def test_an_overflow_has_the_code_by_which_agents_know_it(post, path, field, length):
    text = "<" * min(length, 300_000) + "a" * max(0, length - 300_000)
    given = [{"role": "user", "content": text}] if field == "messages" else text
    error = post(f"/v1/{path}", **{field: given}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", field)
    assert "maximum context length is 4096" in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        ("chat/completions", {"messages": CHAT, "max_tokens": 1}, ": keep-alive"),
        ("messages", {"messages": CHAT, "max_tokens": 1}, "event: ping"),
        ("responses", {"input": "Hi", "max_output_tokens": 1}, "event: response.in_progress"),
    ],
)
def test_a_stream_shows_that_it_is_alive_while_it_waits(
    engine, post, monkeypatch, path, body, sign
):
    monkeypatch.setattr(streaming, "KEEP_ALIVE", 0.01)
    forward = runner_of(engine).forward
    monkeypatch.setattr(runner_of(engine), "forward", lambda f: time.sleep(0.3) or forward(f))
    assert post(f"/v1/{path}", **body, stream=True).text.count(sign) >= 2


def test_a_chat_reaches_the_model_alike_from_every_front_end(anthropic, marked, monkeypatch):
    refusal = (
        "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('No') }}{% endfor %}"
    )
    engine = Engine(Model(marked, chat_template=refusal + scripted.template()), threads=1)
    roles = ["system", "system", "user", "assistant", "system", "user"]
    chat = [{"role": role, "content": f"text {number}"} for number, role in enumerate(roles)]
    script = scripted.Script(engine, monkeypatch)
    engine.generate(chat, Sampling(max_tokens=1))
    with scripted.served_here(engine) as url:
        ours = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame")
        ours.chat.completions.create(model="m", messages=chat, max_tokens=1)
        ours.responses.create(model="m", input=chat, max_output_tokens=1)
        theirs = anthropic.Anthropic(base_url=url, api_key="sesame")
        theirs.messages.create(model="m", messages=chat, max_tokens=1)
    assert script.prompts == [script.prompts[0]] * 4
    assert all(message["content"] in script.prompts[0] for message in chat)


def test_a_stream_shows_that_it_is_alive_while_its_model_loads(anthropic, marked, monkeypatch):
    def slowly(load):
        return lambda: time.sleep(0.2) or load()

    monkeypatch.setattr(streaming, "KEEP_ALIVE", 0.01)
    entries = [Entry([name], slowly(lambda: Engine(marked, threads=1))) for name in "abc"]
    entries += [Entry([name], slowly(lambda: Engine(marked / "lost"))) for name in "xyz"]
    with scripted.served_here(Models(entries, 10**9)) as url:
        ours = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0)
        theirs = anthropic.Anthropic(base_url=url, api_key="sesame", max_retries=0)
        chat = {"messages": CHAT, "max_tokens": 2, "stream": True}
        with ours.chat.completions.with_streaming_response.create(model="a", **chat) as raw:
            lines = list(filter(None, raw.iter_lines()))
        assert lines[:2] == [": keep-alive"] * 2 and lines[-1] == "data: [DONE]"
        asks = [
            lambda model: theirs.messages.create(model=model, **chat),
            lambda model: ours.responses.create(
                model=model, input="Hi", max_output_tokens=2, stream=True
            ),
            lambda model: ours.chat.completions.create(model=model, **chat),
        ]
        assert next(iter(asks[0]("b"))).type == "message_start"
        assert next(iter(asks[1]("c"))).type == "response.created"
        for ask, model in zip(asks, "xyz", strict=True):
            with pytest.raises((openai.APIError, anthropic.APIError), match="could not be loaded"):
                list(ask(model))
    assert [entry.users for entry in entries] == [0] * 6


def test_an_error_names_the_field_as_its_api_does(post):
    schema = {"type": "json_schema", "schema": {"type": "text"}}
    error = post("/v1/responses", input="Hi", text={"format": schema}).json()["error"]
    assert error["param"] == "text.format" and "response_format" not in error["message"]
    error = post("/v1/messages", messages=CHAT, output_config={"format": schema}).json()["error"]
    assert error["message"].startswith("output_config.format")
    prediction = {"type": "content", "content": "a" * 900_000}
    error = post("/v1/chat/completions", messages=CHAT, prediction=prediction).json()["error"]
    assert (error["param"], error["code"]) == ("prediction", None)

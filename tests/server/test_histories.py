"""What conversations come to hold, and the fields that other engines' clients send."""

import base64

import openai
import pytest

from outrider import Sampling
from tests.server.test_agents import CHAT, events_of
from tests.server.test_fields import said
from tests.server.test_tools import COMPLETIONS, MESSAGES, RESPONSES

_DATA = base64.b64encode("Low tide é".encode()).decode()
_PNG = {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}
IMAGES = {
    COMPLETIONS: {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,iVBORw0KGgo="},
    MESSAGES: {"type": "image", "source": _PNG},
}
LATER = [{"role": "assistant", "content": "No."}, *CHAT]


@pytest.fixture
def ask(post, writes):
    def ask(path, chat, **body):
        body |= (
            {"input": chat, "max_output_tokens": 1}
            if path == RESPONSES
            else {"messages": chat, "max_tokens": 1}
        )
        return post(path, **body)

    return ask


@pytest.mark.parametrize("path", IMAGES)
def test_an_image_is_refused_in_the_newest_question_and_is_a_line_before_it(ask, writes, path):
    shown = {"role": "user", "content": [{"type": "text", "text": "Look."}, IMAGES[path]]}
    refusal = ask(path, [*CHAT, *LATER[:1], shown])
    assert refusal.status_code == 400 and "[2].content[1] is a part of type" in refusal.text
    assert ask(path, [shown, *LATER]).status_code == 200
    assert "Look.\n[The image here was left out" in writes.prompts[0]


def test_an_image_in_a_tools_result_is_a_line(ask, writes):
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGES[MESSAGES]]}
    ask(
        MESSAGES,
        [*CHAT, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}],
    )
    made = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    ask(
        RESPONSES,
        [
            *CHAT,
            made,
            {"type": "function_call_output", "call_id": "a", "output": [IMAGES[RESPONSES]]},
        ],
    )
    assert len(writes.prompts) == 2 and len(set(writes.prompts)) == 1
    assert "tool: [The image here was left out" in writes.prompts[0]


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (MESSAGES, {"type": "document", "source": {"type": "text", "data": "Low tide é"}}),
        (MESSAGES, {"type": "document", "source": {"type": "content", "content": "Low tide é"}}),
        (MESSAGES, {"type": "document", "source": {"media_type": "text/plain", "data": _DATA}}),
        (MESSAGES, {"type": "search_result", "content": [{"type": "text", "text": "Low tide é"}]}),
        (
            MESSAGES,
            {
                "type": "tool_result",
                "content": [{"type": "tool_reference", "tool_name": "Low tide é"}],
            },
        ),
        (RESPONSES, {"type": "input_file", "file_data": f"data:text/csv;base64,{_DATA}"}),
        (COMPLETIONS, {"type": "file", "file": {"filename": "Makefile", "file_data": _DATA}}),
    ],
)
def test_what_can_be_written_as_text_is(ask, writes, path, part):
    assert ask(path, [{"role": "user", "content": [part]}]).status_code == 200
    assert "Low tide é" in writes.prompts[0]


def test_a_history_from_a_server_with_hosted_tools_goes_on(ask, writes):
    found = [{"type": "web_search_result", "title": "Tides", "encrypted_content": "secret"}]
    blocks = [
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "Cork"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": found},
        {"type": "code_execution_tool_result", "content": {"stdout": "14:35"}},
        {"type": "redacted_thinking", "data": "secret"},
    ]
    ask(MESSAGES, [*CHAT, {"role": "assistant", "content": blocks}, *CHAT])
    items = [
        {"type": "web_search_call", "id": "secret", "action": {"query": "Cork Tides"}},
        {"type": "image_generation_call", "result": "secret" * 999},
        {"type": "compaction", "encrypted_content": "secret"},
        {"type": "of_next_year", "note": "14:35"},
    ]
    ask(RESPONSES, [*CHAT, *items, *CHAT])
    assert len(writes.prompts) == 2
    for prompt in writes.prompts:
        assert all(text in prompt for text in ("Cork", "Tides", "14:35")) and "secret" not in prompt


def test_two_answers_in_a_row_reach_the_model_alike_from_every_api(ask, writes):
    for path in IMAGES:
        ask(path, [LATER[0], *CHAT, LATER[0], *LATER])
    assert writes.prompts == [writes.prompts[0]] * 3


def test_other_engines_fields_are_honoured_or_change_nothing(engine, post):
    sampling = Sampling(repetition_penalty=9, repetition_window=4, max_tokens=30)
    expected = engine.generate(CHAT, sampling).content
    assert expected != engine.generate(CHAT, Sampling(repetition_penalty=9, max_tokens=30)).content
    options = {"temperature": 0, "repeat_penalty": 9, "repeat_last_n": 4, "num_ctx": 8192}
    off = {"mirostat": 0, "mirostat_tau": 5.0, "typical_p": 1, "skip_special_tokens": True}
    for body in (
        {"n_predict": 30} | options | off,
        {"options": {"num_predict": 30} | options | off},
    ):
        assert said(post(COMPLETIONS, messages=CHAT, **body)) == expected


@pytest.mark.parametrize("path", IMAGES)
@pytest.mark.parametrize("field", [{"mirostat": 2}, {"typical_p": 0.9}, {"grammar": "root ::= a"}])
def test_a_field_that_would_change_the_answer_is_refused_by_name(ask, path, field):
    refusal = ask(path, CHAT, **field)
    assert refusal.status_code == 400 and f"{min(field)} is not supported" in refusal.text


@pytest.mark.parametrize(
    ("fields", "content", "reasoning"),
    [
        ({"reasoning_format": "deepseek", "thinking": {"type": "enabled"}}, "Yes.", "Hm."),
        ({"reasoning_format": "none"}, "<think>\nHm.\n</think>\n\nYes.", None),
        ({"include_reasoning": False}, "Yes.", None),
        ({"skip_special_tokens": False}, "Yes<|other|>.", "Hm."),
    ],
)
def test_reasoning_and_special_tokens_come_back_as_asked(post, writes, fields, content, reasoning):
    writes("<think>Hm.</think>Yes<|other|>.")
    message = post(COMPLETIONS, messages=CHAT, **fields).json()["choices"][0]["message"]
    assert (message["content"], message.get("reasoning_content")) == (content, reasoning)


@pytest.mark.parametrize("path", [COMPLETIONS, MESSAGES])
def test_a_budget_of_thinking_is_kept(post, writes, path):
    writes("<think>One, two")
    thinking = {"type": "enabled", "budget_tokens": 3}
    text = post(path, messages=CHAT, thinking=thinking, max_tokens=9).text
    assert '"One"' in text and '" two"' not in text and '"two"' in text


@pytest.fixture(scope="module")
def responses(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0).responses


def test_truncation_drops_the_oldest_turns_but_no_instruction_or_question(responses, writes):
    made = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    items = [{"role": "user", "content": "Old."}, *LATER[:1], {"role": "user", "content": "New?"}]
    for number in range(9):
        items += [
            made,
            {"type": "function_call_output", "call_id": "a", "output": f"#{number}" * 400},
        ]
    body = {"model": "m", "input": items, "instructions": "Be brief.", "max_output_tokens": 1}
    with pytest.raises(openai.BadRequestError, match="maximum context"):
        responses.create(**body)
    assert responses.create(**body, truncation="auto").truncation == "auto"
    (prompt,) = writes.prompts
    del body["max_output_tokens"]
    assert responses.input_tokens.count(**body, truncation="auto").input_tokens < 4096
    assert [text in prompt for text in ("brief", "Old.", "New?", "#0", "#7", "#8")] == [
        1,
        0,
        1,
        0,
        1,
        1,
    ]
    assert prompt.count('"name": "f"') == prompt.count("tool: ")


def test_logprobs_are_those_of_the_texts_own_tokens(responses, post, writes):
    writes(*["<think>think</think>think <é"] * 2)
    body = {"input": "Hi", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    (part,) = responses.create(model="m", **body).output[1].content
    assert bytes(byte for each in part.logprobs for byte in each.bytes).decode() == part.text
    assert part.text == "think <é" and {len(each.top_logprobs) for each in part.logprobs} == {2}
    events = events_of(post(RESPONSES, **body, stream=True))
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [each["logprob"] for d in deltas for each in d["logprobs"]] == [
        each.logprob for each in part.logprobs
    ]


def test_a_stored_response_is_read_counted_and_deleted(responses, url, writes):
    writes("Paris.")
    made = responses.create(model="m", input="France?", user="a")
    assert responses.retrieve(made.id) == made
    assert (
        responses.input_tokens.count(model="m", input="France?").input_tokens
        == made.usage.input_tokens
    )
    responses.delete(made.id)
    reference = [{"type": "item_reference", "id": made.output[0].id}]
    for gone in (responses.retrieve, responses.delete, lambda _: responses.create(input=reference)):
        with pytest.raises(openai.NotFoundError):
            gone(made.id)

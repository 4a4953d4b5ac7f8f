import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import Engine, Model
from outrider.server.fields import ChatFields
from outrider.server.requests import RequestParser
from outrider.server.responses import ResponseWriter
from outrider.server.splitting import Call, Splitter
from outrider.server.tools import CallForm, call_form
from tests import tiny

ARGUMENTS = '{"x": "</tool_call>"}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
ANSWERS = [  # the form, the text, and its reasoning, content and number of calls
    (None, "<think>\nHm, a <b>.\n</think>\n\nYes. ", "Hm, a <b>.", "Yes. ", 0),
    (None, " <thin air>", "", " <thin air>", 0),
    (CallForm.HERMES, "So:" + f"\n<tool_call>\n{CALL}\n</tool_call>" * 2, "", "So:", 2),
    (CallForm.HERMES, f"<think>a</think><tool_call>{CALL}", "a", "", 1),
    (CallForm.HERMES, "a <tool_call>{]</tool_call> b <tool", "", None, 0),
    (CallForm.SMOLLM2, f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", "", 2),
    (CallForm.SMOLLM2, '<tool_call>[{"name": "unknown"}]</tool_call>', "", None, 0),
    (CallForm.LLAMA3, f'{{"name": "f", "parameters": {ARGUMENTS}}}', "", "", 1),
    (CallForm.LLAMA3, '{"answer": 4}', "", None, 0),
]
TOLD = (
    "{% if tools %}{{ tools | tojson }} Write FORM {% endif %}{{ 'x' * (dots or 0) }}"
    + tiny.TEMPLATE
)
TEMPLATES = {
    CallForm.HERMES: TOLD.replace("FORM", "<tool_call>"),
    CallForm.LLAMA3: TOLD.replace("FORM", '{"name": function name, "parameters": ...}'),
    CallForm.SMOLLM2: tiny.TEMPLATE,
}
SCHEMA = {
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}


def answer(engine, **fields):
    given = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "seed": 0} | fields
    api_request = RequestParser(engine, ["m"]).parse(ChatFields.model_validate(given))
    choices = api_request.start(engine)
    return ResponseWriter(engine, api_request, choices).whole(
        [list(choice.stream) for choice in choices]
    )


@pytest.mark.parametrize(("form", "text", "reasoning", "content", "calls"), ANSWERS)
@given(cuts=st.sets(st.integers(0, 150)))
def test_an_answer_splits_the_same_however_it_is_chunked(
    form, text, reasoning, content, calls, cuts
):
    splitter, ends = Splitter(may_think=True, form=form, names={"f"}), [*sorted(cuts), None]
    splits = [splitter.add(text[a:b], b is None) for a, b in zip([0, *ends], ends, strict=False)]
    assert "".join(split.reasoning for split in splits) == reasoning
    assert "".join(split.content for split in splits) == (text if content is None else content)
    assert [call for split in splits for call in split.calls] == [Call("f", ARGUMENTS)] * calls


@pytest.mark.parametrize("form", CallForm)
def test_each_form_is_recognised_and_held_to(roomy, form):
    engine = Engine(Model(roomy, chat_template=TEMPLATES[form]))
    assert call_form(engine) is form
    for choice in answer(engine, tools=[TOOL], tool_choice="required", n=4)["choices"]:
        arguments = [
            json.loads(c["function"]["arguments"]) for c in choice["message"]["tool_calls"]
        ]
        assert all(each in ({"on": True}, {"on": False}) for each in arguments)
    free = answer(engine, tools=[TOOL], max_tokens=20)
    assert free["choices"][0]["message"]["content"]
    unaware = answer(engine, tools=[TOOL], tool_choice="none", max_tokens=1)
    assert unaware["usage"]["prompt_tokens"] < free["usage"]["prompt_tokens"] - 50


def test_a_templates_switch_opens_a_thought(roomy):
    engine = Engine(Model(roomy, chat_template=tiny.TEMPLATE + "{{ '<think>' if deep else '' }}"))
    for deep in (True, False):
        reply = answer(engine, chat_template_kwargs={"deep": deep}, max_tokens=9)
        message = reply["choices"][0]["message"]
        assert ("reasoning_content" in message, bool(message["content"])) == (deep, not deep)

"""Any chat reaches the prompt whole, on templates with the habits that real ones have."""

import re

import pytest

from outrider import Engine, OutriderError, Sampling
from tests import histories

_TOOLS = "{{ tools | tojson if tools }}{{ '<tool_call>' if tools }}"
_CALLS = "{{ m.tool_calls | tojson if m.tool_calls }}"
_WHOLE = "{{ m.role }}: {{ m.content }}" + _CALLS


def template(each=_WHOLE, refusing="false", tools=_TOOLS, among="messages"):
    refusal = f"{{{{ raise_exception('No.') if {refusing} }}}}"
    return f"{tools}{{% for m in {among} %}}{refusal}{each}\n{{% endfor %}}"


HABITS = {
    "refuses a later system message": template(refusing="m.role == 'system' and not loop.first"),
    "drops a later system message": template(
        among="messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list"
    ),
    "refuses any system message": template(refusing="m.role == 'system'"),
    "wants turns": template(refusing="not loop.first and m.role == loop.previtem.role != 'tool'"),
    "wants the user first": template(refusing="loop.first and m.role in ('assistant', 'tool')"),
    "wants a question": template(refusing="'user' not in messages | map(attribute='role')"),
    "shows one call": template("{{ m.content }}{{ m.tool_calls[0] | tojson if m.tool_calls }}"),
    "refuses two calls": template(refusing="m.tool_calls and m.tool_calls[1:]"),
    "drops text before calls": template(
        "{{ m.tool_calls | tojson if m.tool_calls else m.content }}"
    ),
    "refuses an empty answer": template(
        refusing="not (m.content or m.tool_calls) and m.role != 'user'"
    ),
    "refuses a tag": template(refusing="'<|channel|>' in m.content"),
    "drops calls": template("{{ m.content }}"),
    "drops results": template(f"{{% if m.role != 'tool' %}}{_WHOLE}{{% endif %}}"),
    "drops tools": template(tools=""),
    "fails without tools": template(tools="{% for t in tools %}{{ t }} <tool_call>{% endfor %}"),
    "wants short ids": template(refusing="m.role == 'tool' and m.tool_call_id | length != 9"),
    "wants reasoning": template(
        refusing="m.role == 'assistant' and m.reasoning_content is undefined"
    ),
    "refuses what no sample has": template(refusing="loop.index > 5 and m.role == 'tool'"),
}


@pytest.mark.parametrize("habit", HABITS)
def test_every_messages_text_reaches_the_prompt(habit):
    assert histories.lost(HABITS[habit], range(60)) == {}


def test_a_template_that_takes_anything_is_given_the_chat_as_it_is():
    render, _ = histories.renderer(template())
    for seed in range(30):
        chat = histories.history(seed)
        roles = [message["role"].replace("developer", "system") for message in chat]
        assert re.findall(r"(system|user|assistant|tool): ", render(chat, histories.TOOLS)) == roles


@pytest.mark.parametrize(("habit", "order"), [("shows one call", "AaBb"), ("drops tools", "ABab")])
def test_each_of_several_calls_keeps_its_own_result(habit, order):
    calls = [{"id": id, "function": {"name": "f", "arguments": {"port": id}}} for id in "AB"]
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": calls}]
    chat += [{"role": "tool", "tool_call_id": id, "content": f"for {id.lower()}"} for id in "BA"]
    text = histories.renderer(HABITS[habit])[0](chat, histories.TOOLS)
    assert "".join(re.findall(r'(?:"port": "|for )(\w)\b', text)) == order


def test_a_later_turn_begins_as_the_turn_before_it_did():
    for habit, source in HABITS.items():
        render, chat = histories.renderer(source)[0], histories.WITH_A_CALL
        assert render(chat, histories.TOOLS).startswith(render(chat[:3], histories.TOOLS)), habit


def test_an_image_is_refused_only_in_the_question_that_is_being_asked(plain):
    picture = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Look."}]}
    later = [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}]
    assert "[The image here was left out" in plain.render([picture, *later])
    assert "Look." in plain.render([picture, later[1]])
    with pytest.raises(OutriderError, match="Message 3 has a part of type 'image'"):
        plain.render([*reversed(later), picture])


def test_a_long_chat_loses_its_oldest_turns_in_steps_that_keep_the_cache(marked):
    engine = Engine(marked, max_context=500, drafters="none")
    chat, reused = [{"role": "system", "content": "Be brief."}], []
    for turn in range(40):
        chat.append({"role": "user", "content": f"Question {turn}"})
        metrics = engine.generate(chat, Sampling(max_tokens=1), truncation="auto").metrics
        reused.append(metrics.cached_tokens > metrics.prompt_tokens / 2)
        chat.append({"role": "assistant", "content": f"Answer {turn}"})
    assert sum(reused[20:]) > 8 and not all(reused[20:])
    with pytest.raises(OutriderError, match="holds 500"):
        engine.generate(chat)

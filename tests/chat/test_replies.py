"""Thinking and tool calls in every family's form."""

import functools
import json
from typing import NamedTuple

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_parsing import parse_response

from outrider import Engine, Model, OutriderError, Sampling
from outrider.chat.replies import response_template
from outrider.chat.replies.forms import CALL_FORMS, THINK_TAGS, THINKING
from outrider.chat.replies.parts import Phase, calls_in, merged, text_of
from outrider.chat.replies.reader import ReplyReader
from outrider.chat.replies.tools import Tools
from outrider.chat.replies.varying import usual
from outrider.chat.replies.writing import written
from tests import scripted, tiny
from tests.sweeps import quick_and_full

CHAT = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"port": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["port"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("tide", "tide_table")
]
FUNCTIONS = Tools.checked(TOOLS, "auto", True).callable
CALLS = [("tide", {"port": "Cork", "days": 2}), ("tide_table", {"port": "2"})]


class Family(NamedTuple):
    told: str  # what its template says of calls
    text: str  # a thought, maybe some content, and CALLS
    thinks: str = "<think>"


_THOUGHT = "<think>\nHm.\n</think>\n\n"
_OBJECTS = [json.dumps({"name": name, "arguments": given}) for name, given in CALLS]
FAMILIES = {
    "hermes": Family(
        "<tool_call>",
        f"{_THOUGHT}So:" + "".join(f"\n<tool_call>\n{o}\n</tool_call>" for o in _OBJECTS),
    ),
    "qwen3.5": Family(
        "<tool_call>\n<function=",
        f"{_THOUGHT}So:\n\n<tool_call>\n<function=tide>\n<parameter=days>\n2\n</parameter>\n"
        "<parameter=port>\nCork\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n"
        "<function=tide_table>\n<parameter=port>\n2\n</parameter>\n</function>\n</tool_call>",
    ),
    "gemma4": Family(
        "<|tool_call>call:",
        '<|channel>thought\nHm.\n<channel|>So:<|tool_call>call:tide{days:2,port:<|"|>Cork<|"|>}'
        '<tool_call|><|tool_call>call:tide_table{port:<|"|>2<|"|>}<tool_call|>',
        "<|channel>thought",
    ),
    "mistral": Family(
        "[TOOL_CALLS]a_probe[ARGS]",
        '[THINK]Hm.[/THINK]So:[TOOL_CALLS]tide[ARGS]{"port": "Cork", "days": 2}'
        '[TOOL_CALLS]tide_table[ARGS]{"port": "2"}',
        "[THINK]",
    ),
    "mistral3.2": Family(
        "[TOOL_CALLS]a_probe[CALL_ID]",
        '[THINK]Hm.[/THINK]So:[TOOL_CALLS]tide[CALL_ID]a1B2c3D4e[ARGS]{"port": "Cork", "days": 2}'
        '[TOOL_CALLS]tide_table[ARGS]{"port": "2"}',
        "[THINK]",
    ),
    "nemo": Family(
        '[TOOL_CALLS][{"name"',
        f'{_THOUGHT}So:[TOOL_CALLS][{_OBJECTS[0][:-1]}, "id": "a1B2c3D4e"}}, {_OBJECTS[1]}]',
    ),
    "glm": Family(
        "</arg_key><arg_value>",
        "<think>Hm.</think>So:<tool_call>tide<arg_key>port</arg_key><arg_value>Cork</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"
        "<tool_call>tide_table<arg_key>port</arg_key><arg_value>2</arg_value></tool_call>",
    ),
    "glm4.5": Family(
        "</arg_key>\n<arg_value>",
        f"{_THOUGHT}So:\n<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Cork</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    ),
    "lfm": Family(
        "<|tool_call_start|>",
        f"{_THOUGHT}So:<|tool_call_start|>[tide(port=\"Cork\", days=2), tide_table(port='2')]"
        "<|tool_call_end|>",
    ),
    "gpt-oss": Family(
        " to=functions.",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.tide <|constrain|>json<|message|>{"port": "Cork", "days": 2}',
        "<|channel|>analysis<|message|>",
    ),
    "muse": Family(
        "<atem:invoke",
        " to=self<|message|>Hm.<|eom|><|start|>assistant to=tide<|message|><atem:function_calls>\n"
        '<atem:invoke name="tide">\n<atem:parameter name="port">Cork</atem:parameter>\n'
        '<atem:parameter name="days">2</atem:parameter>\n</atem:invoke>\n</atem:function_calls>',
        " to=self<|message|>",
    ),
    "llama3": Family(
        '{"name": function name',
        f'{_THOUGHT[:-2]}{{"name": "tide", "parameters": {{"port": "Cork", "days": 2}}}}',
    ),
    "list": Family("", f"{_THOUGHT}So:<tool_call>[{', '.join(_OBJECTS)}]</tool_call>"),
}


def thinking_of(family):
    return next(form for form in THINKING if form.open.startswith(FAMILIES[family].thinks))


def read(text, thinking, form, cuts=(), functions=FUNCTIONS):
    reader, ends = ReplyReader(thinking, Phase.MAY_THINK, form, functions), [*sorted(cuts), None]
    pieces = [reader.add(text[a:b]) for a, b in zip([0, *ends], ends, strict=False)]
    return merged(part for piece in [*pieces, reader.end()] for part in piece)


def parsed(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]


def assert_is_the_familys_reply(family, reasoning, content, calls):
    text = FAMILIES[family].text
    assert (reasoning, content) == ("Hm.", "So:" * ("So:" in text))
    assert parsed(calls) == CALLS[: 1 + ("tide_table" in text)]


def split(parts):
    return text_of(parts, "reasoning"), text_of(parts, "content"), calls_in(parts)


@functools.cache
def engine_of(marked, family):
    template = scripted.template(FAMILIES[family].told, FAMILIES[family].thinks)
    return Engine(Model(marked, chat_template=template), threads=1, draft_tokens=4)


def test_every_form_has_an_example():
    assert FAMILIES.keys() == CALL_FORMS.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_is_read_the_same_wherever_it_is_cut(family):
    text, forms = FAMILIES[family].text, (thinking_of(family), CALL_FORMS[family])
    assert_is_the_familys_reply(family, *split(whole := read(text, *forms)))
    for cuts in (range(len(text)), *([cut] for cut in range(len(text)))):
        assert read(text, *forms, cuts) == whole


@given(st.sampled_from(sorted(FAMILIES)), st.data())
def test_a_damaged_reply_is_read_the_same_wherever_it_is_cut(family, data):
    text, forms = FAMILIES[family].text, (thinking_of(family), CALL_FORMS[family])
    places = st.integers(0, len(text))
    for _ in range(3):
        text = text[: data.draw(places)] + text[data.draw(places) :]
        assert read(text, *forms, range(len(text))) == read(text, *forms)


_WORDS = st.text(st.sampled_from("ab \n\t\"'\\{}[](),:=é🙂<"), max_size=12)
_VALUES = st.recursive(
    _WORDS | st.booleans() | st.none() | st.integers() | st.floats(-1e9, 1e9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=5,
)


@pytest.mark.parametrize("family", FAMILIES)
@quick_and_full("examples", 10, 40)
def test_any_arguments_come_back_as_they_were_written(family, examples):
    @settings(max_examples=examples)
    @given(_WORDS, st.lists(_VALUES, max_size=3))
    def check(port, days):
        form, arguments = CALL_FORMS[family], {"port": port, "days": days}
        text = written(form, [{"name": "tide", "arguments": arguments}])
        assert parsed(calls_in(read(text, None, form, range(len(text))))) == [("tide", arguments)]

    check()


@pytest.mark.parametrize(
    ("family", "model_type"), [("hermes", "qwen3"), ("qwen3.5", "qwen3_5"), ("gemma4", "gemma4")]
)
def test_a_reply_is_read_as_transformers_reads_it_by_our_table_or_its_template(family, model_type):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS  # slow to import

    (template,) = (t for types, t in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types)
    text = FAMILIES[family].text
    theirs = parse_response(text, template, prefix="", tools=TOOLS)
    calls = [(c["function"]["name"], c["function"]["arguments"]) for c in theirs["tool_calls"]]
    described = response_template.thinking_in(template), response_template.call_form_in(template)
    for forms in ((thinking_of(family), CALL_FORMS[family]), described):
        reasoning, content, ours = split(read(text, *forms))
        assert (reasoning, content) == (theirs["reasoning_content"], theirs["content"])
        assert parsed(ours) == calls


@pytest.mark.parametrize(
    "text", [" <thin air>", "a <tool_call>{]</tool_call> b <tool", '<tool_call>{"name": "other"}']
)
def test_what_begins_no_call_of_a_tool_stays_content(text):
    assert read(text, THINK_TAGS, CALL_FORMS["hermes"], range(len(text))) == [("content", text)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_of_the_family_may_write_its_reply_and_the_arguments_stream(
    marked, family, monkeypatch
):
    engine = engine_of(marked, family)
    scripted.Script(engine, monkeypatch)(FAMILIES[family].text)
    chunks = list(stream := engine.stream(CHAT, Sampling(max_tokens=600), tools=TOOLS))
    result = stream.result()
    assert_is_the_familys_reply(family, result.reasoning, result.content, result.tool_calls)
    assert result.text == result.content and result.finish_reason == "stop"
    assert sum(part.kind == "arguments" for chunk in chunks for part in chunk.parts) > 2
    assert result.metrics.drafters["grammar"].accepted > 0


NESTED = {
    "type": "object",
    "properties": {
        "on": {"type": "boolean"},
        "unit": {"$ref": "#/$defs/Unit"},
        "sizes": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2},
        "where": {"type": "object", "properties": {"x": {"const": 3}}, "required": ["x"]}
        | {"additionalProperties": False},
    },
    "required": ["on", "unit", "where"],
    "additionalProperties": False,
    "$defs": {"Unit": {"enum": ["m", "ft"]}},
}


@pytest.mark.sweep("families")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(2))
def test_a_required_call_fits_its_tool_whatever_the_model_would_write(marked, family, seed):
    engine, tool = (
        engine_of(marked, family),
        {"function": {"name": "f", "parameters": NESTED, "strict": True}},
    )
    begun = [*CHAT, {"role": "assistant", "content": ""}]
    result = engine.generate(
        begun,
        Sampling(temperature=3, seed=seed, max_tokens=500),
        chat_template_kwargs={"continue_final_message": True},  # so that it does not think
        tools=[*TOOLS, tool],
        tool_choice=tool,
    )
    ((name, arguments),) = parsed(result.tool_calls)
    jsonschema.validate(arguments | {"sizes": arguments.get("sizes", [])[:2]}, NESTED)
    assert name == "f" and not result.content


@pytest.mark.parametrize("family", ["hermes", "gemma4", "gpt-oss"])
def test_a_model_may_think_before_a_schema_and_the_text_is_still_json(marked, family, monkeypatch):
    engine, form = engine_of(marked, family), thinking_of(family)
    scripted.Script(engine, monkeypatch)(
        f'{form.open}Hm.{form.close}{usual(form.answer)}{{"port": "a"}}'
    )
    result = engine.generate(CHAT, Sampling(response_format=SCHEMA, max_tokens=99))
    assert (result.reasoning, json.loads(result.text)) == ("Hm.", {"port": "a"})


def test_a_thought_that_the_prompt_opened_is_closed_before_a_required_call(marked, monkeypatch):
    engine = Engine(Model(marked, chat_template=scripted.template(opening="<think>\n")))
    call = f"<tool_call>\n{_OBJECTS[0]}\n</tool_call>"
    scripted.Script(engine, monkeypatch)(f"No <tool_call> yet.\n</think>\n\n{call}")
    result = engine.generate(CHAT, tools=TOOLS, tool_choice="required")
    assert (result.reasoning, parsed(result.tool_calls)) == ("No <tool_call> yet.", CALLS[:1])


def test_any_familys_thinking_stands_between_think_tags_in_the_text(marked, monkeypatch):
    engine, form = engine_of(marked, "gpt-oss"), thinking_of("gpt-oss")
    scripted.Script(engine, monkeypatch)(f"{form.open}Hm.{form.close}{usual(form.answer)}Yes.")
    result = engine.generate(CHAT)
    assert (result.text, result.content) == ("<think>\nHm.\n</think>\n\nYes.", "Yes.")


@pytest.mark.sweep("families")
@pytest.mark.parametrize("family", FAMILIES)
def test_no_call_can_be_written_where_the_choice_is_none(marked, family, monkeypatch):
    engine, form = engine_of(marked, family), CALL_FORMS[family]
    scripted.Script(engine, monkeypatch)(FAMILIES[family].text)
    result = engine.generate(CHAT, Sampling(max_tokens=60), tools=TOOLS, tool_choice="none")
    assert result.content and not result.tool_calls
    mark = '{"name"' if form.only_at_start else form.trigger
    assert not mark or mark not in result.content


@pytest.mark.parametrize("family", ["hermes", "qwen3.5", "gemma4", "lfm"])
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"$ref": "#/nowhere"}}},
        {"properties": {"a": {"type": "text"}, "b": 3}, "required": "a"},
        {"type": "object", "additionalProperties": {"type": "string"}},
        {"$ref": "#"},
    ],
)
def test_a_loose_schema_is_taken(marked, family, schema):
    tools = [{"function": {"name": "f", "parameters": schema}}]
    assert engine_of(marked, family).generate(CHAT, Sampling(max_tokens=3), tools=tools).tokens


def test_a_strict_schema_that_cannot_be_held_is_refused_by_its_tools_name(marked):
    tool = {"name": "f", "parameters": {"$ref": "#"}, "strict": True}
    with pytest.raises(OutriderError, match=r"schema of f .* leads only back to itself"):
        engine_of(marked, "hermes").generate(CHAT, tools=[{"function": tool}])


HISTORY = [
    {"role": "system", "content": "Be brief."},
    *CHAT,
    {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": '{"a": 1}'}}]},
    {"role": "tool", "content": "High at noon."},
]


def test_past_calls_reach_a_model_whose_template_leaves_them_out(marked):
    """SmolLM3's does."""
    template = scripted.template().replace("m.tool_calls | tojson if m.tool_calls", "''")
    text = Engine(Model(marked, chat_template=template)).render(HISTORY, tools=TOOLS)
    assert '<tool_call>\n{"name": "tide", "arguments": {"a": 1}}\n</tool_call>' in text
    assert "tool: High at noon." in text


def test_tools_reach_a_template_that_has_no_system_role(target):
    refusing = "{{ raise_exception('No system.') if messages[0].role == 'system' }}"
    engine = Engine(Model(target, chat_template=refusing + tiny.TEMPLATE))
    text = engine.render(HISTORY, tools=TOOLS)
    assert all(each in text for each in ("Be brief.", "tide_table", "High at noon.", '"a": 1'))


def test_a_family_that_we_lack_is_read_by_its_response_template(marked, tmp_path, monkeypatch):
    fields = {"thinking": {"open": "<muse>", "close": "</muse>"}}
    fields["tool_calls"] = {"open_pattern": r"<use>\s*(?P<name>\w+)", "close": "</use>"}
    fields["tool_calls"]["content"] = "json"
    folder = scripted.save_model(tmp_path)
    tiny.edit_json(folder / "tokenizer_config.json", response_template={"fields": fields})
    engine = Engine(Model(folder, chat_template=scripted.template("<use>", thinks="")))
    scripted.Script(engine, monkeypatch)('<muse>Hm.</muse><use> tide {"port": "Cork"}</use>')
    result = engine.generate(CHAT, tools=TOOLS)
    assert (result.reasoning, parsed(result.tool_calls)) == ("Hm.", [("tide", {"port": "Cork"})])


@pytest.mark.sweep
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("family", "model_type"), [("hermes", "qwen3"), ("qwen3.5", "qwen3_5"), ("gemma4", "gemma4")]
)
def test_a_form_from_a_response_template_is_held_to_the_schema(
    marked, monkeypatch, family, model_type, choice
):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS  # slow to import

    (template,) = (t for types, t in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types)
    engine, form = engine_of(marked, family), CALL_FORMS[family]
    monkeypatch.setattr(engine.tokenizer.dialect, "calls", response_template.call_form_in(template))
    text = written(form, [{"name": name, "arguments": given} for name, given in CALLS])
    scripted.Script(engine, monkeypatch)(text, text.replace("days", "ways"))
    right, wrong = (
        engine.generate(CHAT, Sampling(max_tokens=300), tools=TOOLS, tool_choice=choice)
        for _ in range(2)
    )
    assert (parsed(right.tool_calls), right.content) == (CALLS, "")
    assert wrong.tool_calls[0].arguments.startswith('{"port": "Cork", "days": ')


def reply_to(engine, monkeypatch, text, schema=SCHEMA, sampling=None, **options):
    scripted.Script(engine, monkeypatch)(text)
    tools = [{"function": {"name": "f", "parameters": schema}}]
    sampling = sampling or Sampling(max_tokens=300)
    return engine.generate(CHAT, sampling, tools=tools, read_ahead=False, **options)


@pytest.mark.parametrize("format", [None, {"type": "object", "properties": {"city": {}}}])
def test_llama_3_may_answer_in_json_that_is_no_call(marked, monkeypatch, format):
    text = '{"city": "Cork"}' if format else '{"name": "Alice"}'
    sampling = Sampling(max_tokens=99, response_format=format)
    assert (
        reply_to(engine_of(marked, "llama3"), monkeypatch, text, sampling=sampling).content == text
    )


@pytest.mark.parametrize(
    "head", ['{"name":"f","parameters":', '{"type": "function", "name": "f", "parameters": ']
)
def test_llama_3s_other_spellings_of_a_call_are_held_too(marked, monkeypatch, head):
    result = reply_to(engine_of(marked, "llama3"), monkeypatch, head + '{"port": 1}}')
    assert result.tool_calls[0].arguments.startswith('{"port": "')


def test_lfm_may_write_python_inside_a_list(marked, monkeypatch):
    text = "<|tool_call_start|>[f(a=['x', {'k': True}])]<|tool_call_end|>"
    result = reply_to(
        engine_of(marked, "lfm"), monkeypatch, text, {"properties": {"a": {"type": "array"}}}
    )
    assert parsed(result.tool_calls) == [("f", {"a": ["x", {"k": True}]})]


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4"])
def test_further_properties_are_written_where_the_schema_allows_them(marked, monkeypatch, family):
    schema = {"properties": {"a": {"anyOf": [{"enum": ["x"]}, {"type": "null"}]}}}
    schema["additionalProperties"] = {"type": "string"}
    arguments = {"src/b": "123", "a": None, "ab": "y"}
    text = written(CALL_FORMS[family], [{"name": "f", "arguments": arguments}])
    result = reply_to(engine_of(marked, family), monkeypatch, text, schema)
    assert parsed(result.tool_calls) == [("f", arguments)]


def test_text_that_only_resembles_a_call_may_be_written_where_the_choice_is_none(
    marked, monkeypatch
):
    text = "<toolbar> or <tooltip>"
    assert (
        reply_to(engine_of(marked, "hermes"), monkeypatch, text, tool_choice="none").content == text
    )


def test_an_agents_history_fits_a_template_that_wants_the_roles_to_alternate(target):
    strict = (
        "{% for m in messages %}{{ raise_exception('Alternate.') "
        "if not loop.first and m.role == loop.previtem.role }}{% endfor %}"
    )
    cut_off = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a'}}]}
    chat = [*CHAT, *CHAT, cut_off, HISTORY[-1], {"role": "user", "content": "A reminder."}]
    text = Engine(Model(target, chat_template=strict + tiny.TEMPLATE)).render(chat, tools=TOOLS)
    assert "Hi\n\nHi" in text and "</tool_response>\n\nA reminder." in text

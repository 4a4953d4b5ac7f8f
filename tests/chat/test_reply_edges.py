"""Replies that a model's form allows, although they are not its usual ones."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from outrider import Engine, Model, Sampling
from outrider.chat.replies.forms import CALL_FORMS
from outrider.chat.replies.varying import usual
from outrider.chat.replies.writing import written
from tests import scripted
from tests.chat.test_replies import (
    CHAT,
    FAMILIES,
    TOOLS,
    engine_of,
    parsed,
    reply_to,
    thinking_of,
)
from tests.sweeps import quick_and_full

CORK = {"port": "Cork"}
ONE_OF_EACH_KIND = ["hermes", "qwen3.5", "glm", "gemma4", "lfm", "muse"]  # of arguments


def call(family, arguments=CORK):
    return written(CALL_FORMS[family], [{"name": "f", "arguments": arguments}])


_KEYS = st.text(st.sampled_from("ab1 +:=<>{}()[],.\"'\\/é"), min_size=1, max_size=6)
_MAPS = st.dictionaries(_KEYS, st.integers(-9, 99), max_size=3)


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
@quick_and_full("examples", 1, 25)
def test_any_free_key_can_be_written(marked, family, examples):
    numbers = {"additionalProperties": {"type": "integer"}}
    schema = {"properties": {"lamps": {"type": "object"} | numbers}} | numbers

    @settings(max_examples=examples)
    @given(_MAPS, _MAPS)
    @example({"+:=<>": 1, "{}()[],": -2}, {".\"'\\/é": 3})
    def check(outer, inner):
        outer = {key: n for key, n in outer.items() if '">' not in key}  # Muse's form cannot
        arguments = outer | {"Back door": 1, "lamps": inner | {"Front porch": 40}}
        with pytest.MonkeyPatch.context() as patch:
            text, engine = call(family, arguments), engine_of(marked, family)
            result = reply_to(engine, patch, text, schema, Sampling(max_tokens=900))
        assert parsed(result.tool_calls) == [("f", arguments)]

    check()


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_listed_keys_can_be_written_in_any_order_and_with_any_signs(marked, monkeypatch, family):
    arguments = {"xml:lang": 1, "12:30": 2, "a=b c": 3, "inner": {'say "z"': 4, "y": 5}}
    inner = {"properties": {"y": {}, 'say "z"': {}}, "type": "object"}
    schema = {"properties": {"inner": inner, "a=b c": {}, "12:30": {}, "xml:lang": {}}}
    result = reply_to(engine_of(marked, family), monkeypatch, call(family, arguments), schema)
    assert parsed(result.tool_calls) == [("f", arguments)]


def test_json_may_be_compact_and_blanks_may_follow_a_call(marked, monkeypatch):
    text = call("hermes", {"port": "a", "days": 2}).replace('": "a", "days": ', '":"a","days":')
    result = reply_to(engine_of(marked, "hermes"), monkeypatch, f"{text}\n\n{text}\n")
    assert parsed(result.tool_calls) == [("f", {"port": "a", "days": 2})] * 2
    assert (result.content, result.finish_reason) == ("", "stop")


@pytest.mark.sweep("families")
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_thought_may_end_in_a_whole_call(marked, monkeypatch, family, choice):
    text = f"{thinking_of(family).open}Hm.{call(family)}"
    result = reply_to(engine_of(marked, family), monkeypatch, text, tool_choice=choice)
    assert (result.reasoning, result.content, result.finish_reason) == ("Hm.", "", "stop")
    assert parsed(result.tool_calls) == [("f", CORK)]


def test_only_the_calls_at_the_end_of_a_thought_that_the_prompt_opened_count(marked, monkeypatch):
    template = scripted.template(FAMILIES["qwen3.5"].told, opening="<think>\n")
    mention, last = call("qwen3.5", {"port": "Oslo"}), call("qwen3.5")
    engine = Engine(Model(marked, chat_template=template))
    result = reply_to(
        engine, monkeypatch, f"Not {mention} but\n{last}\n{last}", sampling=Sampling()
    )
    assert result.reasoning == f"Not {mention} but"
    assert parsed(result.tool_calls) == [("f", CORK)] * 2


@pytest.mark.sweep("families")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_a_closed_thought_mentions_is_no_call(marked, monkeypatch, family):
    form = thinking_of(family)
    text = f"{form.open}Say {call(family)}{form.close}{usual(form.answer)}No."
    result = reply_to(engine_of(marked, family), monkeypatch, text)
    assert (result.reasoning, result.content) == (f"Say {call(family)}", "No.")
    assert not result.tool_calls


def test_a_call_in_a_thought_that_was_cut_off_is_no_call(marked, monkeypatch):
    engine, text = engine_of(marked, "hermes"), f"<think>Say {call('hermes')}"
    sampling = Sampling(max_tokens=len(engine.encode(text)))
    result = reply_to(engine, monkeypatch, f"{text} or not", sampling=sampling)
    assert (result.reasoning, result.tool_calls) == (f"Say {call('hermes')}", [])


@pytest.mark.parametrize(
    ("thought", "choice"), [("Hm.", "required"), (call("hermes", {"port": 1}), "auto")]
)
def test_a_thought_is_closed_where_the_reply_may_not_end_in_it(
    marked, monkeypatch, thought, choice
):
    text = f"<think>{thought}{scripted.STOP}{call('hermes')}"
    result = reply_to(engine_of(marked, "hermes"), monkeypatch, text, tool_choice=choice)
    assert (result.reasoning, parsed(result.tool_calls)) == (thought, [("f", CORK)])


def test_a_reply_that_owes_nothing_may_end_in_its_thought(marked, monkeypatch):
    result = reply_to(engine_of(marked, "hermes"), monkeypatch, "<think>Hm.")
    assert (result.reasoning, result.content, result.finish_reason) == ("Hm.", "", "stop")


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("family", ["hermes", "gemma4", "gpt-oss"])
def test_a_thought_is_closed_at_its_budget(marked, monkeypatch, family, tools):
    engine, form = engine_of(marked, family), thinking_of(family)
    replaced = "." * len(engine.encode(form.close))
    scripted.Script(engine, monkeypatch)(f"{form.open}One, té{replaced}{usual(form.answer)}Yes.")
    budget = 7 + (family == "gemma4")  # it ends inside a character
    result = engine.generate(CHAT, tools=tools, thinking_budget=budget)
    assert (result.reasoning, result.content) == ("One, té", "Yes.")


_NEXT, _THOUGHT = "<|end|><|start|>assistant", "<|channel|>analysis<|message|>Hm."


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json",
        "<|channel|>commentary to=functions.f",
        "<|channel|>analysis to=functions.f code",
        " to=functions.f<|channel|>commentary <|constrain|>json",
    ],
)
def test_gpt_oss_may_say_something_before_a_call_with_any_header(marked, monkeypatch, header):
    text = f"{_THOUGHT}{_NEXT}<|channel|>commentary<|message|>I will look.{_NEXT}"
    text += f'{header}<|message|>{{"port":"Cork"}}'
    result = reply_to(engine_of(marked, "gpt-oss"), monkeypatch, text)
    assert (result.reasoning, result.content) == ("Hm.", "I will look.")
    assert parsed(result.tool_calls) == [("f", CORK)]


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    ("family", "text", "content"),
    [
        ("gpt-oss", f"{_THOUGHT}{_NEXT}<|channel|>final <|constrain|>json<|message|>{{}}", "{}"),
        ("gpt-oss", f"{_THOUGHT}<|channel|>final<|message|>Yes.<|end|>", "Yes."),
        (
            "gpt-oss",
            f"<|channel|>commentary<|message|>So.{_NEXT}{_THOUGHT}{_NEXT}"
            "<|channel|>final<|message|>Yes.",
            "So.\n\nYes.",
        ),
        ("gpt-oss", f"{_THOUGHT}<|end|><|channel|>final<|message|>Yes.", "Yes."),
        ("gemma4", "So.<|channel>thought\nHm.<channel|> Yes.", "So.Yes."),
        ("gemma4", "<|channel>thought\nHm.<channel|>Yes.<channel|>", "Yes."),
        ("hermes", "<think>Hm.</think>\n</think>\nYes.", "Yes."),
    ],
)
def test_headers_and_marks_never_reach_the_content(
    marked, monkeypatch, family, text, content, tools
):
    engine = engine_of(marked, family)
    scripted.Script(engine, monkeypatch)(text)
    result = engine.generate(CHAT, tools=tools)
    assert (result.reasoning, result.content) == ("Hm.", content)


@pytest.mark.parametrize("family", ["hermes", "gemma4", "gpt-oss", "muse", "nemo"])
@quick_and_full("stride", 22, 2)
def test_no_mark_reaches_the_content_wherever_a_reply_is_cut_off(
    marked, monkeypatch, family, stride
):
    engine, text = engine_of(marked, family), FAMILIES[family].text
    script = scripted.Script(engine, monkeypatch)
    for limit in range(1, len(engine.encode(text)), stride):
        script(text)
        result = engine.generate(CHAT, Sampling(max_tokens=limit), tools=TOOLS, read_ahead=False)
        assert "So:".startswith(result.content.strip()), limit


def test_a_mark_that_is_spelt_out_in_letters_stays_in_the_content(marked, monkeypatch):
    engine, said = engine_of(marked, "gpt-oss"), "Write <|channel|>final<|message|> first."
    letters = [token for letter in said for token in engine.encode(letter)]
    scripted.Script(engine, monkeypatch)(engine.encode("<|channel|>final<|message|>") + letters)
    assert engine.generate(CHAT).content == said


def test_what_looks_like_a_call_inside_a_schemas_answer_is_content(marked, monkeypatch):
    text, sampling = (
        json.dumps({"a": call("lfm", {})}),
        Sampling(response_format={"type": "object"}),
    )
    result = reply_to(engine_of(marked, "lfm"), monkeypatch, text, sampling=sampling)
    assert (result.content, result.tool_calls) == (text, [])


def _object(**properties):
    return {"properties": properties, "required": list(properties)}


_INTEGER, _STRING = {"type": "integer"}, {"type": "string"}
_EITHER = {"anyOf": [_object(k={"const": "a"}, x=_INTEGER), _object(k={"const": "b"}, x=_STRING)]}


@pytest.mark.parametrize(
    ("schema", "wanted", "expected"),
    [
        (_object(x={"type": ["string", "integer"]}), {"x": 1}, {"x": 1}),
        (_object(x={"type": ["string", "integer"]}), {"x": 1.5}, {"x": "1.5"}),
        (_object(x={"type": ["string", "array"], "items": _STRING}), {"x": [1]}, {"x": "[1]"}),
        (_object(x={"enum": ["1", 2]}), {"x": 1}, {"x": "1"}),
        (_object(x={"anyOf": [{"const": "auto"}, _INTEGER]}), {"x": 12}, {"x": 12}),
        (_object(x={"anyOf": [{"const": "auto"}, _INTEGER]}), {"x": "aqqq"}, {"x": "auto"}),
        (_object(x={"enum": ["lo", "long"], "maxLength": 2}), {"x": "long"}, {"x": "lo"}),
        (_EITHER, {"x": 1, "k": "b"}, {"x": "1", "k": "b"}),
        (_EITHER, {"k": "a", "x": 1}, {"x": 1, "k": "a"}),
    ],
)
def test_a_value_without_quotes_is_read_so_that_the_call_fits(
    marked, monkeypatch, schema, wanted, expected
):
    result = reply_to(engine_of(marked, "qwen3.5"), monkeypatch, call("qwen3.5", wanted), schema)
    assert parsed(result.tool_calls)[0] == ("f", expected)


def test_gemmas_bare_keys_may_hold_colons(marked, monkeypatch):
    text = "<|tool_call>call:f{12:30:40,xml:name:1,'tis:2,a::b:3}<tool_call|>"
    result = reply_to(
        engine_of(marked, "gemma4"), monkeypatch, text, {"additionalProperties": _INTEGER}
    )
    assert parsed(result.tool_calls) == [("f", {"12:30": 40, "xml:name": 1, "'tis": 2, "a::b": 3})]


def test_a_calls_json_may_be_compact_and_have_escapes(marked, monkeypatch):
    text = '<tool_call>\n{"name":"f","arguments":{"port":"caf\\u00e9"}}\n</tool_call>'
    result = reply_to(engine_of(marked, "hermes"), monkeypatch, text)
    assert parsed(result.tool_calls) == [("f", {"port": "café"})]


def test_a_second_thought_may_mention_a_call(marked, monkeypatch):
    text = "<think>Hm.</think>\n<think>No <tool_call> here.</think>Done."
    result = reply_to(engine_of(marked, "hermes"), monkeypatch, text)
    assert (result.reasoning, result.content) == ("Hm.No <tool_call> here.", "Done.")


@pytest.mark.parametrize(
    ("between", "options"),
    [
        ("", {}),
        ("<|end|>", {}),
        (_NEXT, {"tool_choice": "required"}),
        (_NEXT, {"sampling": Sampling(response_format={"type": "object"})}),
    ],
)
def test_gpt_oss_preamble_is_content_however_it_ends(marked, monkeypatch, between, options):
    text = f"<|channel|>commentary<|message|>Look.{between}{call('gpt-oss')}"
    result = reply_to(engine_of(marked, "gpt-oss"), monkeypatch, text, **options)
    assert (result.content, parsed(result.tool_calls)) == ("Look.", [("f", CORK)])

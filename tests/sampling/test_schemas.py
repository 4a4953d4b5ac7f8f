"""What a schema lets a model write, as an answer and as a call in each kind of form."""

import functools
import json
import re

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from outrider import Engine, Model, OutriderError, Sampling
from outrider.chat.replies.forms import CALL_FORMS
from outrider.chat.replies.writing import written
from outrider.runners.transformers.device.logits import Reader
from outrider.sampling.lark import containing
from outrider.sampling.schemas.formats import FORMAT_PATTERNS
from tests import scripted, tiny
from tests.chat.test_replies import CHAT, FAMILIES
from tests.guessers import Dice
from tests.inside import runner_of

ANSWER = "response_format"
WAYS = [ANSWER, "hermes", "qwen3.5", "gemma4", "lfm"]
BOOLEAN, NUMBER = {"type": "boolean"}, {"type": "number"}


def listing(required="", **properties):
    return {"type": "object", "properties": properties, "required": required.split()}


@functools.cache
def engine_of(marked, way):
    template = scripted.template(FAMILIES.get(way, FAMILIES["hermes"]).told, thinks="")
    return Engine(Model(marked, chat_template=template), threads=1, drafters=Dice(), draft_tokens=2)


@pytest.fixture
def write(marked, monkeypatch):
    """Have the model try to write a value, and return what its schema made of that."""

    def write(way, schema, value, spelt=lambda text: text):
        engine, limit = engine_of(marked, way), 100 + 2 * len(spelt(json.dumps(value)))
        with monkeypatch.context() as patch:
            script = scripted.Script(engine, patch)
            if way == ANSWER:
                script(spelt(json.dumps(value)))
                return engine.generate("a", Sampling(max_tokens=limit, response_format=schema)).text
            script(spelt(written(CALL_FORMS[way], [{"name": "f", "arguments": value}])))
            tool = {"function": {"name": "f", "parameters": schema}}
            # A long schema would not fit the prompt, and a script does not read it.
            patch.setattr(engine.tokenizer.fitting, "fitted", lambda chat, *_: (chat, {}))
            result = engine.generate(
                CHAT, Sampling(max_tokens=limit), tools=[tool], read_ahead=False
            )
            return result.tool_calls[0].arguments

    return write


class Port(pydantic.BaseModel):
    deep: bool
    next: "Port | None" = None


BASE, MORE = listing("a", a=BOOLEAN), listing("b", b=BOOLEAN)
A, B = {"a": True}, {"b": False}
STRAY = {"z": True}
# A schema, a value that it allows, and one that only a schema with further keys would allow.
CLOSED = {
    "plain": (BASE, A, A | STRAY),
    "nested": (listing(x=BASE), {"x": A}, {"x": A | STRAY}),
    "in a list": (listing(x={"type": "array", "items": BASE}), {"x": [A, A]}, {"x": [A | STRAY]}),
    "in a tuple": (listing(x={"type": "array", "prefixItems": [BASE]}), {"x": [A]}, {"x": [A | B]}),
    "in a map": ({"type": "object", "additionalProperties": BASE}, {"k": A}, {"k": A | STRAY}),
    "required but not listed": (listing("a b", a=BOOLEAN), A | B, A | B | STRAY),
    "with patterns": (
        BASE | {"patternProperties": {"^k": BOOLEAN}, "allOf": [{"type": "object"}]},
        A | {"k1": True},
        A | STRAY,
    ),
    "allOf": ({"allOf": [BASE, MORE]}, A | B, A | B | STRAY),
    "allOf of nested": (
        {"allOf": [listing(x=BASE), listing(x=MORE)]},
        {"x": A | B},
        {"x": A | B | STRAY},
    ),
    "anyOf": ({"anyOf": [BASE, MORE]}, B, A | B),
    "oneOf beside properties": (
        listing(c=BOOLEAN) | {"oneOf": [BASE, MORE]},
        {"c": True} | B,
        {"c": True} | B | STRAY,
    ),
    "a definition that is also extended": (
        listing(x={"$ref": "#/definitions/B"}, y={"allOf": [{"$ref": "#/definitions/B"}, MORE]})
        | {"definitions": {"B": BASE}},
        {"x": A, "y": A | B},
        {"x": A | B},
    ),
    "a reference to a property": (
        listing(x=BASE, y={"$ref": "#/properties/x"}),
        {"y": A},
        {"y": A | STRAY},
    ),
    "recursive": (
        Port.model_json_schema(),
        {"deep": True, "next": {"deep": False, "next": None}},
        {"deep": True, "next": {"deep": False} | STRAY},
    ),
    "conditional": (BASE | {"if": {"required": ["a"]}, "then": MORE}, A | B, A | B | STRAY),
}


@pytest.mark.sweep
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", CLOSED)
def test_a_schema_that_lists_properties_allows_those_and_no_others(write, way, case):
    schema, listed, invented = CLOSED[case]
    for value in (listed, invented):
        jsonschema.validate(value, schema)
    assert json.loads(write(way, schema, listed)) == listed
    assert not write(way, schema, invented).startswith(json.dumps(invented).rstrip("]}"))


@pytest.mark.sweep
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "inner",
    [
        {"type": "object"},
        listing(),
        BASE | {"additionalProperties": True},
        {"allOf": [BASE, {"additionalProperties": BOOLEAN}]},
        BASE | {"minProperties": 2},
    ],
)
def test_an_object_that_lists_nothing_or_allows_more_takes_any_key(write, way, inner):
    assert json.loads(write(way, listing(x=inner), {"x": A | STRAY})) == {"x": A | STRAY}


def test_a_comma_between_thousands_does_not_end_a_number(marked, monkeypatch):
    engine = Engine(marked, drafters="none")
    scripted.Script(engine, monkeypatch)('{"n": 1,50}')
    second_choice = {engine.encode("2")[0]: 50}
    schema = listing("n", n={"type": "integer"})
    options = Sampling(response_format=schema, logit_bias=second_choice, temperature=0)
    assert engine.generate("a", options).text == '{"n": 1250}'


@pytest.mark.sweep
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("format", "start"),
    [("time", "20:00:00."), ("date-time", "2026-01-02T20:00:00."), ("duration", "P1")],
)
def test_a_time_that_would_run_on_ends(write, way, format, start):
    text = write(way, listing("t", t={"type": "string", "format": format}), {"t": start + "0" * 80})
    assert re.fullmatch(FORMAT_PATTERNS[format], json.loads(text)["t"]) and digits_in(text) < 40


def test_zods_way_to_say_nothing_leaves_the_other_choices(write, caplog):
    optional = {"anyOf": [{"not": {}}, {"type": "string"}]}
    schema = listing("a", a={"anyOf": [optional, {"type": "null"}]}, never={"not": {}})
    assert write(ANSWER, schema, {"a": "x", "never": 1}) == '{"a": "x"}'
    assert not write(ANSWER, schema, {"a": 27}).startswith('{"a": 2') and not caplog.text


@pytest.mark.parametrize("on_device", [False, True])
def test_a_string_ends_where_the_model_would_end_it_with_a_comma(tmp_path, monkeypatch, on_device):
    (tokenizer := tiny.byte_level_tokenizer()).add_tokens(['",', '."', '.",'])
    tiny.save(tiny.random_llama(vocab_size=328), tmp_path, tokenizer)
    engine = Engine(tmp_path, backend="torch" if on_device else "native", drafters="none")
    if on_device:
        runner_of(engine).reader = Reader()
    script, schema = scripted.Script(engine, monkeypatch), listing("a", a={"type": "string"})
    options = Sampling(response_format=schema, max_tokens=30, repetition_penalty=1.1)
    for text in ("Cork", "Cork."):
        script(json.dumps({"a": text} | STRAY))
        assert json.loads(engine.generate("a", options).text) == {"a": text}


def digits_in(text):
    return max(map(len, re.findall(r"\d+", text)))


@pytest.mark.sweep
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("schema", "endless"),
    [
        ({"type": "integer"}, "1" * 60),
        ({"type": "integer", "multipleOf": 1000}, "1" * 60),
        (NUMBER, "0." + "3" * 60),
        ({"type": "number", "exclusiveMinimum": 0}, "0." + "0" * 60),
        ({"type": "array", "maxItems": 1}, f"[{'1' * 60}]"),
    ],
    ids=["integer", "multiple", "fraction", "positive", "untyped"],
)
def test_a_number_that_would_run_on_ends(write, way, schema, endless):
    text = write(way, listing(n=schema), {"n": 77}, lambda text: text.replace("77", endless))
    number = re.search(r"[\d.e+-]+", text)[0]
    jsonschema.validate(json.loads(number), NUMBER if "maxItems" in schema else schema)
    assert digits_in(text) <= 23


def test_numbers_end_in_any_json_object_and_so_do_their_exponents(write):
    text = write(ANSWER, {"type": "json_object"}, {"n": int("1" * 60)})
    assert re.match(r'\{"n": 1{20}\D', text)
    text = write(ANSWER, NUMBER, 77, lambda _: "5e" + "1" * 60)
    assert text == "5e111"


@pytest.mark.sweep("ways")
@pytest.mark.parametrize("way", WAYS)
def test_large_and_exact_numbers_and_strings_of_digits_are_written_whole(write, way):
    value = {"a": 2**64 - 1, "b": 6.02214076e23, "c": -1.2345678901234567e-100, "d": 0.1 + 0.2}
    value |= {"free": "7" * 50, "fixed": "10" * 13}
    strings = {"free": {"type": "string"}, "fixed": {"type": "string", "pattern": r"^\d{26}$"}}
    schema = listing(a={"type": "integer"}, b=NUMBER, c=NUMBER, d=NUMBER, **strings)
    assert json.loads(write(way, schema, value)) == value


def test_a_grammar_of_the_users_own_may_have_any_number_of_digits(write):
    assert write(ANSWER, {"type": "lark", "grammar": "start: /[0-9]+/"}, 10**40) == str(10**40)


def test_guesses_do_not_change_where_a_number_ends(target, plain):
    digits = {plain.encode(digit)[0]: 30 for digit in "12"}
    options = Sampling(temperature=1, seed=1, response_format=NUMBER, logit_bias=digits)
    result = Engine(target, drafters="lookup", draft_tokens=4).generate("1211 2122", options)
    assert result.tokens == plain.generate("1211 2122", options).tokens
    assert digits_in(result.text) == 20 and result.finish_reason == "stop"
    assert 0 < result.metrics.accepted < result.metrics.drafted


def set_of(count):
    return {"type": "array", "items": {"enum": list(range(count))}, "uniqueItems": True}


@pytest.mark.sweep("ways")
@pytest.mark.parametrize("way", [ANSWER, "hermes", "gemma4"])
def test_a_set_of_ten_values_is_enforced_with_the_rest_of_its_schema(write, way, caplog):
    schema = listing("x a", x=set_of(10), a=BOOLEAN)
    assert json.loads(write(way, schema, {"x": [1, 9]} | A)) == {"x": [1, 9]} | A
    for wrong in ({"x": [1, 1]} | A, {"a parameter": "its value"}):
        jsonschema.validate(json.loads(write(way, schema, wrong)), schema)
    assert not caplog.text


BEYOND_A_GRAMMAR = {
    "uniqueItems": set_of(11),
    "maximum": {"type": "number", "minimum": 0, "maximum": 1e30},
    "multipleOf": {"type": "number", "multipleOf": 0.1234567891234},
    "maxLength": {"type": "string", "maxLength": 2**53},
    "pattern": {"type": "string", "pattern": "^(?!a)"},
}
MISTAKES = {
    "type": {"type": "float"},
    "$ref": {"$ref": "#/nowhere"},
    "enum": {"type": "string", "enum": "a"},
}


@pytest.mark.sweep
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("keyword", [*BEYOND_A_GRAMMAR, *MISTAKES])
def test_only_the_keyword_that_cannot_be_compiled_is_ignored(write, way, keyword, caplog):
    part = (BEYOND_A_GRAMMAR | MISTAKES)[keyword]
    schema = listing("a", a={"type": "integer", "minimum": 3, "maximum": 4}, x=part)
    if way == ANSWER and keyword in MISTAKES:
        with pytest.raises(OutriderError, match="response_format is not supported"):
            write(way, schema, {})
        return
    assert re.match(r'\{"a": [34][,}]', write(way, schema, {"a": 7}))
    assert "a parameter" not in write(way, schema, {"a": 3, "a parameter": "its value"})
    assert keyword in caplog.text and "properties/a" not in caplog.text
    if keyword == "maximum":
        assert '"x": -' not in write(way, schema, {"a": 3, "x": -1})


@pytest.mark.sweep("ways")
@pytest.mark.parametrize("way", WAYS)
def test_any_of_500_optional_properties_may_be_written_and_no_other(write, way):
    schema = listing("p400", **{f"p{n}": BOOLEAN for n in range(501)})
    value = {"p1": True, "p250": False, "p400": True, "p500": True}
    assert json.loads(write(way, schema, value)) == value
    assert '"z"' not in write(way, schema, {"p400": True} | STRAY)
    assert not write(way, schema, {"p500": True}).startswith('{"p500"')


@pytest.mark.parametrize("way", [ANSWER, "gemma4"])
def test_the_most_optional_properties_are_stated(write, way):
    with pytest.raises(OutriderError, match="2,001 optional properties, and the most is 2,000"):
        write(way, listing(**{f"p{n}": BOOLEAN for n in range(2001)}), {})


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["qwen3.5", "glm", "gemma4", "lfm"])
@pytest.mark.parametrize(
    ("part", "right", "wrong"),
    [
        ({"type": "string", "pattern": "^[A-Z]{3}$"}, "ORK", "Cork"),
        ({"type": ["string", "null"], "maxLength": 3}, None, "Cork"),
        ({"type": "string", "minLength": 2, "maxLength": 3}, "é\n", "C"),
        ({"type": "array", "items": BOOLEAN, "minItems": 1, "maxItems": 2}, [True], [True] * 3),
        ({"type": "array", "items": BOOLEAN, "minItems": 2, "maxItems": 3}, [True] * 3, []),
        ({"const": "123"}, "123", "Cork"),
        ({"type": "string", "format": "date"}, "2024-02-29", "2024-13-01"),
    ],
)
def test_values_that_are_not_written_as_json_are_held_too(write, way, part, right, wrong):
    schema = listing("x", x=part)
    assert json.loads(write(way, schema, {"x": right})) == {"x": right}
    found = json.loads(write(way, schema, {"x": wrong}))
    jsonschema.validate(found, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("way", WAYS)
def test_arguments_that_are_listed_whole_are_held(write, way):
    schema = {"enum": [A, B]}
    assert json.loads(write(way, schema, B)) == B
    assert json.loads(write(way, schema, A | STRAY)) == A


@pytest.mark.parametrize(
    ("format", "right", "wrong"),
    [
        ("date", "2000-02-29", "2000-04-31"),
        ("time", "23:59:60.5+01:00", "24:00:00Z"),
        ("date-time", "2026-01-31T08:00:00Z", "2026-01-31 08:00"),
        ("duration", "P1Y2M3DT4H", "P"),
        ("uuid", "123e4567-e89b-12d3-a456-42661417400F", "123e4567"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "12345::"),
        ("hostname", "tide-1.example", "-tide.example"),
        ("email", "a.b+c@example.org", "a.b"),
        ("uri", "urn:tide:1?a=b#c", "no uri"),
    ],
)
def test_our_pattern_for_a_format_agrees_with_llguidance(format, right, wrong):
    for text in (right, wrong):
        grammar = LLMatcher.grammar_from_json_schema({"type": "string", "format": format})
        data = list(json.dumps(text).encode())
        is_valid = LLMatcher(LLTokenizer("byte"), grammar).validate_tokens(data) == len(data)
        assert bool(re.search(FORMAT_PATTERNS[format], text)) == is_valid == (text == right)
    assert containing(FORMAT_PATTERNS[format])

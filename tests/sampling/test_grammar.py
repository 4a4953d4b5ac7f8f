import datetime
import enum
import json
import uuid
from pathlib import Path
from typing import Annotated

import jsonschema
import pydantic
import pytest

from outrider import Engine, OutriderError, Sampling
from outrider.models.text.vocabulary import Vocabulary
from tests import tiny
from tests.guessers import Dice
from tests.sweeps import quick_and_full

SCHEMA = {
    "type": "object",
    "properties": {
        "the name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "types": {"type": "array", "items": {"enum": ["object", "é", None]}, "maxItems": 3},
    },
    "required": ["the name", "age"],
    "additionalProperties": False,
}


@quick_and_full("seeds", 20, 100)
def test_sampled_answers_are_valid_and_equal_plain_decodings(target, draft, plain, seeds):
    options = [Sampling(temperature=1, seed=n, response_format=SCHEMA) for n in range(seeds)]
    engine = Engine(target, drafters=["lookup", f"model:{draft}", Dice()], draft_tokens=4)
    results, expected = (e.generate_many(["the"] * seeds, options) for e in (engine, plain))
    for result, alone in zip(results, expected, strict=True):
        assert (result.finish_reason, result.tokens) == ("stop", alone.tokens)
        jsonschema.validate(json.loads(result.text), SCHEMA)
    assert len({result.text for result in results}) > seeds / 2
    assert 0 < engine.metrics.accepted < engine.metrics.drafted
    assert engine.metrics.drafters["grammar"].acceptance > 0.6 and not plain.metrics.drafted


def test_what_the_grammar_forbids_costs_no_row(target):
    engine = Engine(target, drafters=Dice(), draft_tokens=8)
    result = engine.generate("the", Sampling(response_format={"const": "the type of the object"}))
    assert result.text == '"the type of the object"'
    assert result.metrics.drafters["Dice"].asks >= 2 > result.metrics.drafters["Dice"].drafted
    assert result.metrics.steps <= 3


def test_a_sentencepiece_vocabulary_is_held_too(tmp_path):
    engine = Engine(tiny.save(tiny.random_llama(), tmp_path, tiny.sentencepiece_tokenizer()))
    result = engine.generate("a", Sampling(response_format={"enum": ["a a é"]}))
    assert json.loads(result.text) == "a a é"


@pytest.mark.parametrize("format", ["json", {"type": "json_schema"}, {"type": "runes"}, {1j: 2}])
def test_a_wrong_format_is_named(plain, format):
    with pytest.raises(OutriderError, match="response_format"):
        plain.generate("the", Sampling(response_format=format))


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 2, "stop_tokens": [7]}])
def test_a_complete_answer_ends_before_min_tokens(plain, options):
    sampling = Sampling(response_format={"type": "boolean"}, min_tokens=8, **options)
    result = plain.generate("the", sampling)
    assert (result.text in ("true", "false"), result.finish_reason) == (True, "stop")


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


def keys(**constraints):
    return dict[Annotated[str, pydantic.StringConstraints(**constraints)], bool]


KINDS = [set[Colour], frozenset[bool], Path, bytes, pydantic.UUID4, dict[Colour, bool]]
KINDS += [keys(pattern="^a[a-z]+$", max_length=4), keys(min_length=2, max_length=3)]
KINDS += [keys(pattern="^x-", max_length=4), dict[uuid.UUID, bool], dict[datetime.date, bool]]
KINDS += [keys(pattern="^k[0-9]$"), keys(pattern="^[a-z]{2,5}$", min_length=3), set[Colour | None]]
KINDS += [dict[datetime.datetime, bool], set[Annotated[int, pydantic.Field(ge=1, le=3)]]]
ZOD_RECORDS = [
    {"type": "object", "propertyNames": names, "additionalProperties": {"type": "boolean"}} | more
    for names, more in [
        ({"type": "string"}, {}),
        ({"type": "string", "pattern": "^[0-9]{2}$"}, {}),
        ({"type": "string", "enum": ["a", "b"]}, {"required": ["a", "b"]}),
    ]
]


@pytest.mark.parametrize("kind", KINDS + ZOD_RECORDS, ids=str)
@quick_and_full("seeds", 4, 8)
def test_schemas_of_pydantic_and_zod_are_enforced(plain, kind, seeds):
    adapter = None if isinstance(kind, dict) else pydantic.TypeAdapter(kind)
    schema = adapter.json_schema() if adapter else kind
    format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    closing = {plain.encode('"')[0]: 5}  # or a random model's strings would never end
    options = [
        Sampling(temperature=2, seed=n, response_format=format, logit_bias=closing)
        for n in range(seeds)
    ]
    texts = [
        r.text for r in plain.generate_many(["the"] * seeds, options) if r.finish_reason == "stop"
    ]
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
        adapter and adapter.validate_json(text)
    assert set(texts) - {"{}", "[]"}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (
            {"type": "array", "items": {"type": "integer"}, "maxItems": 2, "uniqueItems": True},
            "uniqueItems",
        ),
        ({"type": "string", "maxLength": 3, "pattern": "^(?!a)"}, "look-around"),
        ({"type": "object", "patternProperties": {"^a": {}, "b$": {}}}, "not disjoint"),
    ],
)
def test_what_no_grammar_can_hold_is_refused_only_if_strict(plain, schema, named, caplog):
    result = plain.generate("the", Sampling(response_format=schema, max_tokens=3))
    assert result.text[0] in '[{"' and "cannot be enforced" in caplog.text
    strict = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    with pytest.raises(OutriderError, match=named):
        plain.generate("the", Sampling(response_format=strict))


def test_a_long_forced_text_is_encoded_only_a_little_at_a_time(plain, monkeypatch):
    lengths, encode = [], Vocabulary.encode
    monkeypatch.setattr(Vocabulary, "encode", lambda v, d: lengths.append(len(d)) or encode(v, d))
    text = "the typé of " * 400
    result = plain.generate("a", Sampling(response_format={"const": text}, max_tokens=100))
    assert f'"{text}'.startswith(result.text.rstrip("\ufffd")) and max(lengths) == 256

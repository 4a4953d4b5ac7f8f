import json

import jsonschema
import pytest

from outrider import Engine, OutriderError, Sampling
from tests import tiny
from tests.guessers import Dice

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


def test_100_sampled_answers_are_valid_and_equal_plain_decodings(target, draft, plain):
    options = [Sampling(temperature=1, seed=n, response_format=SCHEMA) for n in range(100)]
    engine = Engine(target, drafters=["lookup", f"model:{draft}", Dice()], draft_tokens=4)
    results, expected = (e.generate_many(["the"] * 100, options) for e in (engine, plain))
    for result, alone in zip(results, expected, strict=True):
        assert (result.finish_reason, result.tokens) == ("stop", alone.tokens)
        jsonschema.validate(json.loads(result.text), SCHEMA)
    assert len({result.text for result in results}) > 50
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

import inspect

import numpy as np
import pytest

from outrider import Drafter, Engine, Model, OutriderError, Sampling
from tests import tiny

SHORT = Sampling(max_tokens=12)


def test_streamed_chunks_join_to_the_result(target, draft):
    engine = Engine(target, drafters=f"model:{draft}", draft_tokens=4)
    sampling = Sampling(max_tokens=40, logprobs=1)
    chunks, result = list(engine.stream("Hello", sampling)), engine.generate("Hello", sampling)
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert [token for chunk in chunks for token in chunk.tokens] == result.tokens
    assert [entry for chunk in chunks for entry in chunk.logprobs] == result.logprobs
    assert [c.finish_reason for c in chunks] == [None] * (len(chunks) - 1) + [result.finish_reason]
    assert result.text == tiny.byte_level_tokenizer().decode(result.tokens)


def test_text_messages_and_ids_are_all_prompts(plain):
    messages, text = (
        [{"role": "user", "content": "Hi"}],
        "<|start|>user\nHi<|end|>\n<|start|>assistant\n",
    )
    ids = plain.encode(text)
    answers = [plain.generate(p, SHORT).tokens for p in (messages, text, ids, np.array(ids))]
    assert answers == [answers[0]] * 4


def test_logprobs_ignore_the_options(plain):
    raw = plain.generate("Hello", Sampling(max_tokens=1, logprobs=5)).logprobs[0]
    forced = Sampling(max_tokens=1, logprobs=5, temperature=2, logit_bias={raw.top[3].token: 100})
    found = plain.generate("Hello", forced).logprobs[0]
    assert (found.top, found.logprob) == (raw.top, raw.top[3].logprob)


def test_an_answer_ends_with_the_context(target):
    result = Engine(target, max_context=40).generate([5] * 36, Sampling(min_tokens=10))
    assert (len(result.tokens), result.finish_reason) == (4, "length")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_every_end_of_text_id_in_the_configs_stops(folder, plain, file):
    tokens = plain.generate("Hello", SHORT).tokens
    tiny.edit_json(folder / file, eos_token_id=[tiny.END, tokens[2]])
    result = Engine(folder).generate("Hello", SHORT)
    assert (result.tokens, result.finish_reason) == (tokens[:3], "stop")
    assert result.text == plain.generate("Hello", Sampling(max_tokens=2)).text


def test_unset_options_come_from_the_generation_config(folder, plain):
    settings = {"do_sample": True, "temperature": 1.3, "top_k": 9, "max_new_tokens": 15}
    tiny.edit_json(folder / "generation_config.json", **settings)
    engine, spelt_out = Engine(folder), Sampling(temperature=1.3, top_k=9, max_tokens=15, seed=2)
    assert engine.generate("Hi", Sampling(seed=2)).tokens == plain.generate("Hi", spelt_out).tokens
    greedy = Sampling(temperature=0, max_tokens=12)
    assert engine.generate("Hi", greedy).tokens == plain.generate("Hi", SHORT).tokens


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        (None, "text or a list"),
        (b"bytes", "text or a list"),
        ([5] * 260, "260 tokens, but .* holds 256 .* Shorten it by 5 or more"),
        ("a" * 10**6, "1,000,000 characters"),
        ([tiny.VOCAB], "from 0 to 319, not 320"),
        ([-1], "from 0 to 319"),
        ([1.5], "whole number"),
        ("a\ud800", "Unicode at character 2"),
        ([{"role": "user"}], "Message 1"),
    ],
    ids=range(11),
)
def test_a_bad_prompt_is_refused_when_the_stream_is_made(plain, prompt, message):
    with pytest.raises(OutriderError, match=message):
        plain.stream(prompt)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.generate("a", Sampling(stop_tokens=[320])), "stop_tokens names token 320"),
        (lambda e: e.generate("a", Sampling(logit_bias={320: 1})), "logit_bias names token 320"),
        (lambda e: e.generate("a", {"max_tokens": 1}), "must be a Sampling"),
        (lambda e: e.generate("a", prediction=3), "prediction must be"),
        (lambda e: e.generate_many("a"), "list of prompts"),
        (lambda e: e.generate_many(["a", ""]), "Prompt 2: The prompt is empty"),
        (lambda e: e.generate_many(["a"], [SHORT] * 2), "1 prompts, but 2"),
        (lambda e: e.observe([320]), "token id"),
        (lambda e: e.save_memory("unused"), "no lookup memory"),
    ],
)
def test_a_bad_call_is_refused_by_name(plain, call, message):
    with pytest.raises(OutriderError, match=message):
        call(plain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drafters": "psychic"}, "known ones are: auto, none, lookup, recycle"),
        ({"drafters": "lookup,"}, "no drafter ''"),
        ({"drafters": "none,lookup"}, "cannot be listed"),
        ({"drafters": "model"}, "model:ID"),
        ({"drafters": "model:x(colour=red)"}, "no option 'colour'"),
        ({"drafters": "lookup(memory=lots)"}, "whole number"),
        ({"drafters": "lookup,lookup(memory=0)"}, "Two drafters are named lookup"),
        ({"drafters": 3}, "Drafter object"),
        ({"weights": "q3"}, "q8 or q5 or q4"),
        ({"backend": "abacus"}, "backend must be"),
        ({"threads": 0}, "threads"),
        ({"draft_tokens": -1}, "draft_tokens"),
        ({"max_context": 257}, "holds 256"),
        ({"max_sequences": 0}, "max_sequences"),
    ],
)
def test_a_bad_engine_option_is_refused_by_name(target, options, message):
    with pytest.raises(OutriderError, match=message):
        Engine(target, **options)


def test_weights_that_are_set_twice_must_agree(target):
    with pytest.raises(OutriderError, match="differ in weights"):
        Engine(Model(target, weights="q4"), weights="q8")


def test_the_methods_that_take_a_requests_fields_look_like_plain_ones(target):
    engine = Engine(target, drafters="none")
    assert inspect.iscoroutinefunction(engine.agenerate)
    with pytest.raises(TypeError, match=r"Engine\.generate\(\) .* 'unscored_tokens'"):
        engine.generate("a", unscored_tokens=3)
    with pytest.raises(OutriderError, match="chat_template_kwargs must be a mapping"):
        engine.generate([{"role": "user", "content": "a"}], chat_template_kwargs="abc")


def test_a_drafters_ability_may_be_set_on_the_instance(target):
    class Silent(Drafter):
        def guess(self, *_):
            return []

    drafter, reviews = Silent(), []
    drafter.review = lambda text, review: reviews.append(review)
    Engine(target, drafters=[drafter]).generate("a", Sampling(max_tokens=4))
    assert reviews

"""What generation_config.json says of the options that a request leaves unset."""

import dataclasses

import httpx2
import pytest
import torch
import transformers

from outrider import Engine, Model, Sampling
from outrider.convert.job import write_gguf
from tests import scripted, tiny

EVERY_OPTION = {
    "temperature": 0.7,
    "top_k": 9,
    "top_p": 0.9,
    "min_p": 0.01,
    "seed": 2**63 + 1,
    "max_tokens": 30,
    "min_tokens": 2,
    "stop": ["never"],
    "stop_tokens": [7],
    "repetition_penalty": 1.1,
    "repetition_window": 64,
    "presence_penalty": 1.5,
    "frequency_penalty": -0.5,
    "logit_bias": {40: 3},
    "logprobs": 1,
    "prompt_logprobs": 0,
    "response_format": {"type": "json_object"},
    "keep_special": ["<|start|>"],
}


def test_every_option_has_its_default_there_and_keeps_it_through_convert(folder):
    assert EVERY_OPTION.keys() == {field.name for field in dataclasses.fields(Sampling)}
    tiny.edit_json(folder / "generation_config.json", **EVERY_OPTION)
    write_gguf(Model(folder), folder / "m.gguf")
    for source in (folder, folder / "m.gguf"):
        assert Engine(source).default_sampling == Sampling(**EVERY_OPTION)


@pytest.mark.parametrize("option", ["presence_penalty", "frequency_penalty"])
def test_the_models_penalty_changes_the_answer_unless_a_request_sets_it(folder, plain, option):
    tiny.edit_json(folder / "generation_config.json", **{option: -2})
    engine, unset = Engine(folder), Sampling(max_tokens=30)
    on, off = (dataclasses.replace(unset, **{option: value}) for value in (-2, 0))
    assert engine.generate("Hi", unset).tokens == plain.generate("Hi", on).tokens
    assert engine.generate("Hi", off).tokens == plain.generate("Hi", unset).tokens
    assert engine.generate("Hi", off).tokens != engine.generate("Hi", unset).tokens


def test_biased_and_banned_tokens_give_the_text_that_transformers_gives(folder, plain):
    usual = plain.generate("Hi", Sampling(max_tokens=8)).tokens
    settings = {"bad_words_ids": [usual[:1], [tiny.END]], "sequence_bias": [[[50], 2.5]]}
    tiny.edit_json(folder / "generation_config.json", max_new_tokens=8, **settings)
    engine, prompt = Engine(Model(folder, weights="f32")), torch.tensor([plain.encode("Hi")])
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(prompt)
    assert engine.default_sampling.logit_bias == {usual[0]: -100, 50: 2.5}
    assert engine.generate("Hi").tokens == expected[0, prompt.shape[1] :].tolist() != usual


def test_the_server_leaves_the_models_defaults_in_place(folder, plain):
    settings = {"temperature": 1, "seed": 5, "presence_penalty": -2, "logit_bias": {60: 4}}
    tiny.edit_json(folder / "generation_config.json", **settings)
    with scripted.served_here(Engine(folder)) as url:
        body, key = {"prompt": "Hi", "max_tokens": 30}, {"x-api-key": "sesame"}
        reply = httpx2.post(f"{url}/v1/completions", json=body, headers=key, trust_env=False)
    expected = plain.generate("Hi", Sampling(max_tokens=30, **settings))
    assert reply.json()["choices"][0]["text"] == expected.text

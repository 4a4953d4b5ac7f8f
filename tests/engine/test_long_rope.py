"""Phi-3 turns its keys otherwise once a text outgrows the original context."""

import numpy as np
import pytest
import torch

from outrider import Engine, Model, Sampling
from tests import tiny
from tests.guessers import Oracle

ORIGINAL = 64
PROMPTS = [
    list(range(5, 5 + length)) for length in (90, 4, 50, ORIGINAL)
]  # the last two outgrow it
SAMPLING = Sampling(temperature=0.8, seed=1, max_tokens=30, min_tokens=30, logprobs=0)


@pytest.fixture(scope="module")
def phi3():
    return tiny.rounded(tiny.RANDOM_MODELS["phi3"](original_max_position_embeddings=ORIGINAL))


@pytest.fixture(scope="module")
def model(phi3, tmp_path_factory):
    return Model(tiny.save(phi3, tmp_path_factory.mktemp("phi3")), weights="bf16")


@pytest.fixture(scope="module")
def alone(model):
    return [Engine(model, drafters="none").generate(prompt, SAMPLING) for prompt in PROMPTS]


def test_each_token_has_the_probability_that_transformers_gives_it(phi3, alone):
    for prompt, result in zip(PROMPTS, alone, strict=True):
        expected = []
        for n, token in enumerate(result.tokens):
            with torch.no_grad():
                logits = phi3.float()(torch.tensor([prompt + result.tokens[:n]])).logits[0, -1]
            expected.append(logits.log_softmax(-1)[token].item())
        np.testing.assert_allclose([each.logprob for each in result.logprobs], expected, atol=0.03)


@pytest.mark.parametrize("drafter", ["oracle", "self", "model"])
def test_guesses_neighbours_and_cached_prefixes_change_no_bit(model, alone, drafter):
    answers = [(prompt, result.tokens) for prompt, result in zip(PROMPTS, alone, strict=True)]
    drafters = {
        "oracle": Oracle(answers, lambda position: position % 7 == 0),
        "self": "self(exits=1)",
        "model": f"model:{model.source}(weights=q4)",
    }
    engine = Engine(model, drafters=drafters[drafter], draft_tokens=5)
    for _ in range(2):
        results = engine.generate_many(PROMPTS, SAMPLING)
        assert [result.logprobs for result in results] == [result.logprobs for result in alone]
    assert 0 < engine.metrics.accepted < engine.metrics.drafted and engine.metrics.cached_tokens

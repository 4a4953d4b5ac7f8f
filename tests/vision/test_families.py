"""Each family that sees gives `transformers`' logits, and the same tokens however it is run."""

import numpy as np
import pytest

from outrider import Engine, Model, Sampling
from outrider.image_tokens import spans_in
from outrider.speculation.runner import Feed
from tests.guessers import Oracle
from tests.runners.test_cpu import TOLERANCE, load
from tests.seeing import FAMILIES, asking, noise, seeing_model, their_logits

WIDE, TALL = noise(0, 48, 24), noise(1, 32, 48)
SAMPLING = Sampling(max_tokens=24, min_tokens=24, temperature=0.8, seed=1, logprobs=0)
CASES = {family: (family, {}) for family in FAMILIES}
CASES["gemma4 both ways"] = "gemma4", {"use_bidirectional_attention": "vision"}


def about(first, second):
    return asking("Look:\n", first, " and\n", second, "\nWhat differs between the two of them?")


@pytest.fixture(scope="module", params=CASES)
def saved(request, tmp_path_factory):
    (family, settings), folder = CASES[request.param], tmp_path_factory.mktemp("sees")
    return folder, *seeing_model(family, folder, **settings)


def logits_after(runner, tokens):
    state = runner.open(tokens, most=0)
    assert state.reserve(len(tokens))
    return runner.forward([Feed.chain(state, tokens, outputs=len(tokens))])[0]


def distance(found, expected):
    return np.sqrt(((found - expected) ** 2).mean() / (expected**2).mean())


@pytest.mark.sweep("families")
def test_two_images_and_the_text_after_them_give_transformers_logits(saved):
    folder, model, processor = saved
    engine, runner = Engine(folder, drafters="none"), load(folder, "bf16")
    tokens = engine.encode(about(WIDE, TALL))
    theirs, expected = their_logits(model, processor, about(WIDE, TALL))
    assert list(map(int, tokens)) == theirs and len(list(spans_in(tokens))) >= 2
    found = logits_after(runner, tokens)
    assert distance(found, expected) < TOLERANCE and distance(found[-8:], expected[-8:]) < TOLERANCE
    swapped = logits_after(runner, engine.encode(about(TALL, WIDE)))
    assert distance(swapped[-8:], found[-8:]) > TOLERANCE


@pytest.mark.sweep("families")
def test_guesses_chunks_batches_and_the_cache_change_no_bit(saved):
    chats = [about(WIDE, TALL), about(WIDE, noise(2, 32, 48)), about(TALL, WIDE)]
    plain = Engine(saved[0], drafters="none")
    expected = [plain.generate(chat, SAMPLING, cache_prompt=False) for chat in chats]
    assert expected[0].logprobs != expected[1].logprobs
    answers = [(plain.encode(c), e.tokens) for c, e in zip(chats, expected, strict=True)]
    drafters = [Oracle(answers, lambda position: position % 4 == 0), "lookup", "recycle"]
    engine = Engine(saved[0], drafters=drafters, draft_tokens=4, prefill_chunk=7)
    for _ in range(2):
        results = engine.generate_many(chats, SAMPLING)
        assert [each.logprobs for each in results] == [each.logprobs for each in expected]
    assert all(each.metrics.cached_tokens for each in results)
    assert 0 < engine.metrics.accepted < engine.metrics.drafted


@pytest.mark.full
def test_llama_cpp_reads_the_same_vectors(saved):
    folder, chats = saved[0], [about(WIDE, TALL), about(WIDE, noise(2, 32, 48))]
    ours = Engine(folder, drafters="none", weights="bf16")
    on_llama = Model(folder, backend="llama.cpp", weights="f32")
    plain, greedy = Engine(on_llama, drafters="none"), Sampling(max_tokens=12, min_tokens=12)
    scores = [each.score(" They differ in colour.", after=chats[0]) for each in (ours, plain)]
    assert scores[1].total == pytest.approx(scores[0].total, 3e-3)
    expected = [plain.generate(chat, greedy, cache_prompt=False).tokens for chat in chats]
    answers = list(zip(map(plain.encode, chats), expected, strict=True))
    oracle = Oracle(answers, lambda position: position % 4 == 0)
    engine = Engine(on_llama, drafters=[oracle, "lookup"], draft_tokens=3, prefill_chunk=7)
    for _ in range(2):
        assert [each.tokens for each in engine.generate_many(chats, greedy)] == expected
    assert engine.metrics.cached_tokens and 0 < engine.metrics.accepted < engine.metrics.drafted

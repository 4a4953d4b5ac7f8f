"""The first promise: no drafter, neighbour, thread or memory limit changes a request's bits."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from outrider import Engine, Model, OutriderError, Sampling
from tests import tiny
from tests.guessers import Broken, Dice, Oracle, SecondThoughts
from tests.inside import budget_of
from tests.sweeps import quick_and_full

PROMPT = "the type of the object is the type of the object"
PAGE_BYTES = (
    2 * 2 * 2 * 32 * (16 * 2 + 4)
)  # layers, KV heads, K and V, slots, a vector and its scale
GREEDY = Sampling(max_tokens=60, min_tokens=60, logprobs=2)
SEEDED = dataclasses.replace(GREEDY, temperature=0.8, seed=5)


QUICK = {(1, 1), (2, 2), (3, 1), (5, 2), (8, 1), (16, 2)}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("draft_tokens", "threads"),
    [
        pytest.param(*case, marks=[] if case in QUICK else pytest.mark.full)
        for case in itertools.product(range(1, 17), (1, 2))
    ],
)
def test_guesses_leave_the_text_unchanged(target, draft, plain, draft_tokens, threads):
    engine = Engine(target, draft_tokens=draft_tokens, threads=threads)
    for sampling in (GREEDY, SEEDED):
        expected = plain.generate(PROMPT, sampling)
        half_right = [t if n % 10 < 7 else t ^ 1 for n, t in enumerate(expected.tokens)]
        for drafters in ("auto", f"model:{draft}", f"lookup,model:{draft}"):
            engine.forget()
            result = engine.generate(PROMPT, sampling, drafters=drafters, prediction=half_right)
            assert (result.tokens, result.text) == (expected.tokens, expected.text)
            assert result.logprobs == expected.logprobs
            assert 0 < result.metrics.accepted < result.metrics.drafted
            assert result.metrics.steps + result.metrics.accepted == 59


def test_a_path_through_second_siblings_is_accepted_and_continued(target, plain):
    expected = plain.generate(PROMPT, SEEDED)
    drafter = SecondThoughts([(plain.encode(PROMPT), expected.tokens)])
    stream = Engine(target, drafters=drafter, draft_tokens=14).stream(PROMPT, SEEDED)
    next(stream)
    assert len(next(stream).tokens) >= 3  # each accepted guess stood behind a wrong favourite
    result = stream.result()
    assert result.logprobs == expected.logprobs
    assert 0 < result.metrics.accepted < result.metrics.drafted


def test_sampled_tokens_follow_the_target_and_not_the_draft(target, draft, plain):
    engine = Engine(target, drafters=f"model:{draft}", draft_tokens=2, threads=1)
    prompt, seeds = plain.encode(PROMPT), range(1500)
    ranked = plain.generate(prompt, Sampling(max_tokens=1, logprobs=1)).tokens
    # The first token is never guessed, so the second is counted, where the first was the likeliest.
    options = [Sampling(temperature=1, seed=seed, max_tokens=3, min_tokens=0) for seed in seeds]
    results = engine.generate_many([prompt] * len(seeds), options)
    seconds = [result.tokens[1] for result in results if result.tokens[:1] == ranked]
    top = plain.generate(prompt + ranked, Sampling(max_tokens=1, logprobs=6)).logprobs[0].top
    counts = [seconds.count(entry.token) for entry in top]
    chances = np.exp([entry.logprob for entry in top])
    observed, expected = [*counts, len(seconds) - sum(counts)], [*chances, 1 - chances.sum()]
    assert len(seconds) > 150
    assert stats.chisquare(observed, np.multiply(expected, len(seconds))).pvalue > 0.001
    assert 0 < engine.metrics.accepted < engine.metrics.drafted


def test_seeded_unseeded_and_greedy_requests_share_a_batch(target, draft, plain):
    unseeded = Sampling(temperature=1, max_tokens=30, min_tokens=30)
    options = [GREEDY, SEEDED, unseeded, unseeded]
    engine = Engine(target, drafters=f"model:{draft}", draft_tokens=3)
    results = engine.generate_many([PROMPT] * 4, options)
    for result, sampling in zip(results, options, strict=True):
        solo = plain.generate(PROMPT, dataclasses.replace(sampling, seed=result.seed))
        assert result.tokens == solo.tokens
        assert 0 < result.metrics.accepted < result.metrics.drafted
    assert results[2].tokens != results[3].tokens


def maybe(strategy):
    return st.none() | strategy


token = st.integers(0, tiny.VOCAB - 1)
samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 0.7, 1.5]),
    seed=st.integers(0, 2**64 - 1),
    top_k=maybe(st.integers(1, 50)),
    top_p=maybe(st.floats(0, 1)),
    min_p=maybe(st.floats(0, 0.5)),
    max_tokens=st.integers(10, 50),
    min_tokens=maybe(st.integers(0, 10)),
    stop=maybe(st.sampled_from(["e", "th", "zq"])),
    stop_tokens=maybe(st.lists(token, max_size=5)),
    repetition_penalty=maybe(st.floats(0.5, 2)),
    repetition_window=maybe(st.integers(0, 9)),
    presence_penalty=maybe(st.floats(-2, 2)),
    frequency_penalty=maybe(st.floats(-2, 2)),
    logit_bias=maybe(st.dictionaries(token, st.floats(-10, 10), max_size=3)),
    logprobs=st.integers(0, 3),
)
prompts = st.builds(
    lambda shared, own: [*range(2, 2 + shared), *own],
    st.integers(0, 70),
    st.lists(token, min_size=1, max_size=8),
)
requests = st.tuples(
    prompts,
    samplings,
    st.sets(st.sampled_from(["good", "bad", "random", "broken", "lookup", "model"])),
    st.sampled_from(["at once", "at once", "after a chunk", "cancelled"]),
)


@quick_and_full("examples", 15, 60)
def test_any_traffic_gives_each_request_its_solo_bits_and_leaks_no_page(
    target, draft, plain, caplog, examples
):
    totals = []

    @settings(max_examples=examples)
    @given(
        traffic=st.lists(requests, min_size=2, max_size=7),
        draft_tokens=st.sampled_from([None, 1, 4, 9]),
        prefill_chunk=st.integers(1, 70),
        threads=st.integers(1, 3),
        max_sequences=st.integers(1, 6),
        pages=st.sampled_from([4, 5, 7, 100]),
    )
    def check(traffic, pages, **options):
        engine = Engine(target, drafters="none", kv_memory=pages * PAGE_BYTES, **options)
        solo = [plain.generate(prompt, sampling) for prompt, sampling, *_ in traffic]
        answers = [(r[0], result.tokens) for r, result in zip(traffic, solo, strict=True)]
        kinds = {
            "good": Oracle(answers),
            "bad": SecondThoughts(answers),
            "random": Dice(),
            "broken": Broken(),
            "lookup": "lookup",
            "model": f"model:{draft}",
        }
        streams = []
        for prompt, sampling, drafters, arrival in traffic:
            streams.append(
                engine.stream(prompt, sampling, drafters=[kinds[k] for k in sorted(drafters)])
            )
            if arrival != "at once":
                next(streams[-1])
            if arrival == "cancelled":
                streams[-1].close()
        for stream, expected, request in zip(streams, solo, traffic, strict=True):
            if request[3] != "cancelled":
                result = stream.result()
                assert dataclasses.replace(result, metrics=expected.metrics) == expected
        assert budget_of(engine).used <= pages * PAGE_BYTES
        engine.forget()
        assert budget_of(engine).used == 0
        totals.append(engine.metrics)

    check()
    total = sum(totals[1:], totals[0])
    assert 0 < total.accepted < total.drafted
    assert total.cached_tokens > 0
    assert all("Broken" in record.getMessage() for record in caplog.records)


def test_a_request_that_fails_leaves_its_neighbours_alone(target, plain):
    engine = Engine(target)
    doomed = Sampling(stop_tokens=range(tiny.VOCAB), min_tokens=1)
    good, bad = engine.stream(PROMPT, SEEDED), engine.stream(PROMPT, doomed)
    with pytest.raises(OutriderError, match="forbidden"):
        bad.result()
    assert good.result().logprobs == plain.generate(PROMPT, SEEDED).logprobs


def test_guesses_change_nothing_with_keys_and_values_of_8_bits(target, draft, plain):
    model = Model(target, kv_bits=8)
    expected = Engine(model, drafters="none").generate(PROMPT, SEEDED)
    result = Engine(model, drafters=f"model:{draft}", draft_tokens=6).generate(PROMPT, SEEDED)
    assert result.logprobs == expected.logprobs != plain.generate(PROMPT, SEEDED).logprobs
    assert 0 < result.metrics.accepted < result.metrics.drafted
    with pytest.raises(OutriderError, match="torch backend has no kv_bits"):
        Engine(model, backend="torch")
    with pytest.raises(OutriderError, match="kv_bits must be 8 or 16"):
        Model(target, kv_bits=4)

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from outrider import OutriderError, Sampling, _core
from outrider.sampling.logits import ArrayRow
from outrider.sampling.sampler import Sampler, logprob_of
from tests import tiny

LOGITS = np.random.default_rng(0).normal(0, 2, 200).astype(np.float32)
MODEL = tiny.random_llama()


def sampler(prompt=(3, 4), seed=0, **options):
    return Sampler(Sampling(**options), seed, prompt, end_tokens=[1])


def test_the_lowest_id_wins_a_tie_and_the_smallest_lead_counts():
    logits = np.array([0, 5, 2, 5], np.float32)
    assert sampler().pick(logits) == 1
    logits[3] = np.nextafter(logits[3], np.float32(6))
    assert sampler().pick(logits) == 3


@pytest.mark.parametrize("options", [{}, {"top_k": 6}, {"top_p": 0.8}, {"min_p": 0.1}])
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_picks_follow_the_distribution(options, varied):
    logits, options = LOGITS[:12] / 2, options | {"temperature": 0.8}
    one = sampler(**options)
    picks = [
        (sampler(seed=n, **options) if varied == "seed" else one).pick(logits) for n in range(3000)
    ]
    chances = special.softmax(one.process(ArrayRow(logits)).values.astype(float) / 0.8)
    counts = np.bincount(picks, minlength=12)
    assert not counts[chances == 0].any()
    assert stats.chisquare(counts[chances > 0], 3000 * chances[chances > 0]).pvalue > 0.001


@settings(max_examples=150)
@given(
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.integers(1, 250),
    top_p=st.sampled_from([0.0, 0.1, 0.5, 0.9, 0.99, 1.0]),
    min_p=st.sampled_from([0.0, 0.02, 0.3, 1.0]),
    penalty=st.sampled_from([0.7, 1.0, 1.8]),
    min_tokens=st.integers(0, 1),
)
def test_processors_agree_with_transformers(temperature, top_k, top_p, min_p, penalty, min_tokens):
    prompt, bias = [3, 4, int(LOGITS.argmax())], {1: 6.0, 4: 3.5, 9: -2.0}
    config = transformers.GenerationConfig(
        do_sample=True,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=penalty,
        min_new_tokens=min_tokens,
        sequence_bias={(token,): value for token, value in bias.items()},
    )
    config._eos_token_tensor = torch.tensor([1])
    # Their own factory, so that the order is theirs too.
    processors = MODEL._get_logits_processor(config, len(prompt), device="cpu")
    expected = processors(torch.tensor([prompt]), torch.tensor(LOGITS)[None])[0].numpy()
    ours = sampler(
        prompt,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=penalty,
        min_tokens=min_tokens,
        logit_bias=bias,
    )
    np.testing.assert_allclose(
        ours.process(ArrayRow(LOGITS)).values / temperature, expected, rtol=1e-5
    )


def test_presence_and_frequency_count_the_output_and_not_the_prompt():
    one, logits = (
        sampler([0], presence_penalty=0.5, frequency_penalty=0.25),
        np.float32([1, 9, 8.1]),
    )
    assert [one.pick(logits) for _ in range(3)] == [1, 1, 2]
    np.testing.assert_allclose(one.process(ArrayRow(logits)).values, [1, 8, 7.35])


@pytest.mark.parametrize("temperature", [1e-300, 1e-9, 100])
def test_extreme_temperatures_still_pick(temperature):
    assert sampler(temperature=temperature, top_p=0.001, min_p=0.5).pick(LOGITS) == LOGITS.argmax()


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_p": 0.5, "top_k": 2}])
def test_logits_that_are_not_numbers_are_an_error(options):
    with pytest.raises(OutriderError, match="NaN"):
        sampler(**options).pick(np.full(5, np.nan, np.float32))


def test_logprobs_are_the_log_softmax():
    expected, found = special.log_softmax(LOGITS), logprob_of(LOGITS, 7, 3)
    assert found.logprob == pytest.approx(expected[7], abs=1e-5)
    assert [entry.token for entry in found.top] == np.argsort(-LOGITS)[:3].tolist()
    assert found.top[0].logprob == pytest.approx(expected.max(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-0.1, float("nan"), float("inf"), "1", 10**400)],
        *[("max_tokens", value) for value in (0, 1.5, True)],
        *[("stop", value) for value in ("", [3], 3, ["a"] * 65)],
        *[("logit_bias", value) for value in ({1: float("nan")}, {-1: 1}, {"a": 1}, [1])],
        ("top_k", -1),
        ("top_p", 1.1),
        ("min_p", -1),
        ("seed", -1),
        ("seed", 2**64),
        ("min_tokens", 11),
        ("stop_tokens", [-1]),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("logprobs", 101),
    ],
)
def test_an_option_out_of_range_is_refused_by_name(name, value):
    with pytest.raises(OutriderError, match=name):
        Sampling(**{"max_tokens": 10, name: value})


@pytest.mark.parametrize("spread", [0.3, 3, 12], ids=["flat", "usual", "peaked"])
@pytest.mark.parametrize("top_k", [0, 40, 3000])
def test_threads_truncate_a_large_vocabulary_as_sorting_it_does(spread, top_k):
    random = np.random.default_rng(top_k)
    logits = np.round(random.normal(0, spread, 50_001), 2).astype(np.float32)  # with ties
    logits[random.integers(0, len(logits), 500)] = -np.inf
    descending = np.sort(logits)[::-1]
    left = descending[descending >= descending[top_k - 1]].astype(np.float64)
    weights = np.exp((left - left[0]) / 0.8)
    for top_p, min_p in [(0.9, 0), (0.3, 0), (1, 0.05), (0.95, 0.01)]:
        last = min(np.searchsorted(np.cumsum(weights), top_p * weights.sum()), len(left) - 1)
        floor = max(left[last], left[weights >= min_p][-1])
        for pool in (None, _core.Pool(3)):
            kept = _core.truncate(logits, 0.8, top_k, top_p, min_p, pool)
            assert np.array_equal(kept, np.where(logits >= floor, logits, -np.inf))


@pytest.mark.parametrize(("window", "expected"), [(None, [3, 4]), (2, [0, 1]), (0, [0, 0])])
def test_the_repetition_penalty_looks_only_at_its_window(window, expected):
    sampler = Sampler(Sampling(repetition_penalty=9, repetition_window=window), 0, [0, 1, 2], ())
    assert [sampler.pick(np.array([7, 6, 5, 4, 3], np.float32)) for _ in expected] == expected

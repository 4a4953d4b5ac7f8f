"""What the torch backend does on a GPU: few reads from it, and what happens when it is full."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider import Engine, Model, OutriderError, Sampling
from outrider.drafters import DraftModel
from outrider.runners.transformers.device import sampling as device_sampling
from outrider.runners.transformers.device.logits import Reader
from outrider.runners.transformers.fixed_step import FixedStep
from tests import shipped, tiny
from tests.guessers import SecondThoughts
from tests.inside import budget_of, runner_of, scheduler_of
from tests.runners.test_transformers import MODELS, PROMPTS, SAMPLING, answers_of, speculating

READS = ("tolist", "item", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__")
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "seed": 3}
PENALISED = {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "logit_bias": {9: 1}}


def reads_by_pass(engine, monkeypatch):
    """Return a list that gets, for each pass, how often a tensor's values went to the host."""
    counts, runner = [], runner_of(engine)
    for name, original in [(name, getattr(torch.Tensor, name)) for name in READS]:

        def read(tensor, *arguments, read=original):
            counts[-1] += 1
            return read(tensor, *arguments)

        monkeypatch.setattr(torch.Tensor, name, read)
    forward = runner.forward
    monkeypatch.setattr(runner, "forward", lambda feeds: counts.append(0) or forward(feeds))
    return counts


@pytest.mark.parametrize(
    "options", [{}, SAMPLED, PENALISED, SAMPLED | PENALISED | {"logprobs": 3}], ids=str
)
def test_a_pass_reads_from_the_device_once(as_on_a_gpu, target, monkeypatch, options):
    sampling = Sampling(max_tokens=24, min_tokens=24, **options)
    engine = Engine(Model(MODELS["llama"](), tokenizer=target), drafters="none", draft_tokens=6)
    plain = engine.generate(PROMPTS[0], sampling)
    drafters = [SecondThoughts([(PROMPTS[0], plain.tokens)]), "recycle"]  # which wants top tokens
    counts = reads_by_pass(engine, monkeypatch)
    result = engine.generate(PROMPTS[0], sampling, drafters=drafters)
    assert result.tokens == plain.tokens
    assert 0 < result.metrics.accepted < result.metrics.drafted
    assert counts[1:] == [1] * result.metrics.steps  # the first pass shows what will be asked


def test_the_mtp_layer_reads_once_for_each_of_its_steps(as_on_a_gpu, tmp_path, monkeypatch):
    model = tiny.rounded(tiny.random_llama()).requires_grad_(False)
    shipped.save_mtp(tiny.save(model, tmp_path), model)
    engine = Engine(tmp_path, backend="torch", drafters=f"mtp:{tmp_path}", draft_tokens=1)
    counts = reads_by_pass(engine, monkeypatch)
    result = engine.generate(PROMPTS[0], SAMPLING)
    assert result.metrics.drafted > 10 and set(counts[1:-2]) == {2}


@pytest.fixture(scope="module")
def host_and_device(target):
    engines = [Engine(Model(MODELS["llama"](), tokenizer=target), draft_tokens=7) for _ in "hd"]
    runner_of(engines[1]).reader = Reader()
    return engines


@settings(max_examples=15)
@given(
    st.builds(
        Sampling,
        seed=st.integers(0, 2**64 - 1),
        temperature=st.sampled_from([0, 0.7, 1.5]),
        top_k=st.sampled_from([0, 5]),
        repetition_penalty=st.sampled_from([1, 1.4]),
        repetition_window=st.sampled_from([None, 0, 2]),
        presence_penalty=st.sampled_from([0, -1.5]),
        frequency_penalty=st.sampled_from([0, 0.7]),
        logit_bias=st.sampled_from([{}, {20: 6, 21: 7}]),
        stop_tokens=st.just([20]),
        min_tokens=st.integers(4, 12),
        max_tokens=st.just(12),
        logprobs=st.just(2),
    )
)
def test_a_whole_tree_is_sampled_as_the_host_samples_row_by_row(host_and_device, sampling):
    host, device = host_and_device
    expected = host.generate(PROMPTS[1], sampling, drafters="none")
    guesser = SecondThoughts([(PROMPTS[1], expected.tokens)])
    result = device.generate(PROMPTS[1], sampling, drafters=guesser)
    assert result.tokens == expected.tokens and result.metrics.accepted
    assert device.metrics.accepted < device.metrics.drafted
    for found, wanted in zip(result.logprobs, expected.logprobs, strict=True):
        assert found.logprob == pytest.approx(wanted.logprob, abs=1e-3)
        assert [each.token for each in found.top] == [each.token for each in wanted.top]


def running_out(model, is_too_much):
    """Fail in the last layer, when the others have already written to the cache."""
    failures = []

    def hook(_, arguments):
        if is_too_much(rows := arguments[0].shape[1]):
            failures.append(rows)
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.model.layers[-1].register_forward_pre_hook(hook)
    return failures


@pytest.mark.parametrize("most_rows", [5, 2])
def test_a_full_device_gets_smaller_passes_and_no_request_fails(target, most_rows):
    engine, answers = speculating(model := MODELS["llama"](), target, answers_of("llama"))
    is_full = True
    failures = running_out(model, lambda rows: is_full and rows > most_rows)
    results = engine.generate_many(PROMPTS, SAMPLING)
    assert [result.tokens for result in results] == [answer for _, answer in answers]
    assert 0 < len(failures) < 20
    assert most_rows == 2 or 0 < engine.metrics.accepted < engine.metrics.drafted
    is_full = False  # and an idle engine has its usual limits again
    assert max(len(chunk.tree) for chunk in engine.stream(PROMPTS[0], SAMPLING)) == 3


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_cached_prefixes_go_first(target, family):
    engine, answers = speculating(model := MODELS[family](), target, answers_of(family))
    engine.generate_many(PROMPTS, SAMPLING)
    budget = budget_of(engine)
    failures = running_out(model, lambda rows: rows > 2 and budget.idle and not failures)
    chunks = list(engine.stream(PROMPTS[0], SAMPLING))
    assert failures and [token for chunk in chunks for token in chunk.tokens] == answers[0][1]
    assert max(len(chunk.tree) for chunk in chunks[2:]) == 3  # the trees have not shrunk
    assert engine.generate(PROMPTS[1], SAMPLING).metrics.cached_tokens == 0


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_only_when_not_even_one_row_fits_does_a_request_fail(target, family):
    engine, _ = speculating(model := MODELS[family](), target, answers_of(family))
    running_out(model, lambda rows: True)
    with pytest.raises(OutriderError, match="ran out of memory"):
        engine.generate(PROMPTS[0], SAMPLING)


def failing_once(monkeypatch, owner, name):
    """Return a list, which is empty once that function has run out of memory."""
    original, due = getattr(owner, name), [True]

    def function(*arguments):
        if due and due.pop():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(*arguments)

    monkeypatch.setattr(owner, name, function)
    return due


@pytest.mark.parametrize(
    "place", [(device_sampling, "cut"), (device_sampling, "gumbel"), (FixedStep, "_new_cache")]
)
def test_neither_sampling_nor_a_fixed_cache_needs_to_fit(as_on_a_gpu, target, monkeypatch, place):
    sampling, prompt = Sampling(max_tokens=9, logprobs=1, **SAMPLED), PROMPTS[0] * 2
    engine = Engine(Model(MODELS["llama"](), tokenizer=target), drafters="none")
    expected = engine.generate(prompt, sampling).tokens
    runner_of(engine).fixed_step.drop_unused_caches()
    due = failing_once(monkeypatch, *place)
    assert engine.generate(prompt, sampling).tokens == expected and not due


def test_a_draft_model_that_ran_out_of_memory_goes_on_after_eviction(target, caplog):
    small = tiny.random_llama(noise=0.12)
    drafter = DraftModel(Model(small, tokenizer=target))
    engine = Engine(Model(tiny.random_llama(), tokenizer=target), drafters=drafter, draft_tokens=2)
    usual = engine.generate(PROMPTS[0], SAMPLING)
    failures = running_out(small, lambda rows: not failures)
    result = engine.generate(PROMPTS[0], SAMPLING)
    assert failures and result.tokens == usual.tokens and "left out" not in caplog.text
    assert usual.metrics.accepted / 2 < result.metrics.accepted < result.metrics.drafted


def test_limits_lift_while_the_engine_stays_busy(target):
    engine, answers = speculating(model := MODELS["llama"](), target, answers_of("llama"))
    running_out(model, lambda rows: scheduler_of(engine).counts[0] > 1)
    results = engine.generate_many([PROMPTS[0]] + [PROMPTS[1]] * 2, SAMPLING)
    assert [result.tokens for result in results] == [answers[n][1] for n in (0, 1, 1)]
    assert all(0 < result.metrics.accepted < result.metrics.drafted for result in results)

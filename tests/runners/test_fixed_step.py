"""The step of fixed shape. A CPU does not use it, but can run all of it except the capture."""

import logging
import threading

import pytest
import torch

from outrider import Sampling
from outrider.runners.transformers import fixed_step
from outrider.runners.transformers.probe import probe_fixed_step
from tests import tiny
from tests.guessers import SecondThoughts
from tests.inside import runner_of
from tests.runners.test_transformers import DEVICES, MODELS, PROMPTS, SAMPLING, speculating

pytestmark = pytest.mark.parametrize("device", DEVICES[:2])


def with_fixed_step(model, target, device):
    engine, answers = speculating(model.to(device), target)
    runner = runner_of(engine)
    runner.fixed_step = runner.fixed_step or probe_fixed_step(runner._network)
    return engine, answers, runner.fixed_step


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "mistral", "gpt2"])
def test_it_gives_generates_tokens_while_sequences_move_in_grow_and_move_out(
    target, family, device, monkeypatch
):
    monkeypatch.setattr(fixed_step, "FEWEST_SLOTS", 16)
    model = MODELS.get(family, tiny.RANDOM_MODELS[family])()
    engine, answers, step = with_fixed_step(model, target, device)
    assert model.config._attn_implementation != "outrider"
    branching = engine.generate(PROMPTS[0], SAMPLING, drafters=SecondThoughts(answers))
    assert branching.tokens == answers[0][1] and branching.metrics.tree_gain > 1
    assert step._passes > branching.metrics.steps and len(step._caches) > 1

    context = engine.context(PROMPTS[1])
    first = context.generate(Sampling(max_tokens=9, min_tokens=9, repetition_penalty=1.5))
    shorter = Sampling(max_tokens=5, min_tokens=5, repetition_penalty=1.5)
    results = engine.generate_many(PROMPTS, [shorter, SAMPLING])  # the second goes on alone
    assert [r.tokens for r in results] == [answers[0][1][:5], answers[1][1]]
    assert first.tokens + context.generate(shorter).tokens == answers[1][1][:14]
    assert 0 < engine.metrics.accepted < engine.metrics.drafted
    assert bool(step._graphs) == (device == "cuda")


def test_a_sequence_that_is_moved_out_keeps_its_keys(target, device):
    engine, _, step = with_fixed_step(MODELS["llama"](), target, device)
    runner = runner_of(engine)

    def read(state, tokens):
        logits = step.forward(fixed_step.Feed.chain(state, tokens, 1))
        state.commit(range(len(tokens)))
        return logits

    alone, interrupted = runner.open([]), runner.open([])
    expected = [read(alone, tokens) for tokens in ([5, 6, 7], [8])][-1]
    read(interrupted, [5, 6, 7])
    read(runner.open([]), [1, 2, 3, 4])
    assert torch.equal(read(interrupted, [8]), expected)


def test_a_model_that_it_cannot_run_keeps_its_own_pass(target, device, caplog):
    caplog.set_level(logging.INFO, "outrider")
    engine, answers, step = with_fixed_step(tiny.RANDOM_MODELS["gemma2"](), target, device)
    assert step is None and "a cap or sinks" in caplog.text
    assert engine.generate(PROMPTS[0], SAMPLING).tokens == answers[0][1]


@pytest.mark.full
def test_layers_compile_whole_and_500_mixed_steps_compile_nothing_more(target, device, monkeypatch):
    monkeypatch.setattr(fixed_step, "FEWEST_SLOTS", 32)
    engine, answers, step = with_fixed_step(MODELS["llama"](), target, device)
    graphs = []
    step.compile(lambda graph, _: graphs.append(graph) or graph.forward)
    assert len(graphs) == 2  # for the first size, and for all sizes
    for length in range(1, 200, 7):
        engine.generate(list(range(3, 3 + length)), SAMPLING, drafters="lookup")
    assert engine.generate(PROMPTS[0], SAMPLING).tokens == answers[0][1]
    assert engine.metrics.steps > 500 and len(graphs) == 2


def test_without_a_compiler_it_says_so_once_and_goes_on(target, device, caplog, monkeypatch):
    def missing(*_, **__):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", missing)
    monkeypatch.setattr(fixed_step, "_PASSES_BEFORE_COMPILING", 3)
    engine, answers, _ = with_fixed_step(MODELS["llama"](), target, device)
    assert engine.generate(PROMPTS[0], SAMPLING).tokens == answers[0][1]
    for thread in threading.enumerate():
        if thread.name == "outrider-compiler":
            thread.join()
    assert caplog.text.count("Going on without torch.compile: No working C++") == 1

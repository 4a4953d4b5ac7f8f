"""Recurrent layers on the native backend: snapshots, their memory, and drafting."""

import numpy as np
import pytest

from outrider import Engine, Model, OutriderError
from outrider.runners.cpu.programs import Programs
from outrider.speculation.runner import Feed
from tests import tiny
from tests.engine.test_scheduling import exactly
from tests.guessers import Oracle, SecondThoughts
from tests.inside import budget_of, runner_of
from tests.runners.test_cpu import TOKENS, load, read

PROMPT = [2 + n * n % 307 for n in range(70)]
SAMPLING = exactly(30, logprobs=0, temperature=1, seed=0)
THINKING = tiny.TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")


@pytest.fixture(scope="module", params=["qwen3_5_text", "lfm3"])
def hybrid(request, tmp_path_factory):
    return tiny.save(tiny.RANDOM_MODELS[request.param](), tmp_path_factory.mktemp("hybrid"))


def test_every_kind_of_drafter_leaves_the_bits_unchanged(hybrid, tmp_path):
    expected = Engine(hybrid, drafters="none").generate(PROMPT, SAMPLING)
    family = "lfm3" if "lfm3" in (hybrid / "config.json").read_text() else "qwen3_5_text"
    sibling = tiny.save(tiny.RANDOM_MODELS[family](noise=0.05), tmp_path)
    siblings_first = SecondThoughts([(PROMPT, expected.tokens)])
    for drafters in (
        siblings_first,
        f"model:{sibling}",
        "self(skip=2)",
        "self(exits=2, confidence=0)",
    ):
        result = Engine(hybrid, drafters=drafters, draft_tokens=6).generate(PROMPT, SAMPLING)
        assert result.logprobs == expected.logprobs
        assert 0 < result.metrics.accepted < result.metrics.drafted


def test_the_next_turn_reuses_all_but_the_last_exchange_when_its_thinking_is_dropped(hybrid):
    engine = Engine(Model(hybrid, chat_template=THINKING), drafters="none")
    chat = [{"role": "user", "content": "xz" * 50}]
    engine.generate(chat, SAMPLING)
    up_to_the_answer = len(engine.encode(engine.render(chat).removesuffix("<think>\n")))
    chat += [{"role": "assistant", "content": "Trimmed."}, {"role": "user", "content": "More?"}]
    resumed = engine.generate(chat, SAMPLING)
    assert resumed.metrics.cached_tokens == up_to_the_answer > 100
    engine.forget()
    assert engine.generate(chat, SAMPLING).logprobs == resumed.logprobs


def test_snapshots_count_against_kv_memory_and_their_eviction_changes_nothing(hybrid):
    roomy = Engine(hybrid, drafters="none")
    expected, runner = roomy.generate(PROMPT, SAMPLING), runner_of(roomy)
    state, pages = runner._recurrent.shape.bytes, sum(4 * k.block_bytes for k in runner._kinds())
    assert roomy.status().kv_bytes >= 4 * state  # at 32, 64, the prompt's end and the answer's

    oracle = Oracle([(PROMPT, expected.tokens)], lambda position: position % 7 == 0)
    limit = state + pages + 5 * runner._recurrent.record_bytes
    tight = Engine(hybrid, drafters=oracle, draft_tokens=4, kv_memory=limit)
    for result in tight.generate_many([PROMPT] * 3, SAMPLING):
        assert result.logprobs == expected.logprobs
        assert 0 < result.metrics.accepted < result.metrics.drafted
    assert tight.status().kv_bytes <= limit
    with pytest.raises(OutriderError, match="kv_memory"):
        Engine(hybrid, drafters="none", kv_memory=state).generate(PROMPT, SAMPLING)


@pytest.mark.parametrize("drafter", ["oracle", "self(skip=2)"])
def test_each_guesss_record_counts_against_kv_memory(hybrid, monkeypatch, drafter):
    plain = Engine(hybrid, drafters="none")
    expected, kind = plain.generate(PROMPT, SAMPLING), runner_of(plain)._recurrent
    pages = sum(4 * each.block_bytes for each in runner_of(plain)._kinds())
    limit = 3 * (kind.block_bytes + pages) + 12 * kind.record_bytes
    if drafter == "oracle":
        drafter = Oracle([(PROMPT, expected.tokens)], lambda position: position % 7 == 0)
    engine = Engine(hybrid, drafters=drafter, draft_tokens=16, kv_memory=limit)
    budget, recorded = budget_of(engine), []

    def run(programs, work, *others, run=Programs.run):
        for state, _ in work:
            recorded.append(len(state._parents) - state._recurrent.settled)
            assert recorded[-1] <= state._recurrent._record_count and budget.used <= limit
        return run(programs, work, *others)

    monkeypatch.setattr(Programs, "run", run)
    for result in engine.generate_many([PROMPT] * 3, SAMPLING):
        assert result.logprobs == expected.logprobs
    assert 0 < engine.metrics.accepted < engine.metrics.drafted and max(recorded) > 2
    engine.forget()
    assert engine.status().kv_bytes == 0


def test_a_text_is_scored_in_smaller_chunks_where_its_records_would_not_fit(hybrid):
    plain = Engine(hybrid, drafters="none")
    runner = runner_of(plain)
    pages = sum(5 * each.block_bytes for each in runner.attention_kinds)
    limit = pages + runner._recurrent.block_bytes + 4 * runner._recurrent.record_bytes
    assert Engine(hybrid, drafters="none", kv_memory=limit).score(TOKENS[:90]) == plain.score(
        TOKENS[:90]
    )


def test_a_state_that_is_shared_between_reserving_and_a_pass_leaves_no_wrong_snapshot(hybrid):
    runner = load(hybrid)
    expected, state = read(runner, TOKENS[:50]), runner.open([])
    read(runner, TOKENS[:20], state=state)
    assert state.reserve(10)
    state.share()  # as the scheduler does when a request with the same beginning arrives
    runner.forward([Feed.chain(state, TOKENS[20:30])])
    state.commit(range(10))
    later = runner.open(TOKENS[:25])
    resumed = len(later.tokens)
    np.testing.assert_array_equal(read(runner, TOKENS[resumed:50], state=later), expected[resumed:])

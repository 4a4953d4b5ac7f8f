"""What the prefix tree and each kind of cache save, and that the text never shows it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider import Engine, Model, Sampling
from outrider.cache.budget import Block, Budget
from outrider.cache.kinds import CacheKind, SlidingAttention, Snapshot
from outrider.cache.prefix_tree import PrefixTree, release
from outrider.tokens import shared_length
from tests import tiny
from tests.engine.test_same_output import PAGE_BYTES
from tests.engine.test_scheduling import Gate, exactly
from tests.guessers import Oracle
from tests.inside import runner_of, scheduler_of, worker_of
from tests.runners.test_transformers import MODELS, SAMPLING, generated
from tests.sweeps import quick_and_full

TEXT = [2 + n * n % 307 for n in range(900)]


def counting_rows(engine):
    runner, rows = runner_of(engine), []
    forward = runner.forward
    runner.forward = lambda feeds: rows.append(sum(len(f.tokens) for f in feeds)) or forward(feeds)
    return rows


@pytest.mark.sweep("families")
def test_requests_that_arrive_together_read_their_shared_prefix_once(long_model):
    engine, alone = Engine(long_model, drafters="none"), Engine(long_model, drafters="none")
    prompts = [TEXT[:800]] * 6 + [[*TEXT[:500], 7, 8], [*TEXT[:500], 9]]
    options = [exactly(3, seed=n, temperature=1, logprobs=0) for n in range(8)]
    rows, results = counting_rows(engine), engine.generate_many(prompts, options)
    assert 800 < sum(rows) < 830
    for result, prompt, each in zip(results, prompts, options, strict=True):
        alone.forget()
        assert result.logprobs == alone.generate(prompt, each).logprobs


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("changed", [5, 40, 100, 400])
def test_a_prompt_that_differs_only_near_its_end_reuses_most_of_the_last(
    long_model, backend, changed
):
    engine = Engine(long_model, drafters="none", backend=backend)
    engine.generate(TEXT, exactly(70))
    prompt, sampling = [*TEXT[:-changed], *[1] * changed], exactly(2, logprobs=0)
    result = engine.generate(prompt, sampling)
    assert len(TEXT) - result.metrics.cached_tokens <= 2 * changed + 64
    if backend == "native":
        assert result.logprobs == engine.generate(prompt, sampling, cache_prompt=False).logprobs


@pytest.mark.sweep("families")
def test_chats_that_take_turns_all_stay_cached(long_model):
    engine, chats = Engine(long_model, drafters="none"), [[n, *TEXT[:600]] for n in range(3)]
    for turn in range(3):
        for chat in chats:
            result = engine.generate(chat, exactly(10))
            assert result.metrics.cached_tokens == (len(chat) - 3 if turn else 0)
            chat += [*result.tokens, 5, 6]


@pytest.mark.sweep("families")
def test_another_question_after_the_same_system_prompt_reuses_it(long_model):
    engine, system = Engine(long_model, drafters="none"), {"role": "system", "content": "xz" * 100}
    chats = [[system, {"role": "user", "content": letter * 150}] for letter in "qj"]
    cached = [engine.generate(chat, exactly(2)).metrics.cached_tokens for chat in chats]
    assert cached == [0, shared_length(*map(engine.encode, chats))] and cached[1] > 200


def test_sliding_layers_free_what_lies_behind_their_window(tmp_path):
    folder = tiny.save(tiny.RANDOM_MODELS["mistral"](max_position_embeddings=1024), tmp_path)
    sampling = exactly(300, logprobs=0, temperature=1, seed=0)
    roomy = Engine(folder, drafters="none")
    expected = roomy.generate(TEXT[:600], sampling)
    assert roomy.status().kv_bytes <= 14 * PAGE_BYTES  # with resume points; all would take 29
    oracle = Oracle([(TEXT[:600], expected.tokens)], lambda position: position % 5 == 0)
    tight = Engine(folder, drafters=oracle, draft_tokens=6, kv_memory=5 * PAGE_BYTES)
    result = tight.generate(TEXT[:600], sampling)
    assert result.logprobs == expected.logprobs
    assert 0 < result.metrics.accepted < result.metrics.drafted


@quick_and_full("examples", 2, 5)
def test_any_traffic_gives_the_bits_of_a_fresh_engine(long_model, examples):
    fresh = Engine(long_model, drafters="none")
    fresh.generate([5] * 20, exactly(1))
    block_bytes = min(fresh.status().kv_bytes, 2 * PAGE_BYTES)
    prompt = st.builds(
        lambda n, own: TEXT[:n] + own, st.integers(1, 150), st.lists(st.integers(2, 4), max_size=40)
    )

    @settings(max_examples=examples)
    @given(
        st.lists(prompt, min_size=2, max_size=6), st.sampled_from([14, 18, 99]), st.integers(1, 4)
    )
    def check(prompts, pages, max_sequences):
        options = {"kv_memory": pages * block_bytes, "max_sequences": max_sequences}
        sampling, expected = exactly(40, logprobs=0), []
        for each in prompts:
            fresh.forget()
            expected.append(fresh.generate(each, sampling).logprobs)
        with Engine(
            long_model, drafters=f"lookup,model:{long_model}", draft_tokens=3, **options
        ) as engine:
            assert [r.logprobs for r in engine.generate_many(prompts * 2, sampling)] == expected * 2
            assert engine.status().kv_bytes <= pages * block_bytes
            engine.forget()
            assert engine.status().kv_bytes == 0

    check()


def test_a_request_that_does_not_fit_yet_evicts_nothing(target):
    engine, gate = Engine(target, drafters="none", draft_tokens=1, kv_memory=7 * PAGE_BYTES), Gate()
    engine.generate([9] * 60, exactly(1))
    running = engine.stream([8] * 100, exactly(20), drafters=gate)
    assert gate.reached.wait(30)
    waiting = engine.stream([7] * 150, exactly(1))  # 5 pages, where the running one leaves 3
    status = worker_of(engine).submit(lambda: scheduler_of(engine).step() or engine.status())
    gate.open.set()
    assert status.result()[:4] == (1, 1, 6 * PAGE_BYTES, 2 * PAGE_BYTES)
    assert running.result().tokens and waiting.result().tokens


def test_a_bounded_prefix_cache_keeps_what_requests_share_and_stays_flat(target):
    engine = Engine(target, drafters="none")
    engine.bound_prefix_cache()
    results = [engine.generate([*TEXT[:64], n, *TEXT[:20]], exactly(1)) for n in range(2, 60)]
    assert min(result.metrics.cached_tokens for result in results[1:]) >= 64
    assert engine.status().kv_bytes <= 16 * PAGE_BYTES


@pytest.mark.parametrize("family", ["lfm2", "mamba2"])
def test_a_recurrent_model_resumes_from_snapshots(target, family):
    model = MODELS[family]()
    engine = Engine(Model(model, tokenizer=target), drafters="none")
    engine.bound_prefix_cache()

    def cached(*prompts):
        results = engine.generate_many(prompts, SAMPLING)
        assert [r.tokens for r in results] == [generated(model, prompt) for prompt in prompts]
        return [result.metrics.cached_tokens for result in results]

    assert cached(TEXT[:120], TEXT[:120]) == [0, 119]
    assert cached([*TEXT[:100], 5, 5]) == [64]  # a doubling, and then it notes where the two part
    assert cached([*TEXT[:100], 6, 6]) == [100]
    assert engine.status().cached_kv_bytes > 0
    engine.forget()
    assert engine.status().kv_bytes == 0


def test_torch_keeps_any_number_of_sequences_within_kv_memory(target):
    model = MODELS["llama"]()
    for kv_memory, expected in ((None, 59), (6 * 2 * PAGE_BYTES, 0)):
        engine = Engine(Model(model, tokenizer=target), drafters="none", kv_memory=kv_memory)
        for n in (*range(2, 10), 2):
            result = engine.generate([n] * 60, Sampling(max_tokens=2))
        assert result.metrics.cached_tokens == expected


texts = st.builds(
    lambda n, own: [0] * n + own, st.integers(0, 100), st.lists(st.integers(0, 1), max_size=40)
)


@given(
    st.lists(texts, max_size=6),
    texts,
    st.sampled_from([CacheKind(), Snapshot(), SlidingAttention(1, 1, 8, 40, pool=None)]),
)
def test_a_match_is_the_longest_that_a_plain_search_finds(earlier, text, kind):
    tree = PrefixTree(budget := Budget(1000))
    for each in filter(None, earlier):
        first = 0 if kind.resumes_mid_page else kind.first_page(len(each))
        release(tree.insert(each, None, kind, first, lambda page: Block(page, 1, budget)))
    usable = [each for each in earlier if kind.resumes_mid_page or each == text[: len(each)]]
    match = tree.match(text, None, [kind])
    assert match.length == max((shared_length(each, text) for each in usable), default=0)
    assert all(block.value == page for page, block in enumerate(match.blocks[kind]) if block)
    assert tree.match(text, "another salt", [kind]).length == 0
    release(match.blocks[kind])
    assert budget.idle == budget.used
    tree.clear()
    assert budget.used == 0 and not tree._roots

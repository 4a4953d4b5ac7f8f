import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider import Model, _core
from outrider.architectures import ARCHITECTURES
from outrider.models.checkpoint import Checkpoint
from outrider.runners.cpu.runner import CpuRunner
from outrider.runners.runtime import Runtime
from outrider.speculation.runner import Feed
from tests import tiny

TOLERANCE = 0.003  # at bf16, where only attention rounds
LONG = np.random.default_rng(0).integers(0, tiny.VOCAB, 300).tolist()
TOKENS = LONG[:100]


@pytest.fixture(scope="module", params=sorted(ARCHITECTURES))
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family):
    """Every other family has its head tied to its embedding."""
    tied = sorted(ARCHITECTURES).index(family) % 2 == 0
    longest = {"n_positions" if family == "gpt2" else "max_position_embeddings": 512}
    return tiny.rounded(tiny.RANDOM_MODELS[family](tie_word_embeddings=tied, **longest))


@pytest.fixture(scope="module")
def each(family, model, tmp_path_factory):
    return tiny.save(model, tmp_path_factory.mktemp(family))


def load(folder, weights="q8", threads=1, max_context=None, **options):
    model = Model(folder, weights=weights, **options)
    return CpuRunner(Checkpoint.find(model, offline=True), model, Runtime(threads), max_context)


def read(runner, tokens, chunk=1000, state=None):
    state, logits = state or runner.open(tokens[:-1], most=0), []
    for start in range(0, len(tokens), chunk):
        part = tokens[start : start + chunk]
        assert state.reserve(len(part))
        logits += runner.forward([Feed.chain(state, part, outputs=len(part))])
        state.commit(range(len(part)))
    return np.concatenate(logits)


def error(found, model):
    """The root mean square difference from transformers, against the logits' own."""
    with torch.no_grad():
        expected = model.float()(torch.tensor([LONG[: len(found)]])).logits[0].numpy()
    return np.sqrt(((found - expected) ** 2).mean() / (expected**2).mean())


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"tie_word_embeddings": True}),
        (torch.float16, {"num_key_value_heads": 4, "head_dim": 24}),
        (torch.float32, {"num_key_value_heads": 1, "head_dim": 8, "intermediate_size": 88}),
        (torch.float32, {"attention_bias": True, "mlp_bias": True}),
        (torch.float32, {"hidden_size": 48, "num_attention_heads": 6, "vocab_size": 333}),
    ],
)
def test_sharded_checkpoints_match_transformers(tmp_path, dtype, settings):
    model = tiny.random_llama(**settings).to(dtype)
    tiny.save(model, tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert error(read(load(tmp_path), TOKENS), model) < 0.04


def test_every_architecture_matches_transformers(model, each):
    assert error(read(load(each, "bf16"), LONG, chunk=128), model) < TOLERANCE
    routed = any("experts" in name for name, _ in model.named_parameters())
    assert error(read(load(each), TOKENS), model) < (0.15 if routed else 0.08)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", {"rope_scaling": tiny.LLAMA3_ROPE | {"high_freq_factor": 5.0}}),
        ("mistral", {"sliding_window": 21}),
        ("qwen2", {"max_window_layers": 0}),
        ("gemma2", {"attn_logit_softcapping": 3.0}),
        ("gemma2", {"query_pre_attn_scalar": 24}),
        ("gemma3_text", {"rope_local_base_freq": 5000.0}),
        ("gemma3_text", {"sliding_window": 19}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("qwen3_moe", {"mlp_only_layers": [0]}),
        ("qwen3", {"rope_scaling": tiny.YARN | {"beta_fast": 8.0}}),
        ("qwen3_5_text", {"partial_rotary_factor": 0.5}),
        ("qwen3_next", {"norm_topk_prob": False}),
        ("gemma4_unified_text", {"sliding_window": 21}),
        ("lfm2_moe", {"routed_scaling_factor": 1.2}),
        ("lfm3", {"sliding_window": 19}),
        ("gpt_oss", {"swiglu_limit": 1.0}),
        ("gpt_oss", {"rope_parameters": tiny.YARN | {"factor": 3.0, "truncate": False}}),
    ],
)
def test_a_small_change_of_the_config_is_followed_and_exceeds_the_tolerance(
    tmp_path, family, change
):
    usual, changed = (tiny.rounded(tiny.RANDOM_MODELS[family](**c)) for c in ({}, change))
    found = read(load(tiny.save(changed, tmp_path), "bf16"), TOKENS)
    assert error(found, changed) < TOLERANCE < error(found, usual) / 2


def test_phi3_takes_its_long_factors_only_past_its_original_context(tmp_path):
    model = tiny.rounded(tiny.RANDOM_MODELS["phi3"](original_max_position_embeddings=64))
    runner = load(tiny.save(model, tmp_path), "bf16")
    found = {length: read(runner, LONG[:length]) for length in (20, 64, 65)}
    assert all(error(logits, model) < TOLERANCE for logits in found.values())
    assert error(found[65][:64], model) > 10 * TOLERANCE


def test_gpt2s_head_keeps_what_bfloat16_would_round_away(tmp_path):
    model = tiny.random_gpt2()
    with torch.no_grad():  # an outlier, as in the trained model
        model.transformer.ln_f.bias[3] = 2000
        expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    found = read(load(tiny.save(model, tmp_path), None), TOKENS)
    rounding = 2000 * (model.lm_head.weight - model.lm_head.weight.bfloat16())[:, 3]
    assert np.abs(found - expected).mean() < rounding.abs().mean().item() / 3


def test_a_checkpoint_saved_without_its_head_loads(tmp_path):
    model = tiny.random_gpt2(n_inner=72)
    assert error(read(load(tiny.save(model.transformer, tmp_path)), TOKENS), model) < 0.04


def test_q4_is_close_and_keeps_its_head_at_8_bits(target):
    runner = load(target, "q4")
    assert 0.04 < error(read(runner, TOKENS), tiny.random_llama()) < 0.35
    heads = runner.weights.matrix("head"), load(target).weights.matrix("head")
    np.testing.assert_array_equal(heads[0].row(7), heads[1].row(7))


@pytest.mark.sweep
@pytest.mark.parametrize(("threads", "chunk"), [(2, 7), (3, 33)])
def test_chunks_threads_and_kernel_sets_give_the_same_bits(
    family, each, monkeypatch, threads, chunk
):
    turn = sorted(ARCHITECTURES).index(family)
    options = {"weights": ("q8", "q4", "bf16")[turn % 3], "kv_bits": 8 if turn % 4 == 0 else 16}
    expected = read(load(each, threads=1, **options), TOKENS, chunk=1)
    for kernels in _core.kernel_sets():
        monkeypatch.setenv("OUTRIDER_ISA", kernels)
        found = read(load(each, threads=threads, **options), TOKENS, chunk)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.sweep("families")
def test_a_prompt_a_tree_in_two_passes_and_a_resumed_prefix_give_the_bits_of_a_chain(each):
    runner = load(each)
    expected, state = read(runner, TOKENS[:60]), runner.open(TOKENS[:59], most=0)
    assert state.reserve(50)
    first = Feed(state, [*TOKENS[:40], 7, TOKENS[40]], [*range(-1, 39), 39, 39], 2)
    np.testing.assert_array_equal(runner.forward([first])[0][1], expected[40])
    (logits,) = runner.forward([Feed(state, [7, TOKENS[41], TOKENS[42]], [40, 41, 43], 3)])
    np.testing.assert_array_equal(logits[1:], expected[41:43])
    state.commit([*range(40), 41, 43, 44])
    state.share()
    resumed = runner.open(TOKENS[:50])
    assert len(resumed.tokens) == 43
    for sequence in (state, resumed):
        np.testing.assert_array_equal(read(runner, TOKENS[43:60], state=sequence), expected[43:])


def test_keys_and_values_of_8_bits_are_close_and_take_about_half(tmp_path):
    model = tiny.rounded(tiny.random_llama(head_dim=64))
    narrow, wide = (load(tiny.save(model, tmp_path), "bf16", kv_bits=bits) for bits in (8, 16))
    assert error(read(wide, TOKENS), model) < TOLERANCE < error(read(narrow, TOKENS), model) < 0.04
    assert narrow._kinds()[0].block_bytes < 0.52 * wide._kinds()[0].block_bytes


@pytest.mark.sweep("families")
@settings(max_examples=4)
@given(st.randoms(use_true_random=False))
def test_trees_of_several_sequences_give_the_bits_of_plain_chains(each, random):
    runner, feeds, lines = load(each), [], []
    for _ in range(3):
        state, prefix = runner.open(LONG, most=0), TOKENS[: random.randint(1, 70)]
        read(runner, prefix, state=state)
        parents = [random.randint(-1, node - 1) for node in range(random.randint(1, 12))]
        tokens = [random.randrange(tiny.VOCAB) for _ in parents]
        assert state.reserve(len(tokens))
        feeds.append(Feed(state, tokens, parents, len(tokens)))
        lines.append([random.randrange(len(tokens))])
        while parents[lines[-1][0]] >= 0:
            lines[-1].insert(0, parents[lines[-1][0]])

    for feed, line, logits in zip(feeds, lines, runner.forward(feeds), strict=True):
        feed.state.commit(line)
        expected = read(runner, [*feed.state.tokens, 5], state=runner.open(LONG, most=0))
        np.testing.assert_array_equal(logits[line], expected[-len(line) - 1 : -1])
        np.testing.assert_array_equal(read(runner, [5], state=feed.state), expected[-1:])

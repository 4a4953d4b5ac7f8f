import itertools

import numpy as np
import pytest
import torch
import transformers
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
TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB, 100).tolist()


@pytest.fixture(scope="module", params=sorted(ARCHITECTURES.keys() - {"gemma3"}))
def family(request):
    return request.param


@pytest.fixture(scope="module")
def each(family, tmp_path_factory):
    return tiny.save(tiny.RANDOM_MODELS[family](), tmp_path_factory.mktemp(family))


def load(folder, weights="q8", threads=2, max_context=None):
    model = Model(folder, weights=weights)
    return CpuRunner(Checkpoint.find(model, offline=True), model, Runtime(threads), max_context)


def read(runner, tokens, chunk=1000, state=None):
    state, logits = state or runner.open([]), []
    for start in range(0, len(tokens), chunk):
        part = tokens[start : start + chunk]
        assert state.reserve(len(part))
        logits += runner.forward([Feed.chain(state, part, outputs=len(part))])
        state.commit(range(len(part)))
    return np.concatenate(logits)


def error(found, model):
    """The root mean square difference from transformers, against the logits' own."""
    with torch.no_grad():
        expected = model.float()(torch.tensor([TOKENS])).logits[0].numpy()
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


@pytest.mark.parametrize("tied", [True, False])
def test_every_architecture_matches_transformers(family, tmp_path, tied):
    model = tiny.rounded(tiny.RANDOM_MODELS[family](tie_word_embeddings=tied))
    tiny.save(model, tmp_path)
    assert error(read(load(tmp_path, "bf16"), TOKENS), model) < TOLERANCE
    assert error(read(load(tmp_path), TOKENS), model) < (0.15 if family == "mixtral" else 0.08)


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
    ],
)
def test_a_small_change_of_the_config_is_followed_and_exceeds_the_tolerance(
    tmp_path, family, change
):
    usual, changed = (tiny.rounded(tiny.RANDOM_MODELS[family](**c)) for c in ({}, change))
    found = read(load(tiny.save(changed, tmp_path), "bf16"), TOKENS)
    assert error(found, changed) < TOLERANCE < error(found, usual) / 2


def test_phi3_takes_its_short_factors_for_a_short_context(tmp_path):
    model = tiny.rounded(tiny.RANDOM_MODELS["phi3"](original_max_position_embeddings=128))
    short, long = (load(tiny.save(model, tmp_path), "bf16", max_context=n) for n in (128, 129))
    assert error(read(short, TOKENS), model) < TOLERANCE < error(read(long, TOKENS), model)


def test_the_text_model_inside_gemma_3_is_found(tmp_path):
    text = tiny.RANDOM_MODELS["gemma3_text"]().config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = tiny.rounded(transformers.Gemma3ForConditionalGeneration(config).eval())
    assert error(read(load(tiny.save(model, tmp_path), "bf16"), TOKENS), model) < TOLERANCE


def test_a_checkpoint_saved_without_its_head_loads(tmp_path):
    model = tiny.random_gpt2(n_inner=72)
    assert error(read(load(tiny.save(model.transformer, tmp_path)), TOKENS), model) < 0.04


def test_q4_is_close_and_keeps_its_head_at_8_bits(target):
    runner = load(target, "q4")
    assert 0.04 < error(read(runner, TOKENS), tiny.random_llama()) < 0.35
    heads = runner.weights.matrix("head"), load(target).weights.matrix("head")
    np.testing.assert_array_equal(heads[0].row(7), heads[1].row(7))


@pytest.mark.parametrize("weights", ["q8", "q4", "bf16"])
def test_chunks_threads_and_kernel_sets_give_the_same_bits(each, monkeypatch, weights):
    expected = read(load(each, weights, threads=1), TOKENS, chunk=1)
    for kernels, (threads, chunk) in itertools.product(_core.kernel_sets(), [(2, 7), (3, 33)]):
        monkeypatch.setenv("OUTRIDER_ISA", kernels)
        np.testing.assert_array_equal(read(load(each, weights, threads), TOKENS, chunk), expected)


@settings(max_examples=8)
@given(st.randoms(use_true_random=False))
def test_trees_of_several_sequences_give_the_bits_of_plain_chains(each, random):
    runner, feeds, lines = load(each), [], []
    for _ in range(3):
        state, prefix = runner.open([]), TOKENS[: random.randint(1, 70)]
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
        expected = read(runner, [*feed.state.tokens, 5])
        np.testing.assert_array_equal(logits[line], expected[-len(line) - 1 : -1])
        np.testing.assert_array_equal(read(runner, [5], state=feed.state), expected[-1:])

import functools
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from outrider import Engine, Model, OutriderError, Sampling, Undo
from outrider.runners.transformers.device.logits import Reader
from outrider.runners.transformers.few_rows import FewRows
from outrider.sampling.logits import ArrayRow
from tests import tiny
from tests.guessers import Oracle, SecondThoughts
from tests.inside import runner_of

PROMPTS = [list(range(5, 30)), [9, 8, 7]]
SAMPLING = Sampling(max_tokens=24, min_tokens=24, repetition_penalty=1.5)  # or tiny models loop
MAMBA = {"num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 8, "chunk_size": 8}
MODELS = {
    name: functools.partial(tiny.RANDOM_MODELS[name], tie_word_embeddings=False)
    for name in ("llama", "qwen3", "mixtral", "gemma3_text")
}
MODELS["mamba2"] = functools.partial(
    tiny.random_model, "mamba2", tie_word_embeddings=False, **MAMBA
)
MODELS["lfm2"] = functools.partial(
    tiny.random_model, "lfm2", layer_types=["conv", "full_attention"], tie_word_embeddings=False
)
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.mps.is_available(), reason="no GPU")),
]


def generated(model, prompt, count=24, **options):
    ids = torch.tensor([prompt], device=model.device)
    options |= {"max_new_tokens": count, "min_new_tokens": count, "attention_mask": ids >= 0}
    return model.generate(ids, pad_token_id=0, repetition_penalty=1.5, **options)[
        0, len(prompt) :
    ].tolist()


@functools.cache
def answers_of(family):
    model = MODELS[family]()
    return [(prompt, generated(model, prompt)) for prompt in PROMPTS]


def speculating(model, target, answers=None):
    """Return an engine whose drafter knows the model's answers but errs, and those answers."""
    answers = answers or [(prompt, generated(model, prompt)) for prompt in PROMPTS]
    oracle = Oracle(answers, lambda position: position % 4 == 0)
    engine = Engine(Model(model, tokenizer=target), drafters=oracle, draft_tokens=3)
    return engine, answers


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", MODELS)
def test_greedy_tokens_are_generates_alone_in_a_batch_and_after_a_shared_prefix(
    target, family, device
):
    engine, answers = speculating(MODELS[family]().to(device), target)
    recurrent = family in ("mamba2", "lfm2")
    assert engine.compatibility.undo is (Undo.CHECKPOINT if recurrent else Undo.FULL)
    assert engine.compatibility.trees is not recurrent
    results = [engine.generate(PROMPTS[0], SAMPLING), *engine.generate_many(PROMPTS, SAMPLING)]
    for result, (_, expected) in zip(results, [answers[0], *answers], strict=True):
        assert result.tokens == expected
        assert 0 < result.metrics.accepted < result.metrics.drafted
        assert result.metrics.steps + result.metrics.accepted == 23  # no step only replays
    assert results[1].metrics.cached_tokens == 24
    metrics = engine.metrics
    undoing = (metrics.checkpoint_bytes, metrics.checkpoint_seconds, metrics.replayed_tokens)
    assert all(undoing) if recurrent else not any(undoing)


def test_a_tree_is_followed_through_second_siblings_past_a_full_window(target):
    engine, answers = speculating(MODELS["gemma3_text"](), target)
    result = engine.generate(PROMPTS[0], SAMPLING, drafters=SecondThoughts(answers))
    assert result.tokens == answers[0][1] and result.metrics.tree_gain > 1


def test_a_step_without_guesses_after_an_accepted_draft_has_no_stale_state(target):
    class Fitful(Oracle):
        def guess(self, text, path):
            return super().guess(text, path) if len(text.tokens) % 3 else []

    engine, answers = speculating(MODELS["mamba2"](), target)
    result = engine.generate(PROMPTS[0], SAMPLING, drafters=Fitful(answers, lambda p: p % 7 == 0))
    assert result.tokens == answers[0][1]
    assert 0 < result.metrics.drafted_by_depth[0] < result.metrics.steps


def test_a_context_on_a_recurrent_model_goes_on_and_back(target):
    model = MODELS["lfm2"]()
    engine = Engine(Model(model, tokenizer=target), draft_tokens=3)
    context = engine.context(PROMPTS[0])
    for kept in (49, 30):
        context.generate(SAMPLING)
        context.rewind(kept)
    expected = generated(model, context.tokens)
    assert context.fork().generate(SAMPLING).tokens == expected
    assert engine.metrics.cached_tokens == 48 + 24  # and the snapshot at the first prompt's end


def test_a_model_whose_longer_pass_forgets_its_cache_is_found_and_decoded_plainly(target):
    class Forgetful(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, past_key_values=None, **others):
            late = past_key_values is not None and past_key_values.get_seq_length() > 0
            output = super().forward(input_ids, past_key_values=past_key_values, **others)
            if late and input_ids.shape[1] > 1:
                output.logits = super().forward(input_ids).logits
            return output

    model = tiny.random_llama()
    model.__class__ = Forgetful
    engine, answers = speculating(model, target)
    assert (
        engine.compatibility.undo is Undo.NONE and "several tokens" in engine.compatibility.reason
    )
    result = engine.generate(PROMPTS[0], SAMPLING)
    assert (result.tokens, result.metrics.drafted) == (answers[0][1], 0)


def test_torch_is_picked_for_an_architecture_that_we_lack_and_drafts_for_native(
    target, plain, tmp_path, caplog
):
    caplog.set_level("INFO", "outrider")
    other = tiny.save(MODELS["mamba2"]().bfloat16(), tmp_path)
    assert runner_of(Engine(other))._network.dtype == torch.bfloat16
    assert "Using the torch backend" in caplog.text
    drafters = f"model:{other}(weights=f32),model:{target}(backend=torch)"
    result = Engine(target, drafters=drafters, draft_tokens=4).generate(PROMPTS[0], SAMPLING)
    assert result.tokens == plain.generate(PROMPTS[0], SAMPLING).tokens
    assert 0 < result.metrics.accepted < result.metrics.drafted and "failed" not in caplog.text


@pytest.mark.parametrize("device", DEVICES)
@given(
    st.integers(0, 2**64 - 1),
    st.integers(0, 40),
    st.sampled_from([0.5, 0.9, 1]),
    st.sampled_from([0, 0.1]),
)
def test_a_row_on_a_device_picks_what_an_array_does(device, seed, top_k, top_p, min_p):
    values, depths = (
        np.random.default_rng(seed).normal(0, 3, (3, 500)).astype(np.float32),
        [1, 2, 2],
    )
    picks = [
        [
            [
                token
                for token, _ in row.cut(0.8, top_k, top_p, min_p).best(3, (0.8, seed, 17 + depth))
            ]
            for row, depth in zip(rows, depths, strict=True)
        ]
        for rows in (
            map(ArrayRow, values),
            Reader().rows(torch.tensor(values, device=device), [[0] * n for n in depths]),
        )
    ]
    assert picks[0] == picks[1]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"is_encoder_decoder": True}, {}, "encoder-decoder"),
        ({"model_type": "new", "auto_map": {"AutoConfig": "a.B"}}, {}, "trust_remote_code"),
        ({"intermediate_size": 128}, {}, "config.json implies"),
        ({"num_hidden_layers": 3}, {}, "lack model.layers.2"),
        ({}, {"device": "cuda:99"}, "no device cuda:99"),
        ({}, {"weights": "q4"}, "no weights=q4"),
    ],
)
def test_what_torch_cannot_run_is_named(folder, changes, options, message):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(OutriderError, match=message):
        Engine(Model(folder, backend="torch", **options))


@pytest.mark.parametrize("rows", [0, 1, 3, 8])
def test_the_product_for_few_rows_is_torchs_own(rows, monkeypatch):
    layer, x = torch.nn.Linear(1024, 1056), torch.randn(1, rows, 1024)
    expected, calls, bmm = layer(x), [], torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda *pair: calls.append(pair) or bmm(*pair))
    with FewRows():
        torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == 1


def test_running_out_of_memory_is_named(target):
    engine = Engine(Model(model := tiny.random_llama(), tokenizer=target))
    model.register_forward_pre_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(OutriderError, match="ran out of memory"):
        engine.generate("Hi")


def test_without_torch_the_install_command_is_given(target, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(OutriderError, match=r"pip install 'outrider\[torch\]'"):
        Engine(target, backend="torch")


@pytest.mark.download
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_give_generates_tokens(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    engine = Engine(model, drafters=f"lookup,model:{name}(weights=q4)", draft_tokens=4)
    prompt = engine.encode("The cat sat on the mat. The dog sat on the log. The cat sat")
    result = engine.generate(prompt, SAMPLING)
    assert result.tokens == generated(model, prompt)
    assert 0 < result.metrics.accepted < result.metrics.drafted


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [6.0] * 8}
GROWING_ROPES = {
    "longrope": {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 32},
    "dynamic": {
        "rope_scaling": {"rope_type": "dynamic", "factor": 8.0},
        "max_position_embeddings": 84,
    },
}


@pytest.mark.parametrize("rope", GROWING_ROPES)
def test_a_rope_that_depends_on_the_length_gives_each_request_its_own_text(target, rope):
    family = "phi3" if rope == "longrope" else "llama"
    model = tiny.random_model(family, **GROWING_ROPES[rope])
    prompts = [list(range(5, 5 + length)) for length in (60, 4, 20)]  # the last outgrows 32
    answers = [(prompt, generated(model, prompt, use_cache=False)) for prompt in prompts]
    oracle = Oracle(answers, lambda position: position % 7 == 0)
    engine = Engine(Model(model, tokenizer=target), drafters=oracle, draft_tokens=5)
    for _ in range(2):  # the second time, from cached prefixes
        results = engine.generate_many(prompts, SAMPLING)
        assert [result.tokens for result in results] == [answer for _, answer in answers]
    assert 0 < engine.metrics.accepted < engine.metrics.drafted and engine.metrics.cached_tokens


PER_CHANNEL = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
FP8_CONFIGS = {
    "blocks": {"quant_method": "fp8", "weight_block_size": [32, 32]},
    "tensors": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "channels": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"all": {"targets": ["Linear"], "weights": PER_CHANNEL}},
        "ignore": ["lm_head"],
    },
}


@pytest.mark.parametrize("scales", FP8_CONFIGS)
def test_an_fp8_checkpoint_runs_as_its_rounded_weights_do(folder, scales):
    model, tensors = tiny.random_llama(), load_file(folder / "model.safetensors")
    for name, weight in model.named_parameters():
        if "_proj" in name:
            tensors[name] = (weight.data * 256).to(torch.float8_e4m3fn)
            shapes = {"blocks": [n // 32 for n in weight.shape], "channels": [len(weight), 1]}
            suffix = "_scale_inv" if scales == "blocks" else "_scale"
            tensors[name + suffix] = torch.full(shapes.get(scales, []), 1 / 256)
            weight.data = tensors[name].float() / 256
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tiny.edit_json(folder / "config.json", quantization_config=FP8_CONFIGS[scales])
    engine = Engine(folder, backend="torch")
    assert engine.generate(PROMPTS[0], SAMPLING).tokens == generated(model, PROMPTS[0])

"""Files with the differences of Ollama's, made by changing ours. tests/full has Ollama's own."""

import functools
import json
import re

import gguf
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file

from outrider import Engine, Model, OutriderError
from outrider.architectures import architecture_of
from outrider.architectures.drafters.mtp import MtpLayer
from outrider.convert.job import write_gguf
from outrider.models.checkpoint import Checkpoint
from tests import published, shipped, tiny
from tests.models.test_gguf import rewritten
from tests.runners.test_cpu import TOKENS, TOLERANCE, error, load, read

F32 = gguf.GGMLQuantizationType.F32


def ours(folder, family, tokenizer=None, **settings):
    """Return a random model and our file of it."""
    model = tiny.rounded(tiny.RANDOM_MODELS[family](**settings))
    write_gguf(Model(tiny.save(model, folder, tokenizer), weights="bf16"), folder / "ours.gguf")
    return model, folder / "ours.gguf"


def as_ollama(path, own=(), tokenizer=(), renamed=(), added=(), architecture=None):
    """`own` has the architecture's keys. In `renamed`, each pattern of a name has its new text."""
    fields = {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
    name = fields["general.architecture"]
    kept = {k.removeprefix(f"{name}."): v for k, v in fields.items() if k.startswith(f"{name}.")}
    keys = {f"{name}.{key}": None for key in kept} | {"general.architecture": architecture or name}
    keys |= {f"{architecture or name}.{key}": v for key, v in (kept | dict(own)).items()}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in dict(tokenizer).items()}

    def rename(tensor):
        return functools.reduce(lambda now, pair: re.sub(*pair, now), dict(renamed).items(), tensor)

    def tensors(found):
        return {rename(tensor): value for tensor, value in found.items()} | dict(added)

    return rewritten(path, path.with_name("blob"), keys, tensors)


def assert_runs_as(path, model):
    assert error(read(load(path, None), TOKENS), model) < TOLERANCE


def maker_tokenizer(kind, folder):
    published.save_tokenizer(kind, folder)
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def test_gemma_4s_bpe_is_not_read_as_sentencepiece(tmp_path):
    original, size = maker_tokenizer("gemma4", tmp_path), published.VOCAB
    _, path = ours(tmp_path, "gemma4_unified_text", original, vocab_size=size)
    merges = [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]]
    keys = {"model": "llama", "pre": "gemma4", "merges": merges, "add_space_prefix": None}
    keys |= {"scores": list(map(float, range(size))), "add_bos_token": False}
    engine = Engine(as_ollama(path, tokenizer=keys), drafters="none")
    for text in published.TEXTS:
        assert engine.encode(text) == original.encode(text).ids


GEMMA3 = {"rope_theta": 1e6, "max_position_embeddings": 131_072}
NO_SCALING = {"rope.scaling.type": None, "rope.scaling.factor": None}


@pytest.mark.parametrize(
    "keys",
    [
        {"mm.tokens_per_image": 256},
        {"attention.layer_norm_rms_epsilon": None, "rope.freq_base": None},
        {"rope.freq_base_swa": None, "rope.local.freq_base": 1e4}
        | {"rope.freq_base": None, "rope.global.freq_base": 1e6}
        | {"attention.sliding_window_pattern": [True, False]},
    ],
)
def test_the_larger_gemma_3s_get_the_rope_factor_that_is_left_out(tmp_path, keys):
    scaling = {"rope_type": "linear", "factor": 8.0}
    model, path = ours(tmp_path, "gemma3_text", **GEMMA3, rope_scaling=scaling)
    assert_runs_as(as_ollama(path, NO_SCALING | keys), model)


def test_a_gemma_3_from_another_converter_gets_no_rope_factor(tmp_path):
    model, path = ours(tmp_path, "gemma3_text", **GEMMA3, rope_scaling=None)
    assert_runs_as(path, model)


def test_gemma_3_1b_gets_no_factor_and_no_cap(tmp_path):
    _, path = ours(tmp_path, "gemma3_text", rope_scaling=None, num_hidden_layers=26)
    blob = as_ollama(path, {"rope.local.freq_base": 1e4, "final_logit_softcapping": 30.0})
    found, expected = (Checkpoint.find(Model(each), True).config for each in (blob, path))
    assert found.values == expected.values and not found.get("final_logit_softcapping")


def test_gemma_3_chats_though_its_file_has_no_template_and_a_token_too_many(tmp_path):
    original = tiny.sentencepiece_tokenizer()
    original.add_special_tokens(["<bos>", "<start_of_turn>", "<end_of_turn>"])
    _, path = ours(tmp_path, "gemma3_text", original)
    pieces = gguf.GGUFReader(path).fields["tokenizer.ggml.tokens"].contents()
    keys = {"tokens": [*pieces, "<image_soft_token>"], "add_space_prefix": None, "scores": None}
    keys |= {"token_type": [3 if piece.endswith(("s>", "n>")) else 1 for piece in pieces] + [4]}
    keys |= {"bos_token_id": pieces.index("<bos>"), "add_padding_token": False}
    blob = as_ollama(path, {"vocab_size": None}, keys)
    keys = {"general.architecture": "gemma3", "tokenizer.chat_template": None}
    engine = Engine(rewritten(blob, tmp_path / "bare", keys), drafters="none")
    chat = [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hi "}]
    chat += [{"role": "assistant", "content": "Ho"}, {"role": "user", "content": "So"}]
    original.normalizer = None
    expected = (
        "<bos><start_of_turn>user\nBe\n\nHi<end_of_turn>\n<start_of_turn>model\nHo<end_of_turn>\n"
        "<start_of_turn>user\nSo<end_of_turn>\n<start_of_turn>model\n"
    )
    assert engine.encode(chat) == original.encode(expected).ids


@pytest.mark.sweep("families")
@pytest.mark.parametrize(
    ("family", "architecture", "kind"),
    [
        ("llama", None, "llama-bpe"),
        ("llama", None, "gpt-2"),
        ("lfm2", None, "lfm2"),
        ("ministral3", None, "tekken"),
        ("gpt_oss", "gptoss", "gpt-4o"),
        ("phi3", None, "gpt-4o"),
        ("qwen3", None, "qwen2"),
    ],
)
def test_the_default_pre_tokenizer_is_the_familys_own(tmp_path, family, architecture, kind):
    original, size = maker_tokenizer(kind, tmp_path), published.VOCAB
    _, path = ours(tmp_path, family, original, vocab_size=size)
    keys = {"pre": "default", "scores": list(map(float, range(size)))}
    engine = Engine(as_ollama(path, tokenizer=keys, architecture=architecture), drafters="none")
    for text in published.TEXTS:
        assert engine.encode(text) == original.encode(text).ids


@pytest.mark.parametrize(("opening", "first"), [("{{ bos_token }}", [0]), ("", [])])
def test_llama_3_keeps_its_begin_token_if_its_template_has_one(tmp_path, opening, first):
    original, size = maker_tokenizer("llama-bpe", tmp_path), published.VOCAB
    _, path = ours(tmp_path, "llama", original, vocab_size=size)
    keys = {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.scores": [0.0] * size}
    blob = rewritten(path, tmp_path / "blob", keys | {"tokenizer.chat_template": opening + "a"})
    assert Engine(blob).encode("Hi") == first + original.encode("Hi", add_special_tokens=False).ids


def test_every_listed_end_token_ends_an_answer(tmp_path):
    blob = as_ollama(ours(tmp_path, "llama")[1], tokenizer={"eos_token_ids": [7, 9]})
    assert Checkpoint.find(Model(blob), True).generation.token_ids("eos_token_id") == [1, 7, 9]


_HYBRID = {
    "attention.head_count_kv": [0, 2, 0],
    "attention.recurrent_layers": None,
    "rope.mrope_interleaved": True,
    "mrope_sections": [2, 1, 1],
    "image_token_id": 5,
}
_DT = {r"ssm_dt\.bias": "ssm_dt"}
_NO_FACTORS = {
    f"rope_factors_{x}.weight": (np.zeros(0, np.float32), F32) for x in ("short", "long")
}
SPELLINGS = {  # a family, its settings, and the differences
    "llama": (
        {"head_dim": 32, "rope_scaling": None},
        {"own": {"attention.head_dim": 32, "rope.dimension_count": 16}},
    ),
    "mixtral": (
        {},
        {"renamed": {"ffn_up_": "other_", "ffn_down_": "ffn_up_", "other": "ffn_down"}},
    ),
    "gpt_oss": (
        {},
        {
            "architecture": "gptoss",
            "own": {"rope.scaling.type": None, "rope.scaling.yarn_truncate": None}
            | {"feed_forward_length": None, "expert_feed_forward_length": None},
            "renamed": {"attn_output": "attn_out", r"sinks\.weight": "sinks"}
            | {"post_attention_norm": "ffn_norm"},
        },
    ),
    "ministral3": (
        {"rope_parameters": tiny.QUIRKS["ministral3"]["rope_parameters"] | {"beta_fast": 4.0}},
        {
            "own": {f"rope.scaling.{x}": None for x in ("yarn_beta_fast", "attn_factor")}
            | {"rope.scaling.beta_fast": 4.0, "rope.scaling.beta_slow": 1.0}
            | {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
            | {"attention.temperature_scale": None, "rope.scaling_beta": 0.3}
            | {"image_token_index": 10, "spatial_merge_size": 2}
        },
    ),
    "lfm2": ({}, {"own": {"feed_forward_length": 96}, "renamed": {"token_embd_n": "output_n"}}),
    "phi3": (
        {"rope_scaling": None, "partial_rotary_factor": 1.0},
        {"added": _NO_FACTORS},
    ),
    "qwen3_5_text": ({}, {"own": _HYBRID | {"ssm.v_head_reordered": True}, "renamed": _DT}),
    "qwen3_5_moe_text": (
        {},
        {"own": _HYBRID | {"norm_top_k_prob": True, "feed_forward_length": 0}, "renamed": _DT},
    ),
    "qwen3_next": ({}, {"architecture": "qwen35moe", "own": _HYBRID, "renamed": _DT}),
    "gemma4_text": (
        {},
        {
            "renamed": {r"layer_output_scale\.weight": "layer_scalar"}
            | {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"}
        },
    ),
}


@pytest.mark.sweep("families")
@pytest.mark.parametrize("family", SPELLINGS)
def test_ollamas_keys_and_names_give_the_same_model(tmp_path, family):
    settings, differences = SPELLINGS[family]
    model, path = ours(tmp_path, family, **settings)
    assert_runs_as(as_ollama(path, **differences), model)


@pytest.mark.parametrize(
    ("family", "keys", "settings"),
    [
        ("lfm2_moe", {"expert_weights_scale": 1.0}, {}),
        ("lfm2_moe", {"expert_weights_scale": 2.5}, {"routed_scaling_factor": 2.5}),
        ("qwen3_next", {"norm_top_k_prob": False}, {"norm_topk_prob": False}),
    ],
)
def test_the_experts_get_the_shares_that_the_file_says(tmp_path, family, keys, settings):
    _, path = ours(tmp_path, family)
    assert_runs_as(as_ollama(path, keys), tiny.rounded(tiny.RANDOM_MODELS[family](**settings)))


def test_value_heads_that_were_not_reordered_are_read_so(tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.architectures.qwen3_5.Qwen35.gguf_order", lambda *_: None)
    model, path = ours(tmp_path, "qwen3_5_text")
    assert error(read(load(path, None), TOKENS), model) > 0.1
    assert_runs_as(as_ollama(path, {"ssm.v_head_reordered": False}), model)


def test_a_setting_of_ollamas_that_we_lack_is_still_refused(tmp_path):
    blob = as_ollama(ours(tmp_path, "ministral3")[1], {"rope.scaling.mscale": 0.7})
    with pytest.raises(OutriderError, match=r"mistral3\.rope\.scaling\.mscale"):
        Engine(blob)


def assert_same_mtp_layer(path, folder):
    theirs, original = (Checkpoint.find(Model(each), True) for each in (path, folder))
    assert theirs.has_tensor("mtp.fc.weight")
    for weight in MtpLayer(architecture_of(theirs)).weights().values():
        for name, rows in weight.parts.items():
            found, expected = (c.tensors().read(name, weight, 0, rows) for c in (theirs, original))
            np.testing.assert_allclose(found, expected, atol=1e-6, err_msg=name)


def test_an_mtp_layer_under_the_checkpoints_names_is_found(tmp_path):
    model = tiny.rounded(tiny.RANDOM_MODELS["qwen3_5_text"]())
    shipped.save_mtp(tiny.save(model, tmp_path), model)
    write_gguf(Model(tmp_path, weights="bf16"), tmp_path / "ours.gguf")
    around = {
        name: (tensor, F32)
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
        if name.startswith("mtp.") and ".layers." not in name
    }
    keys = {"block_count": 3, "nextn_predict_layers": None}
    renamed = {r"blk\.3\.nextn\..*": "v.unused", r"blk\.3\.": "mtp.layers.0."}
    blob = as_ollama(tmp_path / "ours.gguf", keys, renamed=renamed, added=around)
    assert_runs_as(blob, model)
    assert_same_mtp_layer(blob, tmp_path)

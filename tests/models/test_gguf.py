import functools
import json
import shutil
import struct
import time

import gguf
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from outrider import Engine, Model, OutriderError, Sampling
from outrider.chat.tokenizer import ChatTokenizer
from outrider.convert.job import write_gguf
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf.pretokenizers import PRE_TOKENIZERS
from outrider.models.gguf.vocabulary import tokenizer_files
from outrider.runners.cpu.calibration import importance_on
from tests import tiny
from tests.runners.test_cpu import LONG, TOKENS, TOLERANCE, error, load, read

SAMPLING = Sampling(max_tokens=30, min_tokens=30, logprobs=1)
EXPRESSIBLE = {"qwen2": {"use_sliding_window": False}, "qwen3_moe": {"norm_topk_prob": True}}


@pytest.fixture(scope="module")
def file(target, tmp_path_factory):
    write_gguf(Model(target), path := tmp_path_factory.mktemp("gguf") / "tiny.gguf")
    return path


def rewritten(source, path, keys=(), tensors=lambda found: found, **options):
    """Copy a file with the gguf package's own reader and writer."""
    reader, keys = gguf.GGUFReader(source), dict(keys)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", "llama"), **options)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")) and name not in keys:
            writer.add_key_value(name, field.contents(), field.types[0])
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    found = {t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors}
    for name, (data, kind) in tensors(found).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("family", tiny.RANDOM_MODELS)
def test_every_architecture_comes_back_from_a_file(family, tmp_path):
    model = tiny.rounded(tiny.RANDOM_MODELS[family](**EXPRESSIBLE.get(family, {})))
    write_gguf(Model(tiny.save(model, tmp_path), weights="bf16"), tmp_path / "m.gguf")
    tokens = LONG[:256] if family == "gpt2" else LONG  # the others have no last position
    assert error(read(load(tmp_path / "m.gguf", None), tokens), model) < TOLERANCE


def _joined(found, first, second, joined):
    for name in [name for name in found if f".{first}." in name]:
        (one, kind), (other, _) = found.pop(name), found.pop(name.replace(first, second))
        found[name.replace(first, joined)] = np.concatenate([one, other], axis=-2), kind


def test_joined_tensors_and_a_layer_that_only_drafts_change_nothing(tmp_path):
    folder = tiny.save(tiny.RANDOM_MODELS["qwen3_5_moe_text"](), tmp_path)
    write_gguf(Model(folder), usual := tmp_path / "usual.gguf")

    def as_newer_converters_write(found):
        _joined(found, "attn_qkv", "attn_gate", "attn_qkv_gate")
        _joined(found, "ssm_beta", "ssm_alpha", "ssm_beta_alpha")
        _joined(found, "ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps")
        return found | {"blk.3.nextn.enorm.weight": found["output_norm.weight"]}

    keys = {
        "general.architecture": "qwen35moe",
        "qwen35moe.block_count": 4,
        "qwen35moe.nextn_predict_layers": 1,
    }
    newer = rewritten(usual, tmp_path / "newer.gguf", keys, as_newer_converters_write)
    write_gguf(Model(newer), again := tmp_path / "again.gguf")
    for path in (newer, again):
        np.testing.assert_array_equal(
            read(load(path, None), TOKENS), read(load(usual, None), TOKENS)
        )


def test_smollm3_has_rope_in_the_layers_that_the_file_lists(tmp_path):
    folder = tiny.save(tiny.rounded(tiny.RANDOM_MODELS["smollm3"]()), tmp_path)
    write_gguf(Model(folder, weights="bf16"), tmp_path / "a.gguf")
    flags = [True, False, False, True]
    keys = {"general.architecture": "smollm3", "smollm3.attention.rope_pattern": flags}
    path = rewritten(tmp_path / "a.gguf", tmp_path / "b.gguf", keys)
    model = tiny.rounded(tiny.RANDOM_MODELS["smollm3"](no_rope_layers=list(map(int, flags))))
    assert error(read(load(path, None), TOKENS), model) < TOLERANCE


@pytest.mark.parametrize(("key", "value"), [("attn_factor", 0.878), ("attention_factor", 1.3)])
def test_yarn_attn_factor_means_what_the_config_that_it_came_from_does(tmp_path, key, value):
    model = tiny.rounded(tiny.RANDOM_MODELS["qwen3"](rope_scaling=tiny.YARN | {key: value}))
    write_gguf(Model(tiny.save(model, tmp_path), weights="bf16"), tmp_path / "a.gguf")
    keys = {"general.architecture": "qwen3", "qwen3.rope.scaling.attn_factor": None}
    keys["qwen3.rope.scaling.yarn_attn_factor"] = value
    path = rewritten(tmp_path / "a.gguf", tmp_path / "b.gguf", keys)
    assert error(read(load(path, None), TOKENS), model) < TOLERANCE


@pytest.mark.parametrize("family", EXPRESSIBLE)
def test_what_gguf_cannot_express_is_not_written(family, tmp_path):
    with pytest.raises(OutriderError, match="cannot express"):
        write_gguf(Model(tiny.save(tiny.RANDOM_MODELS[family](), tmp_path)), tmp_path / "m.gguf")
    assert not list(tmp_path.glob("m.gguf*"))


@pytest.mark.parametrize("weights", ["q8", "q5", "q4"])
def test_our_formats_load_without_loss_with_their_tokenizer_and_template(target, tmp_path, weights):
    write_gguf(Model(target, weights=weights), tmp_path / "m.gguf")
    chat = [{"role": "user", "content": "the type of naïve 12"}]
    found = Engine(tmp_path / "m.gguf").generate(chat, SAMPLING)
    expected = Engine(target, weights=weights).generate(chat, SAMPLING)
    assert (found.text, found.logprobs) == (expected.text, expected.logprobs)


def test_a_split_file_drafts(target, draft, plain, tmp_path):
    write_gguf(Model(draft), tmp_path / "whole.gguf")
    rewritten(tmp_path / "whole.gguf", tmp_path / "part.gguf", split_max_tensors=8)
    first, second, _ = sorted(tmp_path.glob("part-*"))
    result = Engine(target, drafters=f"model:{first}", draft_tokens=3).generate("Hi", SAMPLING)
    assert result.tokens == plain.generate("Hi", SAMPLING).tokens
    assert 0 < result.metrics.accepted < result.metrics.drafted
    second.unlink()
    with pytest.raises(OutriderError, match=f"has no {second.name}"):
        Engine(first)


def test_a_pattern_picks_a_format_and_other_types_are_converted(target, tmp_path, caplog):
    patterns = [("*attn_[kv].*", "f16"), ("*attn_v*", "q4")]
    write_gguf(Model(target), path := tmp_path / "m.gguf", patterns)
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(path).tensors}
    assert [types[f"blk.1.attn_{p}.weight"] for p in "qkv"] == ["Q8_0", "F16", "Q4_0"]
    found, expected = read(load(path, None), TOKENS), read(load(target), TOKENS)
    assert 0 < (found - expected).std() < 0.2 * expected.std()
    assert "F16, which are converted to q8" in caplog.text
    with pytest.raises(OutriderError, match="No matrix matches"):
        write_gguf(Model(target), path, [("nothing", "q4")])


def test_calibration_brings_the_logits_closer(target, tmp_path):
    exact, errors = read(load(target, "bf16"), TOKENS), []
    for text in (None, tiny.topics["objects"]):
        calibration = text and functools.partial(importance_on, text, None)
        write_gguf(
            Model(target, weights="q4"), path := tmp_path / f"{bool(text)}.gguf", (), calibration
        )
        errors.append((read(load(path, None), TOKENS) - exact).std())
    assert errors[1] < errors[0]


def test_a_sentencepiece_tokenizer_comes_back(tmp_path):
    original = tiny.sentencepiece_tokenizer()
    write_gguf(Model(tiny.save(tiny.random_llama(), tmp_path, original)), tmp_path / "m.gguf")
    model = Model(tmp_path / "m.gguf")
    tokenizer = ChatTokenizer.load(model, Checkpoint.find(model, True), True)
    assert tokenizer.encode("a ba é") == original.encode("a ba é").ids


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "rwkv9"}, "architecture 'rwkv9'"),
        ({"tokenizer.ggml.pre": "runes"}, "pre-tokenizer 'runes'"),
        ({"tokenizer.ggml.model": "bert"}, "kind 'bert'"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type"),
        ({"llama.rope.scaling.type": "dynamic"}, "'dynamic'"),
        ({"llama.attention.causal": False}, "makes embeddings"),
        ({"llama.attention.clamp_kqv": 8.0}, "clamp_kqv"),
        ({"prism.hadamard.version": 1}, "rotated weights"),
        ({"llama.block_count": 3}, "lacks the tensor blk.2"),
        ({"llama.block_count": 1}, "has the tensor blk.1"),
        ({"llama.embedding_length": 2**23}, "has the shape"),
    ],
)
def test_what_we_cannot_run_is_refused_by_name(file, tmp_path, keys, message):
    with pytest.raises(OutriderError, match=message):
        Engine(rewritten(file, tmp_path / "m.gguf", keys))


def test_absurd_counts_offsets_and_types_are_refused(file, tmp_path):
    data, path = file.read_bytes(), tmp_path / "m.gguf"
    entry = data.index(b"token_embd.weight") + len("token_embd.weight")
    for at, value, message in [
        (4, struct.pack("<I", 9), "version 9"),
        (8, struct.pack("<Q", 2**60), "tensors"),
        (16, struct.pack("<Q", 2**60), "keys"),
        (24, struct.pack("<Q", 2**60), "past its end"),
        (entry + 12, struct.pack("<Q", 2**50), "past its end"),
        (entry + 20, struct.pack("<I", 999), "unknown tensor type 999"),
        (entry + 24, struct.pack("<Q", 2**60), "past its end"),
    ]:
        path.write_bytes(data[:at] + value + data[at + len(value) :])
        with pytest.raises(OutriderError, match=message):
            Engine(path)


@given(st.floats(0, 0.99), st.integers(0, 9000), st.integers(0, 255))
def test_a_cut_file_is_refused_and_a_changed_byte_is_no_crash(file, kept, at, byte):
    data, path = bytearray(file.read_bytes()), file.with_name(f"{time.time_ns()}.gguf")
    path.write_bytes(data[: int(kept * len(data))])
    with pytest.raises(OutriderError, match=r"cut short|not a GGUF file"):
        Engine(path)
    data[at] = byte
    path.write_bytes(data)
    try:
        assert Engine(path, drafters="none").generate([5], Sampling(max_tokens=1)).tokens
    except OutriderError as refusal:
        assert len(str(refusal)) < 600


def test_a_file_with_no_suffix_or_the_folder_that_holds_it_can_be_named(file, plain, tmp_path):
    shutil.copy(file, tmp_path / "sha256-0123abcd")
    expected = plain.generate("Hi", SAMPLING).tokens
    assert Engine(tmp_path / "sha256-0123abcd").generate("Hi", SAMPLING).tokens == expected
    shutil.copy(file, tmp_path / "m-Q8_0.gguf")
    assert Engine(tmp_path).generate("Hi", SAMPLING).tokens == expected


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_text_or_a_chat_gets_exactly_one_begin_token(file, tmp_path, opening):
    keys = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 0}
    keys["tokenizer.chat_template"] = opening + "{{ messages[-1].content }}"
    engine = Engine(rewritten(file, tmp_path / "m.gguf", keys))
    for prompt in ("Hi", "<|start|>Hi", [{"role": "user", "content": "Hi"}]):
        assert engine.encode(prompt) == [0, *Engine(file).encode("Hi")]
    assert engine.encode([7, 8]) == [7, 8] and engine.encode([0, 0]) == [0, 0]


def test_a_gemma_4_file_gets_its_begin_token_though_it_says_otherwise(file, tmp_path):
    keys = {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.bos_token_id": 0}
    path = rewritten(file, tmp_path / "m.gguf", keys | {"tokenizer.ggml.model": "gemma4"})
    assert Engine(path).encode("Hi")[0] == 0


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_tensors_that_are_converted_in_pieces_give_the_same_file(family, tmp_path, monkeypatch):
    model = Model(tiny.save(tiny.RANDOM_MODELS[family](), tmp_path))
    write_gguf(model, tmp_path / "whole.gguf")
    monkeypatch.setattr("outrider.convert.job._WEIGHTS_AT_ONCE", 700)
    write_gguf(model, tmp_path / "pieces.gguf")
    assert (tmp_path / "pieces.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


def phi3(folder):
    tokenizer = tiny.sentencepiece_tokenizer()
    tokenizer.add_special_tokens(["<unk>", "<s>", "<|endoftext|>"])
    stripping = ("</s>", "<|user|>", "<|end|>", "<|assistant|>")
    tokenizer.add_special_tokens([AddedToken(t, rstrip=True, normalized=False) for t in stripping])
    write_gguf(Model(tiny.save(tiny.RANDOM_MODELS["phi3"](), folder, tokenizer)), folder / "m.gguf")
    return folder / "m.gguf", tokenizer


@pytest.mark.parametrize("ours", [True, False])
def test_phi3s_markers_take_in_the_blanks_after_them(tmp_path, ours):
    path, original = phi3(tmp_path)
    if not ours:
        keys = {"general.architecture": "phi3", "tokenizer.outrider.rstrip_token_ids": None}
        path = rewritten(path, tmp_path / "other.gguf", keys | {"general.name": "Tuned"})
    text = "<|user|>\nhi<|end|>\n<|assistant|>\n a<|endoftext|>\na"
    assert Engine(path).encode(text) == original.encode(text).ids


@pytest.mark.parametrize(
    ("spellings", "ending"),
    [
        (["<|end_of_text|>"], [True]),
        (["<|file_sep|>", "<|python_tag|>"], [True, False]),
        (["<|return|>", "<|call|>"], [True, True]),
        (["<|tool_response>", "</s>"], [True, False]),
    ],
)
def test_an_answer_ends_wherever_llama_cpp_would_end_it(file, tmp_path, spellings, ending):
    pieces = gguf.GGUFReader(file).fields["tokenizer.ggml.tokens"].contents()
    keys = {"tokenizer.ggml.tokens": pieces + spellings, "tokenizer.ggml.token_type": None}
    path = rewritten(file, tmp_path / "m.gguf", keys)
    ends = Checkpoint.find(Model(path), True).generation.token_ids("eos_token_id")
    assert [len(pieces) + n in ends for n in range(len(spellings))] == ending


def test_an_end_token_that_no_key_names_stops_the_answer(tmp_path):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_special_tokens(["<|end_of_text|>"])
    tiny.save(tiny.random_llama(vocab_size=328), tmp_path, tokenizer)
    write_gguf(Model(tmp_path), tmp_path / "m.gguf")
    result = Engine(tmp_path / "m.gguf").generate("Hi", Sampling(logit_bias={320: 100}))
    assert (result.tokens, result.finish_reason, result.text) == ([320], "stop", "")


def test_a_files_sampling_settings_are_the_defaults(file, plain, tmp_path):
    given = {"temp": 1.5, "top_k": 12, "top_p": 0.9, "min_p": 0.01, "penalty_repeat": 1.1}
    keys = {f"general.sampling.{key}": value for key, value in given.items()}
    engine = Engine(rewritten(file, tmp_path / "m.gguf", keys))
    options = {
        "temperature": 1.5,
        "top_k": 12,
        "top_p": 0.9,
        "min_p": 0.01,
        "repetition_penalty": 1.1,
    }
    assert engine.default_sampling == Sampling(**options)
    expected = plain.generate("Hi", Sampling(**options, seed=1, max_tokens=20))
    assert engine.generate("Hi", Sampling(seed=1, max_tokens=20)).tokens == expected.tokens


def test_convert_keeps_the_sampling_defaults(folder):
    tiny.edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, top_k=20)
    write_gguf(Model(folder), folder / "m.gguf")
    assert Engine(folder / "m.gguf").default_sampling == Sampling(temperature=0.6, top_k=20)


def test_every_pre_tokenizer_loses_no_text_and_smaug_splits_as_llama_3_does(file, tmp_path):
    metadata, text = Checkpoint.find(Model(file), True).gguf.metadata, "It's 12345 types;\n\n 漢é"
    words = {}
    for name, splitting in PRE_TOKENIZERS.items():
        metadata.values["tokenizer.ggml.pre"] = name
        tokenizer = tokenizers.Tokenizer.from_str(
            json.dumps(tokenizer_files(metadata)["tokenizer.json"])
        )
        words[name] = [text[a:b] for _, (a, b) in tokenizer.pre_tokenizer.pre_tokenize_str(text)]
        assert not splitting.byte_level or tokenizer.decode(tokenizer.encode(text).ids) == text
    assert words["smaug-bpe"] == ["It", "'s", " ", "123", "45", " types", ";\n\n", " 漢é"]
    assert Engine(rewritten(file, tmp_path / "m.gguf", {"tokenizer.ggml.pre": "smaug-bpe"}))

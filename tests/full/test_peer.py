import json
import subprocess
import sys

import gguf
import pytest
import tokenizers

from outrider import Engine, Model
from outrider.chat.tokenizer import ChatTokenizer
from outrider.convert.job import write_gguf
from outrider.convert.vocabulary import tokenizer_metadata
from outrider.files.config import Config
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf import vocabulary
from outrider.models.gguf.pretokenizers import PRE_TOKENIZERS
from tests import shipped, tiny
from tests.models.test_gguf import EXPRESSIBLE, phi3
from tests.models.test_tokenizer import gemma_tokenizer
from tests.runners.test_cpu import TOKENS, error
from tests.test_real_models import LARGER, SMALL

pytestmark = [pytest.mark.full, pytest.mark.download]


def test_we_are_as_close_to_float32_as_llama_cpp_is():
    from benchmarks.accuracy import compare

    for ours, peer in compare(SMALL, ["q8", "q4"], threads=2, positions=1024).values():
        assert 0 < ours <= 1.1 * peer


def test_the_race_runs_every_mode(tmp_path):
    options = ["--model", LARGER, "--weights", "q8", "--count", "1", "--max-tokens", "6"]
    command = [sys.executable, "-m", "benchmarks.race", *options, "--output", tmp_path / "race"]
    table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert table.count(" of 1") == 8
    assert (tmp_path / "race.svg").exists()


def test_a_file_from_llama_cpps_quantiser_tokenises_as_it_does_and_is_as_close():
    import llama_cpp

    from benchmarks.accuracy import compare
    from benchmarks.gguf_files import gguf_file
    from benchmarks.setting import real_text

    path, text = str(gguf_file(SMALL, "Q4_K_M")), real_text() + "<|im_start|>naïve  1234 🙂\r\n日本"
    peer = llama_cpp.Llama(path, vocab_only=True, verbose=False)
    assert Engine(path).encode(text) == peer.tokenize(text.encode(), special=True)
    for ours, theirs in compare(SMALL, ["Q4_K_M"], threads=2, positions=512).values():
        assert 0 < ours <= 1.1 * theirs


def test_calibration_lowers_the_divergence_on_other_text_in_both_engines():
    from benchmarks.accuracy import compare

    found = compare(SMALL, ["q4", "calibrated"], threads=2, positions=1024)
    assert all(map(float.__lt__, found["calibrated"], found["q4"]))


@pytest.mark.parametrize("family", sorted(tiny.RANDOM_MODELS.keys() - {"mistral"}))
def test_llama_cpp_reads_our_files_as_the_same_models(family, tmp_path):
    """Mistral is left out, as llama.cpp ignores its window."""
    import llama_cpp

    model = tiny.RANDOM_MODELS[family](**EXPRESSIBLE.get(family, {}))
    write_gguf(Model(tiny.save(model, tmp_path), weights="f32"), path := tmp_path / "m.gguf")
    peer = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False)
    peer.eval(TOKENS)
    assert error(peer.scores[: len(TOKENS)], model) < 0.02


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_llama_cpp_reads_our_files_that_carry_an_mtp_layer(family, tmp_path):
    import llama_cpp

    model = tiny.RANDOM_MODELS[family](**EXPRESSIBLE.get(family, {}))
    shipped.save_mtp(tiny.save(model, tmp_path), model)
    write_gguf(Model(tmp_path, weights="f32"), path := tmp_path / "m.gguf")
    peer = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False)
    peer.eval(TOKENS)
    assert error(peer.scores[: len(TOKENS)], model) < 0.02
    assert any(key.endswith("nextn_predict_layers") for key in peer.metadata)


AWKWARD = [
    "He's GOT 1234567 camelCase'LL naïve éé, x=y+`z`;/\n/ \r\n\r\n  a\t\tb 12 (你好、こん 한국。)",
    "    def f(x):\n\n\n        return x**2  # कि!   \n🙂🙂 Привет, ԱԲ don't 3.14159 $5 ",
]


@pytest.fixture(scope="module")
def real_vocabulary(tmp_path_factory):
    """SmolLM3's tokenizer, which is Llama 3's, in a file with no tensors."""
    model = Model("HuggingFaceTB/SmolLM3-3B")
    checkpoint = Checkpoint.find(model, False)
    return tokenizer_metadata(checkpoint, ChatTokenizer.load(model, checkpoint, False), 128_256)


def test_every_pre_tokenizer_gives_llama_cpps_tokens_and_ends(real_vocabulary, tmp_path):
    import llama_cpp

    distinct = {
        splitting: name for name, splitting in PRE_TOKENIZERS.items() if splitting.byte_level
    }
    for name in distinct.values():
        values = real_vocabulary | {"tokenizer.ggml.pre": name}
        writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
        for key, value in values.items():
            kind = (
                gguf.GGUFValueType.UINT32
                if type(value) is int
                else gguf.GGUFValueType.get_type(value)
            )
            writer.add_key_value(key, value, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        spec = vocabulary.tokenizer_files(Config(path, values))["tokenizer.json"]
        ours = tokenizers.Tokenizer.from_str(json.dumps(spec))
        for text in AWKWARD:
            assert ours.encode(text).ids == peer.tokenize(text.encode()), name
    ends = {t for t in range(128_256) if llama_cpp.llama_vocab_is_eog(peer._model.vocab, t)}
    assert vocabulary.end_tokens(Config(path, values)) == ends


def test_llama_cpp_reads_the_tokenizers_of_our_phi3_and_gemma_files_as_the_originals(tmp_path):
    import llama_cpp

    path, original = phi3(tmp_path)
    text = "<|user|>\na a<|end|>\n<|assistant|>\n"
    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    assert peer.tokenize(text.encode(), special=True) == original.encode(text).ids
    original = gemma_tokenizer()
    write_gguf(Model(tiny.save(tiny.random_llama(), tmp_path / "gemma", original)), path)
    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    assert peer.detokenize([original.token_to_id("\u2581" * 4)]) == b"    "

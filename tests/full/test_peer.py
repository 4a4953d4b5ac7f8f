import subprocess
import sys

import pytest

from outrider import Engine, Model
from outrider.jobs.converting.job import write_gguf
from tests import tiny
from tests.backends.test_native import TOKENS, error
from tests.models.test_gguf import EXPRESSIBLE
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

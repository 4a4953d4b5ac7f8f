"""What release 0.1 stored opens whole. That release is built from the history, and writes it."""

import json
import subprocess

import pytest

from benchmarks.other_commit import python_at
from outrider import Engine, Sampling

pytestmark = pytest.mark.full

RELEASE = "6ab3a58"
WRITER = """
import json, sys
from outrider import Engine, Sampling

engine = Engine(sys.argv[1], drafters="lookup")
engine.observe([5, 6, 7, 8, 9])
engine.save_memory("memory")
answer = lambda engine: engine.generate([5, 6], Sampling(max_tokens=20)).tokens
print(json.dumps([answer(engine), answer(Engine("model.gguf", drafters="none"))]))
"""


def test_weights_lookup_memory_and_converted_files_open(target, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_CACHE", str(cache := tmp_path / "cache"))
    python, environment = python_at(RELEASE)

    def released(*arguments):
        return subprocess.check_output([*python, *arguments], env=environment, cwd=tmp_path)

    released("-m", "outrider", "convert", target, "model.gguf")
    expected = json.loads(released("-c", WRITER, target))

    def weight_files():
        return {path: path.stat().st_mtime_ns for path in (cache / "weights-v1").iterdir()}

    before = weight_files()
    engines = [Engine(model, drafters="lookup") for model in (target, tmp_path / "model.gguf")]
    engines[0].load_memory(tmp_path / "memory")
    assert engines[0]._lookup().remembered() == [5, 6, 7, 8, 9]
    assert [e.generate([5, 6], Sampling(max_tokens=20)).tokens for e in engines] == expected
    assert weight_files() == before

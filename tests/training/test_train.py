import json
import shutil
import subprocess
import sys
import time

import pytest

from outrider import Engine, Model, OutriderError, Sampling
from outrider.convert.job import write_gguf
from outrider.training import job
from tests import tiny


@pytest.mark.full
@pytest.mark.parametrize("kind", ["mtp", "medusa", "eagle"])
def test_killed_training_goes_on_and_auto_uses_the_heads(folder, plain, tmp_path, kind):
    start = (
        "from outrider.training import fitting; fitting.SAVE_EVERY = 1; import outrider.__main__"
    )
    flags = ["--minutes", "0.5", "--output", tmp_path / "heads", "--cache-dir", tmp_path]
    command = [sys.executable, "-c", start, "train", kind, folder, *flags]
    with subprocess.Popen(command) as first:
        while not list(tmp_path.glob("training-v2/*/*.resume")):
            assert first.poll() is None
            time.sleep(0.02)
        first.kill()
    assert (
        "Going on after"
        in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    )
    assert json.loads((tmp_path / "heads/config.json").read_text())["outrider"]["version"] == 1
    assert "--force" in subprocess.run(command, capture_output=True, text=True).stderr

    engine = Engine(Model(folder, cache_dir=tmp_path), draft_tokens=3)
    sampling = Sampling(max_tokens=100, min_tokens=100)
    results = engine.generate_many(["the", "an object", "What"], sampling)
    assert results[0].tokens == plain.generate("the", sampling).tokens
    counts = engine.metrics.drafters["trained mtp" if kind == "mtp" else kind]
    assert 0 < counts.accepted < counts.drafted


def test_training_checks_its_output_and_the_disk_first(folder, tmp_path, monkeypatch):
    with pytest.raises(OutriderError, match="not trained here"):
        job.train(Engine(folder), job.Job("eagle", 1, None, folder, True, 10**6))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1, 1, 10**6))
    with pytest.raises(OutriderError, match="of disk space"):
        job.train(Engine(folder), job.Job("eagle", 1, None, tmp_path / "new", False, 10**9))


@pytest.mark.full
@pytest.mark.parametrize("family", [*tiny.RANDOM_MODELS, "GGUF"])
def test_any_model_can_get_an_mtp_layer(family, tmp_path):
    model = tiny.save(tiny.RANDOM_MODELS.get(family, tiny.random_llama)(), tmp_path / "model")
    if family == "GGUF":
        write_gguf(Model(model), model := tmp_path / "model.gguf")
    target = Model(model, cache_dir=tmp_path)
    prompts = [[token, token + 1] for token in range(5, 25)]
    engine = Engine(target, drafters="none", draft_tokens=0, threads=1)
    job.train(engine, job.Job("mtp", 3, prompts, None, False, 10**8))
    engine = Engine(target, draft_tokens=2)
    sampling = Sampling(temperature=1, seed=0, max_tokens=60, min_tokens=60)
    found = engine.generate_many(prompts[:4], sampling)
    assert found[0].tokens == engine.generate(prompts[0], sampling, drafters="none").tokens
    counts = engine.metrics.drafters["trained mtp"]
    assert 0 < counts.accepted < counts.drafted

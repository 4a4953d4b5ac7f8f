"""What earlier releases stored opens whole, and no cache of theirs is misread or left behind."""

import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from outrider import Engine, OutriderError, Sampling
from tests import tiny
from tests.cli.test_commands import invoke
from tests.inside import drafters_of, estimates_of
from tests.released.releases import FIRST, is_private

pytestmark = [pytest.mark.download, pytest.mark.usefixtures("store")]

ANSWERS = """
import json, sys
from outrider import Engine, Sampling

engines = [Engine(model, drafters="none") for model in sys.argv[1:]]
print(json.dumps([each.generate("An object", Sampling(max_tokens=20)).tokens for each in engines]))
"""


def answer(model, **options):
    with Engine(model, drafters="none", **options) as engine:
        return engine.generate("An object", Sampling(max_tokens=20)).tokens


def test_converted_files_and_downloads_answer_alike_and_leave_no_dead_cache(
    release, store, target, hub, monkeypatch
):
    monkeypatch.setenv("HF_ENDPOINT", hub.address)
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    models = [target, "model.gguf", "us/tiny"]
    release.outrider(["convert", target, "model.gguf"])
    expected = json.loads(release.run(ANSWERS, *models))
    (downloaded,) = store.glob("weights-v?/tiny-*.q8")
    written = downloaded.stat().st_mtime_ns

    assert [answer(model, offline=True) for model in models] == expected
    weights = [path for path in store.glob("weights-v?/*") if path.suffix != ".lock"]
    assert [path.parent.name for path in weights] == ["weights-v2"] * 3
    assert len(list(store.glob("tokenizers-v?/*"))) == 1
    assert release.commit == FIRST or downloaded.stat().st_mtime_ns == written  # not made again


def test_its_weight_cache_is_not_trusted_for_weights_of_the_same_size_and_time(
    second, folder, draft
):
    (before,) = json.loads(second.run(ANSWERS, folder))
    then = (weights := folder / "model.safetensors").stat()
    shutil.copy(draft / "model.safetensors", weights)
    os.utime(weights, ns=(then.st_atime_ns, then.st_mtime_ns))
    assert answer(folder) == answer(draft) != before


REMEMBERING = """
import sys
from outrider import Engine

engine = Engine(sys.argv[1], drafters="lookup")
engine.observe(list(range(5, 40)))
engine.observe([50, 51, 52])
engine.save_memory("memory")
"""


def test_lookup_memory_is_guessed_from_and_saved_again_whole(release, target):
    release.run(REMEMBERING, target)
    for _ in ("as the release saved it", "as we did"):
        engine = Engine(target, drafters="lookup", draft_tokens=1)
        engine.load_memory("memory")
        (lookup,) = drafters_of(engine)
        texts = [text.tokens for text in lookup.earlier_texts.texts]
        assert texts[:2] == [list(range(5, 40)), [50, 51, 52]]
        forced = Sampling(max_tokens=3, logit_bias={20: 100})
        _, step, *_ = engine.stream(range(10, 20), forced)
        assert [guess.token for guess in step.tree] == [21]
        engine.save_memory("memory")
    assert is_private("memory")


KILLED_AFTER_FIVE = """
import os
from outrider.cli import batch

Journal = batch.job.Journal

def record(journal, number, answer, record=Journal.record):
    record(journal, number, answer | {"text": "from the release"})
    if journal.counts()[0] == 5:
        os._exit(9)

Journal.record = record
"""


def test_a_killed_job_keeps_its_rows_and_goes_on(release, folder, draft, caplog):
    Path("in.jsonl").write_text("".join(f'{{"prompt": "row {n}"}}\n' for n in range(20)))
    job = ["batch", folder, "in.jsonl", "out.jsonl", "--max-tokens", 6, "--seed", 1]
    release.outrider(job, after=KILLED_AFTER_FIVE, status=9)

    caplog.set_level("INFO", "outrider.progress")
    notes = invoke(*job).stderr + caplog.text
    assert "Going on after 5 of 20 rows" in notes
    assert release.commit != FIRST or "rounds differently. Its 5 finished rows are kept" in notes
    rows = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert [row["id"] for row in rows] == list(range(1, 21))
    assert [row["text"] for row in rows].count("from the release") == 5
    assert is_private(*Path().glob("out.jsonl*"))

    tiny.edit_json(folder / "generation_config.json", top_k=3)
    with pytest.raises(OutriderError, match=r"the model's generation_config.json \(top_k\)"):
        invoke(*job)
    then = (weights := folder / "model.safetensors").stat()
    shutil.copy(draft / "model.safetensors", weights)
    os.utime(weights, ns=(then.st_atime_ns, then.st_mtime_ns))
    with pytest.raises(OutriderError, match="another model"):
        invoke(*job)


def test_a_killed_job_on_a_table_keeps_its_columns_and_fields(second, target):
    Path("in.csv").write_text("Code,Review\n" + "".join(f"c{n},text {n}\n" for n in range(8)))
    schema = {"type": "object", "properties": {"good": {"type": "boolean"}}, "required": ["good"]}
    Path("schema.json").write_text(json.dumps(schema))
    job = ["batch", target, "in.csv", "out.jsonl", "--template", "Rate {review}", "--keep", "code"]
    job += ["--response-format", "schema.json", "--fields", "--max-tokens", 40]
    second.outrider(job, after=KILLED_AFTER_FIVE, status=9)

    invoke(*job)
    rows = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert [row["Code"] for row in rows] == [f"c{n}" for n in range(8)]
    ours = [row for row in rows if row["text"] != "from the release"]
    assert [type(row["good"]) for row in ours] == [bool] * 3


def test_a_finished_job_is_recognised_and_outputs_keep_their_form(release, target):
    Path("in.csv").write_text("Title\nID;Prompt;Other\n-1;one;x\n;two;y\n=é;;z\n")
    # One token is forced, so the text does not depend on how a release rounds.
    job = ["batch", target, "in.csv", "--max-tokens", 3, "--logit-bias", "70=100", "--seed", 1]
    suffixes = ("csv", "jsonl", "parquet")
    release.outrider(*([*job, f"then.{suffix}"] for suffix in suffixes))
    for suffix in suffixes:
        invoke(*job, now := Path(f"now.{suffix}"))
        assert now.read_bytes() == Path(f"then.{suffix}").read_bytes()
        assert "has 3 rows, of which 1 failed" in invoke(*job, f"then.{suffix}").stderr


def test_a_measured_pair_is_still_followed(release, target, draft):
    flags = ["--candidate", draft, "--measure", "--count", 1, "--max-tokens", 8]
    any_gain = "from outrider.cli import pair; pair._CLEAR_GAIN = 0"
    release.outrider(["pair", target, *flags], after=any_gain)
    assert "measured at" in Engine(target).drafters[f"model:{draft}(weights=q5)"]


def test_its_prompt_cache_is_not_read_and_goes_at_the_first_load(second, store, tmp_path, target):
    roomy = tiny.save(tiny.random_llama(max_position_embeddings=1024), tmp_path / "roomy")
    prompt = " ".join(map(str, range(120)))
    second.outrider(["generate", roomy, prompt, "--raw", "--max-tokens", 2, "--prompt-cache", 1])
    assert len(list(store.glob("prompts-v1/*"))) >= 8

    answer(target)  # another model, and with the prompt cache off
    assert not list(store.glob("prompts-*"))
    for is_cached in (False, True):
        with Engine(roomy, prompt_cache=1) as engine:
            result = engine.generate(prompt, Sampling(max_tokens=2))
        assert bool(result.metrics.cached_tokens) == is_cached
    assert is_private(*store.glob("prompts-*/*"), *store.glob("prompts-*/*/*"))


def test_planner_estimates_are_taken_over_and_bench_results_keep_their_form(second, store, target):
    command = ["bench", target, "--count", 1, "--max-tokens", 32, "--threads", 1, "--output"]
    second.outrider([*command, "then"])
    (file,) = store.glob("planner-v?/*")
    stored = json.loads(file.read_bytes().partition(b"\n")[2])
    del stored["setting"]
    estimates = estimates_of(Engine(target, threads=1))
    assert json.loads(json.dumps(estimates.dump())) == stored

    invoke(*command, "now")
    assert list(store.glob("planner-v?/*")) == [file]
    then, now = (json.loads(Path(f"{name}.json").read_text()) for name in ("then", "now"))
    assert shape(now) == shape(then) and now["version"] == then["version"]


def shape(value):
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items()}
    return list(map(shape, value)) if isinstance(value, list) else None

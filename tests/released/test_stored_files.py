"""What release 0.1 stored opens whole. That release is built from the history, and writes it."""

import json
import subprocess
import sys

import pytest

from benchmarks.other_commit import python_at
from outrider import Engine, Sampling
from tests import tiny

pytestmark = pytest.mark.full

RELEASE = "6ab3a58"
LAST_WITH_JOURNAL_1 = "9693290"
WRITER = """
import json, sys
from outrider import Engine, Sampling

engine = Engine(sys.argv[1], drafters="lookup")
engine.observe([5, 6, 7, 8, 9])
engine.save_memory("memory")
answer = lambda engine: engine.generate([5, 6], Sampling(max_tokens=20)).tokens
print(json.dumps([answer(engine), answer(Engine("model.gguf", drafters="none"))]))
"""
INTERRUPTED = """
import os
from outrider.cli import batch, main

Journal = batch.job.Journal
record = Journal.record

def record_five(journal, number, answer):
    record(journal, number, answer | {"text": "from the release"})
    if journal.counts()[0] == 5:
        os._exit(1)

Journal.record = record_five
main()
"""


def test_weights_lookup_memory_and_converted_files_open(target, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_CACHE", str(cache := tmp_path / "cache"))
    python, environment = python_at(RELEASE)

    def released(*arguments):
        return subprocess.check_output([*python, *arguments], env=environment, cwd=tmp_path)

    released("-m", "outrider", "convert", target, "model.gguf")
    expected = json.loads(released("-c", WRITER, target))

    assert list((cache / "weights-v1").glob("*.q8"))
    engines = [Engine(model, drafters="lookup") for model in (target, tmp_path / "model.gguf")]
    engines[0].load_memory(tmp_path / "memory")
    assert engines[0]._lookup().remembered() == [5, 6, 7, 8, 9]
    assert [e.generate([5, 6], Sampling(max_tokens=20)).tokens for e in engines] == expected
    assert not (cache / "weights-v1").exists()  # rebuilt, and not left behind


@pytest.mark.parametrize("commit", [RELEASE, LAST_WITH_JOURNAL_1])
def test_an_interrupted_batch_job_keeps_its_rows_and_goes_on(folder, tmp_path, monkeypatch, commit):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    python, environment = python_at(commit)
    rows = "".join(json.dumps({"prompt": f"row {n}"}) + "\n" for n in range(40))
    (tmp_path / "in.jsonl").write_text(rows)
    job = ["batch", folder, "in.jsonl", "out.jsonl", "--max-tokens", "6", "--seed", "1"]
    subprocess.run([*python, "-c", INTERRUPTED, *job], env=environment, cwd=tmp_path)
    assert not (tmp_path / "out.jsonl").exists()

    command = [sys.executable, "-m", "outrider", *job]
    notes = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "Going on after 5 of 40 rows" in notes
    assert commit != RELEASE or "rounds differently. Its 5 finished rows are kept" in notes
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [row["id"] for row in rows] == list(range(1, 41))
    assert [row["text"] for row in rows].count("from the release") == 5

    tiny.edit_json(folder / "generation_config.json", top_k=3)
    notes = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "a change to the model's generation_config.json (top_k)" in notes


@pytest.mark.parametrize("commit", [RELEASE, LAST_WITH_JOURNAL_1])
def test_a_finished_job_is_recognised_and_outputs_keep_their_form(target, tmp_path, commit):
    python, environment = python_at(commit)
    environment["OUTRIDER_CACHE"] = str(tmp_path / "cache")
    (tmp_path / "in.csv").write_text("Title\nID;Prompt;Other\n-1;one;x\n;two;y\n=é;;z\n")
    # One token is forced, so the text does not depend on how a release rounds.
    flags = ["--max-tokens", "3", "--logit-bias", "70=100", "--seed", "1"]

    def batch(python, output, environment=None):
        command = [*python, "-m", "outrider", "batch", target, "in.csv", output, *flags]
        options = {"cwd": tmp_path, "env": environment, "stderr": subprocess.STDOUT}
        return subprocess.check_output(command, text=True, **options)

    for suffix in ("csv", "jsonl", "parquet"):
        batch(python, then := tmp_path / f"then.{suffix}", environment)
        batch([sys.executable], now := tmp_path / f"now.{suffix}")
        assert now.read_bytes() == then.read_bytes()
    assert "has 3 rows, of which 1 failed. The seed was 1." in batch([sys.executable], then)


FIRST_GUESSES = """
import json, sys
from outrider import Engine, Sampling

engine = Engine(sys.argv[1], drafters=sys.argv[2], draft_tokens=1)
guesses = {}
for start in range(5, 65):
    first, second, *_ = engine.stream(range(start, start + 9), Sampling(max_tokens=3, min_tokens=3))
    guesses |= {f"{start} {first.tokens}": guess.token for guess in second.tree}
print(json.dumps(guesses))
"""


@pytest.mark.parametrize("kind", ["eagle", "medusa"])
def test_trained_heads_are_found_and_guess_what_they_did(deep, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    python, environment = python_at(RELEASE)

    def run(*command, env=environment):
        return subprocess.check_output(command, env=env, cwd=tmp_path, text=True)

    form = run(*python, "-m", "outrider", "train", kind, deep, "--minutes", "0.2").strip()
    assert kind in Engine(deep).drafters
    then = json.loads(run(*python, "-c", FIRST_GUESSES, deep, form))
    now = json.loads(run(sys.executable, "-c", FIRST_GUESSES, deep, form, env=None))
    same = [then[text] == now[text] for text in then.keys() & now.keys()]
    assert len(same) >= 30 and sum(same) >= 0.8 * len(same)  # the two round differently


def test_a_measured_pair_is_still_followed(target, draft, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    python, environment = python_at(RELEASE)
    any_gain = "from outrider.cli import main, pair; pair._CLEAR_GAIN = 0; main()"
    command = ["pair", target, "--candidate", draft, "--measure", "--count", "1"]
    subprocess.run([*python, "-c", any_gain, *command], env=environment, cwd=tmp_path, check=True)
    assert "measured at" in Engine(target).drafters[f"model:{draft}(weights=q4)"]

"""Weights are known by their bytes. Archives and images give all files the same time."""

import os
import shutil
from types import SimpleNamespace

import pytest

from outrider import Engine, Model, OutriderError, Sampling
from outrider.convert.job import write_gguf
from outrider.drafters.learned.trained import note_heads, trained_heads
from outrider.models import versions
from outrider.models.checkpoint import Checkpoint
from outrider.pairing.choices import Choice, store_choice, stored_choice
from outrider.runners.cpu import conversion
from tests import tiny
from tests.cli.test_commands import invoke


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "store"))
    monkeypatch.setattr(versions, "_CLOCK_STEP", -1)  # as if every file had been there a while
    return tmp_path / "store"


def replace(path, other):
    """Overwrite a file in place with one of the same size, and give it back its time."""
    before = path.stat()
    path.write_bytes(other.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def answer(source, prompt="Hello", **options):
    with Engine(source, drafters="none", **options) as engine:
        return engine.generate(prompt, Sampling(max_tokens=8, logprobs=0))


def found(folder):
    return Checkpoint.find(Model(folder), offline=True)


def test_replaced_weights_answer_and_leave_no_file_of_the_old_ones(folder, draft, store):
    before = answer(folder).logprobs
    answer(folder, weights="q4")
    assert len(list(store.rglob("*.q?"))) == 2
    replace(folder / "model.safetensors", draft / "model.safetensors")
    after = answer(folder).logprobs
    assert len(list(store.rglob("*.q?"))) == 1
    assert after == answer(draft).logprobs != before


def test_a_replaced_gguf_file_answers(folder, draft, tmp_path):
    write_gguf(Model(folder), ours := tmp_path / "ours.gguf")
    shutil.copy(draft / "model.safetensors", folder)
    write_gguf(Model(folder), other := tmp_path / "other.gguf")
    before = answer(ours).logprobs
    replace(ours, other)
    assert answer(ours).logprobs == answer(other).logprobs != before


def test_the_prompt_cache_does_not_serve_replaced_weights(tmp_path):
    ours, other = (
        tiny.save(tiny.random_llama(noise=noise, max_position_embeddings=1024), tmp_path / name)
        for name, noise in {"ours": 0, "other": 0.1}.items()
    )
    prompt = list(range(5, 305))
    assert [answer(ours, prompt, prompt_cache=1).metrics.cached_tokens for _ in "12"] == [0, 288]
    replace(ours / "model.safetensors", other / "model.safetensors")
    assert answer(ours, prompt, prompt_cache=1).logprobs == answer(other, prompt).logprobs


def test_one_changed_byte_anywhere_is_another_version(folder):
    seen, weights = {found(folder).version()}, folder / "model.safetensors"
    for place in (-1, -1501, -40_003):
        data = bytearray(weights.read_bytes())
        data[place] ^= 1
        (changed := folder / "changed").write_bytes(data)
        replace(weights, changed)
        seen.add(found(folder).version())
    assert len(seen) == 4


def test_a_file_system_that_makes_up_times_and_inodes_is_not_trusted(folder, draft, monkeypatch):
    def made_up(descriptor, real=os.fstat):
        size = real(descriptor).st_size
        return SimpleNamespace(st_size=size, st_mtime_ns=0, st_ctime_ns=0, st_ino=1)

    monkeypatch.setattr(versions, "os", SimpleNamespace(fstat=made_up, pread=os.pread))
    before = found(folder).version()
    replace(folder / "model.safetensors", draft / "model.safetensors")
    assert found(folder).version() != before


def test_a_file_is_hashed_once_and_a_damaged_record_costs_only_that(folder, store, monkeypatch):
    first = found(folder).version()
    (record,) = (store / "versions-v1").iterdir()
    record.write_text('{"version": 1, "hashes": 3}')
    assert found(folder).version() == first
    monkeypatch.delattr(versions, "_hash")
    assert found(folder).version() == first


def test_weights_that_change_while_they_are_converted_are_not_kept(
    folder, draft, store, monkeypatch
):
    def meanwhile(*arguments, write=conversion._write):
        replace(folder / "model.safetensors", draft / "model.safetensors")
        write(*arguments)

    monkeypatch.setattr(conversion, "_write", meanwhile)
    with pytest.raises(OutriderError, match="changed while they were read"):
        answer(folder)
    assert not list(store.rglob("*.q8"))


def test_heads_pairs_and_jobs_follow_the_bytes_and_not_the_time(
    folder, target, draft, store, tmp_path
):
    (prompts := tmp_path / "in.txt").write_text("Hi")
    job = ["batch", folder, prompts, tmp_path / "out.csv", "--max-tokens", 2]
    invoke(*job)
    note_heads(store, found(folder), "eagle", draft)
    store_choice(found(folder), Model(folder), choice := Choice("us/small", 1.5))

    def recognised():
        return trained_heads(store, found(folder)), stored_choice(found(folder), Model(folder))

    replace(folder / "model.safetensors", draft / "model.safetensors")
    assert recognised() == (None, None)
    with pytest.raises(OutriderError, match="another model"):
        invoke(*job)

    shutil.copy(target / "model.safetensors", folder)  # the first bytes, with a new time
    assert recognised() == (("eagle", draft), choice)
    assert "has 1 row" in invoke(*job).stderr

import errno
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from outrider import Engine, Model, OutriderError, Sampling, _core
from outrider.runners.hardware import machine
from tests import tiny
from tests.cli.test_commands import OUTRIDER, invoke


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "store"))
    return tmp_path / "store"


def answer(source):
    return (
        Engine(source, drafters="none")
        .generate("Hello", Sampling(max_tokens=8, logprobs=0))
        .logprobs
    )


def test_weights_are_converted_once(target, store):
    first = answer(target)
    (file,) = store.rglob("*.q8")
    written = file.stat().st_mtime_ns
    assert answer(target) == first
    assert file.stat().st_mtime_ns == written


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-100],
        lambda data: data + b"more",
        lambda data: data[:50_000] + bytes([data[50_000] ^ 1]) + data[50_001:],
    ],
)
def test_a_damaged_cache_is_rebuilt(target, store, damage):
    first = answer(target)
    (file,) = store.rglob("*.q8")
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    file.with_name(f"{file.name}.0a1b2c3d.partial").write_bytes(b"left by a killed process")
    assert answer(target) == first
    assert file.read_bytes() == whole
    assert not list(store.rglob("*.partial"))


def test_a_changed_folder_replaces_its_cached_weights(folder, draft, store):
    before = answer(folder)
    shutil.copy(draft / "model.safetensors", folder)
    after = answer(folder)
    assert len(list(store.rglob("*.q8"))) == 1
    assert after == answer(draft) != before


def test_two_processes_convert_once_between_them(target, store):
    command = [*OUTRIDER, "generate", target, "Hi", "--max-tokens", "5"]
    runs = [subprocess.Popen(command, stdout=-1, stderr=-1) for _ in range(2)]
    (first, notes), (second, more_notes) = (run.communicate() for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    assert first == second
    assert (notes + more_notes).count(b"Converting") == 1


def test_target_and_draft_have_options_of_their_own(target, draft, tmp_path):
    drafter = f"model:{draft}(weights=q4, cache_dir={tmp_path / 'b'})"
    Engine(Model(target, cache_dir=tmp_path / "a"), drafters=f"lookup,{drafter}")
    found = {(file.parts[-3], file.suffix) for file in tmp_path.rglob("*.q?")}
    assert found == {("a", ".q8"), ("b", ".q4")}


def test_a_full_disk_is_named_before_the_work(target, store, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(OutriderError, match="of disk space"):
        Engine(target)


def test_a_disk_that_fills_midway_keeps_no_part(target, store, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OutriderError, match="No space left"):
        Engine(target)
    assert [file for file in store.glob("weights*/*") if file.suffix != ".lock"] == []


def test_a_cache_that_is_a_file_is_named(target, store):
    store.write_text("")
    with pytest.raises(OutriderError, match="Cannot use the cache"):
        Engine(target)


def test_a_model_too_large_for_memory_is_refused_before_it_is_read(folder):
    tiny.edit_json(folder / "config.json", hidden_size=1 << 20, intermediate_size=1 << 22)
    with pytest.raises(OutriderError, match=r"GB of memory at q8.*q4"):
        Engine(folder)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b",
            "sys/fs/cgroup/a/cpu.max": "350000 100000",
            "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            "sys/fs/cgroup/a/memory.max": "5000",
        },
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/\n3:memory:/",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
        },
    ],
)
def test_cores_and_memory_follow_affinity_and_cgroups(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert machine.usable_cores(tmp_path) == 8
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.usable_cores(tmp_path) == 3
    assert machine.usable_memory(tmp_path) == 5000
    limit = tmp_path / next(name for name in files if "/memory." in name)
    version_2 = limit.name == "memory.max"
    limit.with_name("memory.current" if version_2 else "memory.usage_in_bytes").write_text("4700")
    total = "" if version_2 else "total_"
    limit.with_name("memory.stat").write_text(f"{total}active_file 100\n{total}inactive_file 200\n")
    assert machine.usable_memory(tmp_path) == 600


def test_our_commands_never_cut_a_file_that_an_engine_has_mapped(folder, store):
    engine, sampling = Engine(folder, drafters="none"), Sampling(max_tokens=9, logprobs=1)
    expected = engine.generate("Hi", sampling).logprobs
    tiny.save(tiny.random_llama(num_hidden_layers=1), folder)
    Engine(folder)  # converts to the same name, and a smaller size
    assert engine.generate("Hi", sampling).logprobs == expected
    assert invoke("cache", "remove", "all").exit_code == 0
    assert engine.generate("Hi", sampling).logprobs == expected


def test_a_kernel_set_that_the_processor_lacks_is_named(target, monkeypatch):
    monkeypatch.setenv("OUTRIDER_ISA", "abacus")
    with pytest.raises(OutriderError, match=r"OUTRIDER_ISA.*portable"):
        Engine(target)


@pytest.mark.parametrize("linked", [False, True])
def test_a_conversion_removes_the_earlier_layouts_files_and_no_others(target, store, linked):
    old = store / ("elsewhere" if linked else "weights-v1")
    old.mkdir(parents=True)
    if linked:
        (store / "weights-v1").symlink_to(old)
        (old / "notes.gguf").touch()
    for ending in ("q8", "q8.lock", "gguf", "bf16.0a1b2c3d.partial"):
        (old / f"Any-Model-1.7B-0123456789abcdef.{ending}").write_bytes(b"old")
    assert "Any-Model" in invoke("cache", "list", "weights").stdout
    answer(target)
    assert [path.name for path in old.iterdir()] == ["notes.gguf"] if linked else not old.exists()


def test_every_kernel_set_reads_the_file_that_another_wrote(target, store, monkeypatch):
    first = answer(target)
    (file,) = store.rglob("*.q8")
    written = file.stat().st_mtime_ns
    for kernels in _core.kernel_sets():
        monkeypatch.setenv("OUTRIDER_ISA", kernels)
        assert answer(target) == first
    assert list(store.rglob("*.q8")) == [file] and file.stat().st_mtime_ns == written


def test_memory_nodes_hold_only_the_processors_that_we_may_use(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2, 11}, raising=False)
    for node, cpus in {10: [10, 11], 0: [0, 1, 2], 1: [5], 3: []}.items():
        for name in ("cpulist", *(f"cpu{cpu}" for cpu in cpus)):
            (tmp_path / f"sys/devices/system/node/node{node}" / name).mkdir(parents=True)
    assert machine.memory_nodes(tmp_path) == [(0, [1, 2]), (10, [11])]


def test_processors_of_one_name_are_told_apart_but_not_by_their_clock(tmp_path):
    def described(model, megahertz):
        facts = f"model\t\t: {model}\nmodel name\t: AMD EPYC\ncpu MHz\t\t: {megahertz}\n\n"
        (tmp_path / "proc/cpuinfo").write_text(facts)
        return machine.description(tmp_path)

    (tmp_path / "proc").mkdir()
    assert described(1, 2500) == described(1, 3100) != described(17, 2500)

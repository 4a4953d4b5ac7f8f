"""Slow cores and unused GPUs, on made-up machines."""

import importlib.util
import os

import pytest

from outrider import Model
from outrider.models.checkpoint import Checkpoint
from outrider.runners.hardware import machine, threads
from outrider.runners.transformers import unused_gpu

CPUS = "sys/devices/system/cpu"
SIBLINGS = {f"{CPUS}/cpu{n}/topology/thread_siblings_list": f"{n & 6}-{n | 1}" for n in range(4)}


def made_up(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


def capacities(*values):
    return {f"{CPUS}/cpu{n}/cpu_capacity": value for n, value in enumerate(values)}


@pytest.mark.parametrize(
    ("files", "fast", "cores"),
    [
        ({}, 8, 8),
        (SIBLINGS | {"sys/devices/cpu_core/cpus": "0-3\n"}, 2, 6),
        ({"sys/devices/cpu_core/cpus": "0,6-11\n"}, 3, 8),
        (capacities(*[414] * 4, 920, 920, 920, 1024), 4, 8),
    ],
)
def test_fast_cores_are_told_from_slow_ones(tmp_path, monkeypatch, files, fast, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    root = made_up(tmp_path, files)
    assert (machine.fast_cores(root), machine.usable_cores(root)) == (fast, cores)


@pytest.mark.parametrize(("with_slow_ones", "chosen"), [(0.8, 8), (0.99, 4), (1.3, 4)])
def test_slow_cores_are_used_only_if_a_trial_finds_that_they_help(
    tmp_path, monkeypatch, with_slow_ones, chosen
):
    trials = [{4: 1.0, 8: with_slow_ones}]
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path))
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    monkeypatch.setattr(machine, "fast_cores", lambda: 4)
    monkeypatch.setattr(threads, "_pass_seconds", lambda *_: trials.pop())
    assert [threads.default_threads(), threads.default_threads()] == [chosen] * 2


def test_the_trial_times_each_number_of_threads(monkeypatch):
    monkeypatch.setattr(threads, "_MATRICES", 1)
    seconds = threads._pass_seconds([1, 2], "portable")
    assert list(seconds) == [1, 2] and min(seconds.values()) > 0


def hint(target, root, **options):
    model = Model(target, cache_dir=root / "cache", **options)
    return unused_gpu.unused_gpu(model, Checkpoint.find(model, offline=True), root)


@pytest.mark.parametrize(("memory", "fits"), [(8 * 10**9, True), (1000, False), (0, False)])
def test_a_gpu_is_pointed_out_if_torch_sees_it_and_the_model_fits(
    target, tmp_path, monkeypatch, memory, fits
):
    assert not hint(target, tmp_path)
    root, answers = made_up(tmp_path, {"dev/nvidia0": ""}), [memory]
    monkeypatch.setattr(unused_gpu, "_memory_of", lambda device: answers.pop())  # asked once
    assert not hint(target, root, device="cpu")
    assert (hint(target, root) or "").endswith("To use it, give --device cuda.") == fits
    assert ("without --weights" in (hint(target, root, weights="q4") or "")) == fits


def test_without_torch_the_hint_says_what_to_install(target, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "install outrider[torch]" in hint(target, made_up(tmp_path, {"dev/nvidia0": ""}))


@pytest.mark.full
def test_torch_is_asked_for_the_memory():
    import torch

    assert bool(unused_gpu._memory_of("cuda")) == torch.cuda.is_available()

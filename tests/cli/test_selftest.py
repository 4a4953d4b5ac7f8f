import logging
import subprocess

import pytest

from outrider import OutriderError, _core
from outrider.runners.cpu.runner import CpuRunner
from outrider.selftest import guessing, kernels, passes
from outrider.selftest.report import Report
from tests.cli.test_commands import OUTRIDER, invoke


@pytest.fixture(autouse=True)
def log_level(caplog):
    """The command quietens this logger for good. `caplog` puts its level back afterwards."""
    caplog.set_level(logging.NOTSET, "outrider.progress")


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], ["--device", "cpu"]], ids=str)
def test_the_whole_report(tmp_path, monkeypatch, flags):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [*OUTRIDER, "selftest", "--cache-dir", tmp_path, *flags]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "All passed" in text and "1 row" in text and str(tmp_path) not in text
    assert flags or all(f"ok: {name} " in text for name in _core.kernel_sets())
    assert not list(tmp_path.glob("selftest/*"))


def test_the_torch_backend_is_checked_as_on_a_gpu(as_on_a_gpu):
    assert invoke("selftest", "--device", "cpu", "--no-timings").stdout.count("- ok") == 3


def test_a_device_that_is_absent_is_named():
    with pytest.raises(OutriderError, match="There is no device cuda:31"):
        invoke("selftest", "--device", "cuda:31")


@pytest.mark.parametrize("is_faulty", [False, True])
def test_rows_that_depend_on_their_neighbours_are_found(tmp_path, monkeypatch, is_faulty):
    def forward(runner, feeds, forward=CpuRunner.forward):
        return [rows * (1 + 1e-6 * is_faulty * len(rows)) for rows in forward(runner, feeds)]

    monkeypatch.setattr(CpuRunner, "forward", forward)
    report = Report((lines := []).append)
    guessing.check_guessing(report, guessing.small_models(tmp_path), threads=3)
    assert (len(lines), report.failures) == (3, 3 * is_faulty)


def test_a_kernel_set_that_differs_or_crashes_is_named(monkeypatch):
    monkeypatch.setenv("OUTRIDER_ISA", "portable")  # so that it is put back
    right = kernels._digests("portable", {})
    assert len(set(right.values())) == len(_core.GGUF_FORMATS)
    found = {"portable": right, "odd": right | {"Q4_K": b""}, "illegal": None}
    monkeypatch.setattr(_core, "kernel_sets", lambda: list(found))
    monkeypatch.setattr(kernels, "_digests_apart", lambda name, models: found[name])
    kernels.check_kernels(Report((lines := []).append), {})
    assert lines[1:] == ["- FAILED: odd differs in Q4_K", "- FAILED: illegal crashed"]


def test_a_pass_is_judged_by_the_longer_of_its_two_limits():
    seconds = {passes.READ: 20, passes.ARITHMETIC: 8, 1: 25, 4: 64}
    assert [passes.share_of_roofline(seconds, rows) for rows in (1, 4)] == [0.8, 0.5]


def test_few_thread_counts_cover_a_large_machine():
    assert passes.thread_counts(64, 64, 64) == [1, 8, 16, 32, 64]
    assert passes.thread_counts(6, 14, 6) == [1, 3, 6, 7, 14]

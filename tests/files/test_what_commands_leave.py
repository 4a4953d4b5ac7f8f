"""Files that hold users' text are their owner's alone, and a killed command leaves no part."""

import os
import signal
import subprocess
import sys

import pytest

from outrider import Engine, Model
from outrider.batch.journal import Journal
from outrider.training import fitting, job
from tests.cli.test_commands import invoke

KILLED_AT_THE_FIRST_TENSOR = """
import gguf, os, signal
gguf.GGUFWriter.write_tensor_data = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
import outrider.__main__
"""


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    (tmp_path / "in.txt").write_text("My door code is 7391.")
    monkeypatch.chdir(work)
    umask = os.umask(0o022)
    yield work
    os.umask(umask)


def private(folder):
    """Tell for each file, by its name, whether it is its owner's alone."""
    return {path.name: not path.stat().st_mode & 0o077 for path in folder.iterdir()}


def test_a_job_is_private_while_it_runs_and_afterwards(target, work, monkeypatch):
    def record(*arguments, record=Journal.record):
        record(*arguments)
        meanwhile.update(private(work))

    meanwhile = {}
    monkeypatch.setattr(Journal, "record", record)
    invoke("batch", target, "../in.txt", "out.csv", "--max-tokens", 2)
    assert meanwhile == {"out.csv.job": True, "out.csv.job-wal": True}
    assert private(work) == {"out.csv.job": True, "out.csv": True}


def test_a_saved_chat_and_its_memory_are_private(target, work):
    invoke("chat", target, "--max-tokens", 2, "--memory", "memory", stdin="Hi\n/save trip\n")
    assert private(work).items() >= {"trip.json": True, "memory": True}.items()


def test_bench_results_are_private_if_the_prompts_are_the_users(target, work):
    flags = ["--max-tokens", 4, "--drafters", "lookup", "--count", 1]
    invoke("bench", target, "../in.txt", *flags, "--output", "mine")
    invoke("bench", target, *flags, "--output", "usual")
    assert private(work).items() >= {"mine.json": True, "usual.json": False}.items()


def test_all_that_training_makes_of_a_users_prompts_is_private(target, work, monkeypatch):
    def save_and_end(self, *_):
        self._save()
        (answers,) = work.glob("training-v2/*")
        meanwhile.update(private(answers), folder=private(answers.parent)[answers.name])

    meanwhile = {}
    monkeypatch.setattr(fitting.Fitting, "run", save_and_end)
    engine = Engine(Model(target, cache_dir=work), drafters="none", draft_tokens=0, threads=1)
    prompts = [[token, token + 1] for token in range(5, 9)]
    job.train(engine, job.Job("medusa", 600, prompts, work / "out", False, 10**8, raw=True))
    assert meanwhile.keys() >= {"00000000.safetensors", "medusa.resume", "folder"}
    assert all(closed for name, closed in meanwhile.items() if name != "lock")
    assert private(work / "out")["model.safetensors"]


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="elsewhere, the next writer removes it")
def test_a_killed_convert_leaves_nothing(target, work):
    command = [sys.executable, "-c", KILLED_AT_THE_FIRST_TENSOR, "convert", target, "out.gguf"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert not list(work.iterdir())

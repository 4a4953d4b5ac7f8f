"""Closing, dropping and forking an engine."""

import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref

import psutil
import pytest

from outrider import Engine, Model, OutriderError
from outrider.drafters import DraftModel
from tests import tiny
from tests.engine.test_scheduling import Gate, exactly
from tests.inside import runner_of, worker_of


def resources():
    process = psutil.Process()
    mapped = [m.path for m in process.memory_maps(grouped=False) if "weights-v2" in m.path]
    return process.num_threads(), process.num_fds(), len(mapped)


@pytest.mark.parametrize("count", [5, pytest.param(1000, marks=pytest.mark.full)])
def test_closed_engines_leave_no_thread_file_or_mapping(target, draft, count):
    def used_and_closed():
        with Engine(target, drafters=f"lookup,model:{draft}", draft_tokens=2, threads=3) as engine:
            assert engine.generate("Hello", exactly(5)).metrics.drafted
        return engine

    used_and_closed()
    gc.collect()
    gc.disable()  # closing must not rely on the collector
    try:
        before, closed = resources(), [used_and_closed() for _ in range(count)]
        assert all(now <= then for now, then in zip(resources(), before, strict=True))
    finally:
        gc.enable()
    assert closed[0].metrics.output_tokens == 5


def test_engines_on_one_loaded_model_share_their_temporary_files(target, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, counts = Model(tiny.random_llama(), tokenizer=target), []
    for _ in range(3):
        Engine(model, drafters="none").close()
        counts.append(len(list(tmp_path.rglob("*"))))
    assert counts == counts[:1] * 3


def test_closing_ends_running_and_waiting_requests_and_refuses_new_ones(target):
    engine = Engine(target, drafters=(gate := Gate()), draft_tokens=1, max_sequences=1)
    streams, context = [engine.stream("a", exactly(200)) for _ in range(2)], engine.context("a")
    assert gate.reached.wait(30)
    threading.Timer(0.1, gate.open.set).start()
    engine.close()
    engine.close()
    for call in (streams[0].result, streams[1].result, context.generate, engine.status):
        with pytest.raises(OutriderError, match="engine is closed"):
            call()


def test_a_dropped_engine_ends_its_requests_and_is_then_freed(target):
    engine = Engine(target)
    stream, thread = engine.stream("Hello", exactly(100)), worker_of(engine)._thread
    runner = weakref.ref(runner_of(engine))
    del engine
    assert len(stream.result().tokens) == 100
    for _ in range(300):  # its thread may still be ending the last step
        gc.collect()
        thread.join(0.1)
        if not thread.is_alive():
            break
    assert runner() is None and not thread.is_alive()


def test_a_dropped_draft_model_leaves_the_budget(target, draft):
    engine, prompt = Engine(target, drafters="none", draft_tokens=2), list(range(2, 100))
    engine.generate(prompt, exactly(20))
    before, drafter = engine.status(), DraftModel(draft)
    engine.generate(prompt, exactly(20), drafters=drafter)
    during = engine.status()
    assert during.kv_bytes > before.kv_bytes and during.kv_limit < before.kv_limit
    del drafter
    gc.collect()
    assert engine.status() == before


def passes_in_a_child(check):
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        try:
            check()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_idle_engine_works_on_after_a_fork_and_a_busy_one_says_why_not(target):
    engine, gate = Engine(target, threads=2, draft_tokens=1), Gate()
    expected = engine.generate("Hello", exactly(20)).tokens

    def works():
        assert engine.generate("Hello", exactly(20)).tokens == expected
        assert psutil.Process().num_threads() == 3  # with the scheduler's and a helper
        engine.close()

    def refuses():
        for call in (stream.result, lambda: engine.generate("a")):
            with pytest.raises(OutriderError, match="fork"):
                call()
        engine.close()

    assert passes_in_a_child(works)
    stream = engine.stream("Hello", exactly(20), drafters=gate)
    assert gate.reached.wait(30) and passes_in_a_child(refuses)
    gate.open.set()
    assert stream.result().tokens == expected


def test_an_exit_handler_can_still_use_the_engine(target, tmp_path):
    script = (
        "import atexit, sys, outrider\n"
        "atexit.register(lambda: engine.save_memory(sys.argv[2]))\n"
        "engine = outrider.Engine(sys.argv[1], drafters='lookup')"
    )
    subprocess.run([sys.executable, "-c", script, target, tmp_path / "memory"], timeout=60)
    assert (tmp_path / "memory").exists()


@pytest.mark.full
def test_a_new_torch_engine_works_in_a_forked_child(tmp_path):
    script = (
        "import multiprocessing, sys\n"
        "from outrider import Engine, Sampling\n"
        "def answer():\n"
        "    engine = Engine(sys.argv[1], backend='torch', threads=2)\n"
        "    return engine.generate([5] * 99, Sampling(max_tokens=9)).tokens\n"
        "expected = answer()\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool:\n"
        "    assert pool.apply_async(answer).get(30) == expected"
    )
    folder = tiny.save(tiny.random_llama(hidden_size=256, intermediate_size=1024), tmp_path)
    subprocess.run([sys.executable, "-c", script, folder], timeout=120, check=True)

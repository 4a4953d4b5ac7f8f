import sys

import pytest

from outrider import Engine, Model, _core
from outrider.runners.hardware import kernel_choice

# The real trial, on made-up sets that are the widest real one with a fault each.
FAULTY_SETS = """
import os, signal, sys, time
from outrider import _core
from outrider.runners.hardware import kernel_trial

real, multiply, Program = _core.kernel_sets()[0], _core.multiply, _core.Program
clock = [0.0]

def faulty(name, *others):
    if name == "illegal":
        os.kill(os.getpid(), signal.SIGILL)
    clock[0] += {"slow": 2, "hardly-faster": 0.99, "wrong": 0.1}.get(name, 1)
    return multiply(name if name == "portable" else real, *others) + (name == "wrong")

_core.multiply, time.perf_counter = faulty, lambda: clock[0]
_core.Program = lambda name, *others: Program(name if name == "portable" else real, *others)
kernel_trial._ROUNDS, kernel_trial._TIMED_WIDTH = 1, 256
kernel_trial.main(sys.argv[1:])
"""


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Return the choice of a new process, on a processor with these sets."""
    monkeypatch.delenv("OUTRIDER_ISA", raising=False)
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path))

    def choose(*sets, trial=FAULTY_SETS):
        monkeypatch.setattr(_core, "kernel_sets", lambda: [*sets, "portable"])
        if trial:
            monkeypatch.setattr(kernel_choice, "_TRIAL", ["-c", trial])
        kernel_choice._chosen.cache_clear()
        return kernel_choice.kernel_set()

    return choose


def test_the_fastest_right_set_is_chosen_once_and_each_faulty_one_gets_a_line(choose, caplog):
    sets = ["slow", "wrong", "illegal", "good", "hardly-faster"]
    assert choose(*sets) == "good"
    assert caplog.messages == [
        "The illegal kernels crashed in their trial, and are left out.",
        "The wrong kernels gave wrong results in their trial, and are left out.",
    ]
    assert choose(*sets, trial="print('fastest slow')") == "good"
    assert len(caplog.messages) == 2


def test_where_every_set_fails_the_portable_one_runs(choose):
    assert choose("wrong", "illegal") == "portable"


def test_another_processor_that_shares_the_cache_holds_its_own_trial(choose):
    assert choose("a", "b", trial="print('fastest b')") == "b"
    assert choose("c", "a", "b", trial="print('fastest c')") == "c"


def test_a_trial_that_cannot_start_leaves_the_widest_set(choose, caplog):
    assert choose("wide", "narrow", trial="raise SystemExit(1)") == "wide"
    assert not caplog.messages


def test_a_trial_that_is_killed_blames_no_set(choose, caplog):
    killed = "import os; print('trying wide', flush=True); os.kill(os.getpid(), 9)"
    assert choose("wide", "narrow", trial=killed) == "wide"
    assert not caplog.messages


def test_a_wrong_set_stays_out_though_the_trial_does_not_end(choose):
    assert choose("wide", "narrow", trial="print('differs wide'); 1 / 0") == "narrow"


@pytest.mark.parametrize(
    ("trial", "expected"),
    [
        ("print('trying a', flush=True) or os.abort() if 'a' in sys.argv else 1 / 0", "b"),
        ("print('differs a', flush=True); time.sleep(60)", "b"),
        ("'b' in sys.argv or 1 / 0; print('differs a\\ntrying b', flush=True); os.abort()", "c"),
        ("os.write(1, b'\\xff\\nfastest c')", "c"),
    ],
    ids=["aborts", "hangs", "differs and crashes", "garbles"],
)
def test_a_set_that_failed_stays_out_however_the_trial_ends(choose, monkeypatch, trial, expected):
    if "sleep" in trial:
        monkeypatch.setattr(kernel_choice, "_MOST_SECONDS", 1)
    assert choose("a", "b", "c", trial=f"import os, sys, time; {trial}") == expected


@pytest.mark.parametrize("damaged", ["1", "9", "-1", ""])
def test_a_damaged_choice_is_made_again(choose, tmp_path, damaged):
    assert choose("a", "b", trial="print('fastest b')") == "b"
    (file,) = tmp_path.glob("machine-*/kernels.*")
    file.write_text(damaged)
    assert choose("a", "b", trial="print('fastest b')") == "b"


def test_the_choice_is_kept_in_the_models_cache(target, tmp_path, monkeypatch):
    monkeypatch.delenv("OUTRIDER_ISA")
    real = _core.kernel_sets()[0]
    monkeypatch.setattr(_core, "kernel_sets", lambda: ["other", real, "portable"])
    monkeypatch.setattr(kernel_choice, "_TRIAL", ["-c", f"print('fastest {real}')"])
    Engine(Model(target, cache_dir=tmp_path), drafters="none").close()
    assert list(tmp_path.glob("machine-*/kernels.*"))


def test_this_processors_sets_pass_their_trial(caplog, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])  # scripts do add a Path
    real = _core.kernel_sets()
    kernels = kernel_choice._winner(real[:-1])
    assert kernels in (real[:-1] or real) and not caplog.messages

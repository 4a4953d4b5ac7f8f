"""What the planner has learned outlasts the process, on the machine that it was learned on."""

import json

import pytest

from benchmarks.simulator.rig import Rig, prose
from outrider import Engine, Model, Sampling
from outrider.runners.hardware import machine
from outrider.speculation.planner.estimates import Estimates
from tests.inside import estimates_of
from tests.speculation.test_planner import Costly, sometimes

SAMPLING = Sampling(temperature=0, max_tokens=30, min_tokens=30)


def successor(rig):
    """A new process, with what the old one stored."""
    stored = json.loads(json.dumps(rig.planner.estimates.dump()))
    return Rig(rig.script, estimates=Estimates.restored(stored))


class SlowReader(Costly):
    """Is always right, but first reads the prompt, which takes as long as 15 plain steps."""

    def __init__(self, rig):
        super().__init__(rig, 0.002)
        self.read = set()

    def backlog(self, text):
        return 0 if text in self.read else text.prompt_length

    def catch_up(self, text):
        self.rig.now += 0.9
        self.read.add(text)

    def truth(self, text, path):
        position = len(text.tokens) + len(path)
        return position, self.rig.script[position]


def test_a_first_request_is_planned_as_the_last_process_would_have_planned_it():
    def answer(rig):
        drafters = [Costly(rig, 0.004, errs=sometimes(0.3)), Costly(rig, 0, errs=sometimes(0.6))]
        drafters[1].name = "other"
        return rig.run(drafters, max_tokens=20).metrics

    old = Rig(prose(100))
    cold, *_ = (answer(old) for _ in range(10))
    first, later = answer(successor(old)), answer(old)
    assert 0 < first.accepted < first.drafted
    assert first.decode_seconds == pytest.approx(later.decode_seconds, rel=0.02)
    assert first.decode_seconds < cold.decode_seconds


def test_estimates_come_back_as_they_were():
    rig = Rig(prose(200))
    rig.run([Costly(rig, 0.004, errs=sometimes(0.3))])
    dumps = [json.dumps(each.planner.estimates.dump()) for each in (rig, successor(rig))]
    assert dumps[0] == dumps[1]


@pytest.mark.parametrize(("length", "reads"), [(6, False), (150, True)])
def test_a_draft_reads_the_prompt_only_if_answers_have_been_long_enough(length, reads):
    rig = Rig([*prose(200 + length), 0, *prose(100)])
    for _ in range(8):
        rig.run([SlowReader(rig)], prompt_length=200)
    rig = successor(rig)
    rig.run([drafter := SlowReader(rig)], prompt_length=200)
    assert bool(drafter.read) == reads


@pytest.fixture
def known(target, tmp_path):
    """Run an engine, and return the lengths of the answers that it knew of beforehand."""

    def known(**options):
        with Engine(Model(target, cache_dir=tmp_path), drafters="lookup", **options) as engine:
            before = list(estimates_of(engine).lengths.latest)
            for _ in range(2):
                engine.generate("one two one two", SAMPLING)
        return len(before)

    return known


def test_estimates_are_kept_apart_by_threads_kernels_and_processor(known, monkeypatch):
    assert [known(threads=1), known(threads=1), known(threads=2)] == [0, 2, 0]
    assert known(threads=1, draft_tokens=3) == 0
    with monkeypatch.context() as changed:
        changed.setenv("OUTRIDER_ISA", "portable")
        assert known(threads=1) == 0
    with monkeypatch.context() as changed:
        changed.setattr(machine, "description", lambda: "another processor")
        assert known(threads=1) == 0
    assert known(threads=1) == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda data: data[:-9],
        lambda data: data.replace(b"0.", b"9.", 1),
        bytes.upper,
    ],
)
def test_damaged_estimates_are_dropped(known, tmp_path, damage):
    known()
    (file,) = (tmp_path / "planner-v1").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [known(), known()] == [0, 2]


def test_a_file_from_another_setting_is_dropped_whatever_its_name(known, tmp_path):
    known(threads=1), known(threads=2)
    first, second = (tmp_path / "planner-v1").iterdir()
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0]), first.write_bytes(contents[1])
    assert known(threads=1) == 0


def test_a_cache_that_cannot_hold_estimates_fails_no_request(known, tmp_path):
    (tmp_path / "planner-v1").touch()
    assert [known(), known()] == [0, 0]

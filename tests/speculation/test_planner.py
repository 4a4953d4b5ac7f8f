"""The planner's decisions, on a scripted target and a clock that the test controls."""

from collections import defaultdict

import numpy as np
import pytest

from benchmarks.simulator.replay import CURVES, WORKLOADS, replay
from benchmarks.simulator.rig import Rig, knee, prose
from benchmarks.simulator.texts import made_up, with_acceptance
from outrider import Drafter, Guess
from outrider.drafters import Subtree
from outrider.speculation.planner.calibration import Calibration, Correction
from outrider.speculation.planner.costs import CostCurve, CostsByContext
from outrider.speculation.planner.exploration import Exploration
from outrider.speculation.planner.gain import DrafterStatistics
from outrider.speculation.planner.selection import marginal_costs
from outrider.speculation.tree import Tree
from tests.guessers import Oracle


class Costly(Oracle):
    def __init__(self, rig, seconds, **habits):
        super().__init__(rig.answers, **habits)
        self.rig, self.seconds = rig, seconds

    def guess_many(self, asks):
        self.rig.now += self.seconds
        return super().guess_many(asks)


def sometimes(share):
    wrong = np.random.default_rng(1).random(10_000) < share
    return lambda position: wrong[position]


def speedup(rig, result, batch=1):
    return rig.cost(batch) * result.metrics.decoded_tokens / result.metrics.decode_seconds


def test_trees_grow_to_the_knee_of_the_cost_curve():
    rig = Rig(prose(600))
    result = rig.run([Costly(rig, 0.003, errs=sometimes(0.25))])
    assert result.tokens == rig.script[1:]
    assert 0 < result.metrics.accepted < result.metrics.drafted
    assert np.median(rig.passes) in (4, 5)
    assert speedup(rig, result) > 2
    assert result.metrics.estimated_speedup == pytest.approx(speedup(rig, result), rel=0.03)


def test_a_wrong_drafter_is_dropped_and_comes_back_when_the_text_turns_predictable():
    rig = Rig(prose(1200), cost=lambda rows: 0.05 + 0.01 * rows)
    drafter = Costly(rig, 0.01, errs=lambda position: position < 600)
    request = rig.submit([drafter])
    while request.written < 590:
        rig.scheduler.step()
    assert rig.cost(1) * 590 / rig.now > 0.97
    assert sum(rows > 1 for rows in rig.passes[200:]) < 5
    while rig.scheduler.busy:
        rig.scheduler.step()
    assert 350 < request.metrics.accepted < request.metrics.drafted


@pytest.mark.parametrize(
    "cost",
    [lambda rows: 0.05 * rows**1.6, lambda rows: 0.05 + 0.07 * (rows - 1)],
    ids=["rows that cost more than a pass", "overhead for each guess"],
)
def test_right_guesses_are_not_checked_where_rows_are_too_dear(cost):
    rig = Rig(prose(1000), cost)
    result = rig.run([Oracle(rig.answers, confidence=1)])
    assert sum(rows > 1 for rows in rig.passes[200:]) <= 8  # the odd fresh measurement
    assert speedup(rig, result) > 0.97


def test_a_drafter_that_is_right_but_slower_than_the_target_is_left_alone():
    rig = Rig(prose(600))
    result = rig.run([Costly(rig, 0.2)])
    assert speedup(rig, result) > 0.97


@pytest.mark.parametrize(("text", "least"), [("random", 0.98), ("changing", 1.1), ("copied", 1.9)])
def test_a_planner_that_is_slow_beside_its_model_pauses_unless_it_pays(text, least):
    curve, workload = CURVES["knee at 3"], WORKLOADS["a very small model"]
    assert replay(made_up(text, 1600, 0), curve, workload=workload).speedup(curve) > least


def test_a_step_in_the_curve_is_crossed_when_the_rows_beyond_repay_it():
    rig = Rig(prose(1500), cost=lambda rows: 0.05 if rows == 1 else 0.09 * -(-rows // 8))
    result = rig.run([Oracle(rig.answers, errs=sometimes(0.1))])
    assert np.median(rig.passes) in (7, 8)
    assert speedup(rig, result) > 2


def test_trees_shrink_as_the_batch_grows():
    guesses = []
    for batch in (1, 2, 16):
        rig = Rig(prose(300))
        result = rig.run([Costly(rig, 0.004, errs=sometimes(0.3))], batch)
        guesses.append(result.metrics.drafted / result.metrics.steps)
        assert speedup(rig, result, batch) > 0.97
    assert guesses[0] > 2 > guesses[1] > 0.5 > guesses[2]


def test_prefill_shows_that_a_full_batch_has_no_cheap_rows():
    rig = Rig(prose(160))
    drafter = Oracle(rig.answers, confidence=0.7)
    rig.run([], prompt_length=100, max_tokens=1)
    requests = [rig.submit([drafter]) for _ in range(16)]
    for _ in range(5):
        rig.scheduler.step()
    assert [request.written for request in requests] == [5] * 16
    assert rig.passes[-5:] == [16] * 5


def test_a_long_prompt_is_not_read_by_the_draft_for_the_sake_of_a_few_tokens():
    class Reader(Oracle):
        def __init__(self, rig):
            super().__init__([(rig.script[:2000], rig.script[2000:])])
            self.rig, self.read = rig, []

        def backlog(self, text):
            return 0 if text in self.read else len(text.tokens)

        def catch_up(self, text):
            self.rig.now += 0.001 * len(text.tokens)
            self.read.append(text)

    rig = Rig(prose(2300))
    drafter = Reader(rig)
    long, short = (rig.run([drafter], prompt_length=2000, max_tokens=n) for n in (300, 10))
    assert long.metrics.accepted > 100
    assert short.metrics.drafted == 0


def test_two_drafters_share_one_tree_and_beat_either_alone():
    def tokens_per_step(*parities):
        rig = Rig(prose(400))
        drafters = [Oracle(rig.answers, lambda at, p=p: at % 2 == p, 0.5) for p in parities]
        for drafter, parity in zip(drafters, parities, strict=True):
            drafter.name = f"wrong at {parity}"
        metrics = rig.run(drafters).metrics
        assert set(metrics.accepted_by_drafter) == {drafter.name for drafter in drafters}
        return metrics.tokens_per_step

    assert tokens_per_step(0, 1) > max(tokens_per_step(0), tokens_per_step(1))


@pytest.mark.parametrize("count", [1, 5, 16])
def test_draft_tokens_overrides_every_cost(count):
    rig = Rig(prose(100), cost=lambda rows: rows**2, draft_tokens=count)
    result = rig.run([Costly(rig, 10, errs=lambda position: position % 7 == 0)])
    assert result.metrics.plain_seconds in (0, pytest.approx(98, rel=0.05))  # none, or for all
    assert set(rig.passes[1:8]) == {count + 1}


@pytest.mark.parametrize("guess", [Guess(256), Guess(-1), Guess(3, float("nan")), "a", (1.5, 1)])
def test_a_drafter_that_talks_nonsense_is_left_out(guess, caplog):
    rig = Rig(prose(20), draft_tokens=2)
    drafter = Oracle(rig.answers)
    drafter.guess = lambda text, path: [guess]
    assert rig.run([drafter]).tokens == rig.script[1:]
    assert caplog.text.count("Oracle failed") == 1


def chances_after(chances, votes):
    tree = Tree(0)
    for drafter, token, confidence in votes:
        tree.child(tree.root, token).votes[drafter] = confidence
    chances.assess(tree.root, defaultdict(Correction))
    return tree.root


def test_agreement_raises_a_chance_and_disagreement_lowers_it():
    alone, agreed, disputed = (
        chances_after(Calibration(), [("a", 1, 0.5), *others]).children[1].chance
        for others in ([], [("b", 1, 0.5)], [("b", 2, 0.5)])
    )
    assert disputed < alone == 0.5 < agreed


def test_a_boastful_drafter_is_calibrated_to_its_record():
    chances = Calibration()
    for outcome in range(400):
        chances.learn(
            chances_after(chances, [("a", 1, 0.99)]),
            1 if outcome % 4 == 0 else 2,
            defaultdict(Correction),
        )
    assert chances.chance("a", 0.99, defaultdict(Correction)) == pytest.approx(0.25, abs=0.08)


def test_the_curve_follows_a_slower_machine_and_shrugs_off_spikes():
    curve, random = CostCurve(), np.random.default_rng(0)
    for step in range(400):
        rows = int(random.integers(1, 7))
        curve.record(rows, knee(rows) * (1.5 if step > 200 else 1) * (6 if step % 37 == 0 else 1))
    np.testing.assert_allclose(curve.span(1, 6), [1.5 * knee(n) for n in range(1, 7)], rtol=0.1)


def test_a_step_is_spread_over_the_rows_that_it_admits():
    assert marginal_costs([0, 1, 7, 7, 7, 12]) == [1, 2, 2, 2, 5]


def test_a_longer_context_has_costs_of_its_own_and_starts_from_the_shorter_ones():
    costs = CostsByContext()
    for step in range(200):
        costs.at(100).record(1 + step % 4, 1 + 0.1 * (step % 4))
    assert costs.at(4000).span(1, 4) == costs.at(100).span(1, 4)
    for step in range(400):
        costs.at(4000).record(1 + step % 4, 2 + step % 4)
    np.testing.assert_allclose(costs.at(4000).span(1, 4), [2, 3, 4, 5], rtol=0.05)
    np.testing.assert_allclose(costs.at(100).span(1, 4), [1, 1.1, 1.2, 1.3], rtol=0.01)


def test_a_drafter_that_is_seldom_sure_gains_more_than_its_mean_says():
    seldom, lukewarm = DrafterStatistics(), DrafterStatistics()
    for ask in range(600):
        seldom.note_answer(0.9 if ask % 3 == 0 else None)
        lukewarm.note_answer(0.3)
    gains = [each.expected_gain(lambda confidence: confidence) for each in (seldom, lukewarm)]
    assert [gain.at(1, 0) for gain in gains] == pytest.approx([0.3, 0.3], abs=0.02)
    assert [gain.at(1, 0.6) for gain in gains] == pytest.approx([0.1, 0], abs=0.01)


def test_unused_options_split_a_fixed_share_of_the_time_and_none_is_shut_out():
    exploration, losses, trials = (
        Exploration(),
        {"cheap": 0.05, "dear": 2, "absurd": 1e6},
        defaultdict(int),
    )
    for _ in range(30_000):
        exploration.note_step(1)
        for option, loss in losses.items():
            trials[option] += exploration.allows(option, loss)
    assert trials["cheap"] * 0.05 == pytest.approx(30_000 * 0.004 / 3, rel=0.1)
    assert trials["dear"] * 2 == pytest.approx(30_000 * 0.004 / 3, rel=0.2)
    assert 3 < trials["absurd"] < 12


@pytest.mark.parametrize("slow_calls", [1, 2, 3])
def test_slow_first_calls_do_not_switch_a_drafter_off(slow_calls):
    class SlowStart(Costly):
        def guess_many(self, asks):
            self.seconds = 5 if self.asks < slow_calls else 0.001
            return super().guess_many(asks)

    rig = Rig(prose(900))
    metrics = rig.run([SlowStart(rig, 0, errs=sometimes(0.1))]).metrics
    assert (600 if slow_calls == 1 else 500) < metrics.accepted < metrics.drafted


def test_each_sequence_corrects_a_drafters_chances_for_itself():
    class TwoFaced(Oracle):
        def guess(self, text, path):
            position, token = self.truth(text, path)
            wrong = position % 10 == 0 if text is code.text else position % 10 > 1
            return [Guess(token ^ wrong, 0.6)]

    rig = Rig(prose(2000), draft_tokens=1)
    drafter = TwoFaced(rig.answers)
    code, story = rig.submit([drafter]), rig.submit([drafter])
    for _ in range(100):
        rig.scheduler.step()

    def mean_chance(request):
        chunks = [request.mailbox.take() for _ in range(100)]
        return np.mean([chunk.tree[0].chance for chunk in chunks[50:]])

    assert mean_chance(code) > 0.7 and mean_chance(story) < 0.35


def test_guesses_go_on_beside_a_prefill_where_they_repay_their_rows():
    def accepted_beside_prefill(cost):
        rig = Rig(prose(3000), cost)
        running = rig.submit([Oracle(rig.answers, errs=sometimes(0.1))])
        for _ in range(30):
            rig.scheduler.step()
        before, late = running.metrics.accepted, rig.submit([], prompt_length=1000)
        while not late.written:
            rig.scheduler.step()
        return running.metrics.accepted - before

    assert accepted_beside_prefill(lambda rows: 0.06 + 0.004 * rows) > 40
    assert accepted_beside_prefill(lambda rows: 0.06 * rows) == 0


@pytest.mark.parametrize("draft_tokens", [None, 6])
def test_an_endless_subtree_is_read_only_as_far_as_it_gets_rows(draft_tokens):
    class Branching(Oracle):
        calls = 0

        def guess_many(self, asks):
            self.calls += 1
            return [self.after(*ask) for ask in asks]

        def after(self, text, path):
            ((token, confidence, _),) = self.guess(text, path)
            for each, share in ((token, confidence), (token ^ 2, 0.05)):
                yield Subtree(each, share, children=self.after(text, (*path, each)))

    rig = Rig(prose(600), draft_tokens=draft_tokens)
    drafter = Branching(rig.answers, errs=sometimes(0.1))
    result = rig.run([drafter])
    metrics = result.metrics
    assert result.tokens == rig.script[1:] and 400 < metrics.accepted < metrics.drafted
    assert drafter.calls < 1.5 * metrics.steps and drafter.asks < 2 * metrics.drafted


def test_a_long_subtree_is_not_charged_to_every_call():
    class Chain(Oracle):
        def after(self, text, path):
            rig.now += 0.0001
            ((token, _, _),) = super().guess(text, path)
            yield Subtree(token, 0.99, children=self.after(text, (*path, token)))

        guess = after

    rig = Rig(prose(1500), cost=lambda rows: 0.002 + 0.0001 * rows)
    assert rig.run([Chain(rig.answers, sometimes(0.01))]).metrics.tokens_per_step > 10


@pytest.mark.parametrize(("call", "pays"), [(0.9, True), (8, False)])
def test_a_block_drafter_is_weighed_against_all_that_its_block_brings(call, pays):
    """At 0.9 of a pass, its call would never repay its first guess alone."""
    trace, curve = with_acceptance(0.85, 1000, seed=0), CURVES["knee at 8"]
    work = replay(trace, curve, call_costs={"model": lambda asks: call}, block=15)
    assert work.speedup(curve) > (1.8 if pays else 0.93)
    assert (work.passes[1] < 0.5 * work.passes.total()) == pays


def test_draft_tokens_asks_a_drafter_at_every_step_however_long_it_has_had_no_guess():
    class Silent(Drafter):
        calls = 0

        def guess(self, text, path):
            self.calls += 1
            return []

    Rig(prose(600), draft_tokens=1).run([drafter := Silent()])
    assert drafter.calls == 597  # the first and the last token leave no room for a guess

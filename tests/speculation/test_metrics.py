import json

import pytest

from benchmarks.simulator.rig import Rig
from outrider import Drafter, Guess


class Scripted(Drafter):
    """The target counts upwards. By the last committed token: the guesses after each path."""

    def guess(self, text, path):
        trees = {
            11: {(): [Guess(12, 0.9, "near")], (12,): [Guess(13, 0.9, "far")]},  # both right
            14: {(): [Guess(99, 0.6, "near"), Guess(15, 0.3, "near")]},  # the second is right
            16: {(): [Guess(98, 0.9, "near")]},
        }
        self.rig.now += 0.125
        return trees.get(text.tokens[-1], {}).get(path, [])


def test_a_run_with_known_outcomes_gives_exactly_these_metrics():
    drafter = Scripted()
    drafter.rig = rig = Rig(range(10, 19), cost=lambda rows: 0.75 + 0.25 * rows, draft_tokens=2)
    found = json.loads(json.dumps(rig.run([drafter]).metrics.as_dict()))
    own = found["drafters"]["Scripted"]
    expected = {
        "output_tokens": 8,
        "steps": 4,
        "drafted": 5,
        "accepted": 3,
        "tokens_per_step": 7 / 4,
        "mean_accepted_length": 3 / 4,
        "acceptance_by_depth": [2 / 3, 1],
        "share_by_drafter": {"Scripted": 1},
        "tree_gain": 7 / 6,
        "checking_seconds": 1.5 + 1.5 + 1.25 + 1,
        "drafting_seconds": own["asks"] * 0.125,
        "estimated_speedup": pytest.approx(7 / (5.25 + own["asks"] * 0.125)),
    }
    assert {name: found[name] for name in expected} == expected
    assert (own["asks"], own["hits"]) == (5, 4)
    assert {name: s["acceptance"] for name, s in own["sources"].items()} == {"near": 0.5, "far": 1}
    assert rig.scheduler.metrics.as_dict() == found

"""Keeping a sample of a long sweep in the quick tests, and all of it under the mark `full`."""

import random
from collections import defaultdict

import pytest


def quick_and_full(name, quick, full):
    """Run a test with two values of one argument, such as a number of seeds."""
    whole = pytest.param(full, marks=[pytest.mark.full, pytest.mark.sweep])
    return pytest.mark.parametrize(name, [quick, whole])


def mark_all_but_a_sample(items):
    """Of each test that is marked `sweep`, leave only enough cases quick to use every value.

    Tests whose marks have one name, as in `sweep("families")`, share out the values among them.
    """
    sweeps = defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("sweep")) and not item.get_closest_marker("full"):
            sweeps[item.path, mark.args or item.function].append(item)
    for cases in sweeps.values():
        for case in set(cases) - _sample(cases):
            case.add_marker(pytest.mark.full)


def _sample(cases):
    """Again and again, take the case that has the most values that are still unused."""
    shuffled = random.Random(0).sample(cases, len(cases))
    sample, unused = set(), set().union(*map(_values, cases))
    while unused:
        best = max(shuffled, key=lambda case: len(_values(case) & unused))
        sample.add(best)
        unused -= _values(best)
    return sample


def _values(case):
    """The test itself counts as one, so that each keeps a case."""
    return {case.function, *((name, repr(value)) for name, value in case.callspec.params.items())}

"""Traces of what two drafters guessed at each position of a text, and whether they were right."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Outcome(NamedTuple):
    confidences: list[float]  # of its guesses, the surest first
    right: int  # the place of the right guess among them, or -1


Trace = dict[str, list[Outcome]]  # by drafter: "lookup" and "model"

# For each kind of passage: how often lookup has a guess, how often that is right, and how often the
# draft model's first guess is right.
_PASSAGES = {
    "random": (0.2, 0.02, 0.03),
    "creative": (0.3, 0.15, 0.35),
    "prose": (0.4, 0.3, 0.55),
    "code": (0.6, 0.55, 0.78),
    "copied": (1.0, 0.97, 0.92),
}
TEXTS = {name: [name] for name in _PASSAGES} | {
    "changing": ["random", "copied", "creative", "code"]
}


def made_up(name: str, length: int, seed: int) -> Trace:
    """Confidences tell something, but are higher than the truth, as real drafters' are."""
    random, trace = np.random.default_rng(seed), Trace(lookup=[], model=[])
    for position in range(length):
        passage = TEXTS[name][position * len(TEXTS[name]) // length]
        found, lookup_right, model_right = _PASSAGES[passage]
        has_match = random.random() < found
        trace["lookup"].append(_outcome(random, lookup_right, 1) if has_match else Outcome([], -1))
        trace["model"].append(_outcome(random, model_right, 3))
    return trace


def with_acceptance(rate: float, length: int, seed: int) -> Trace:
    """One drafter, with one guess for each place, which is right at this rate."""
    random = np.random.default_rng(seed)
    return Trace(model=[_outcome(random, rate, 1) for _ in range(length)])


def _outcome(random: np.random.Generator, mean: float, count: int) -> Outcome:
    first = random.beta(3 * mean, 3 * (1 - mean))
    chances = [first, *(first * (1 - first) / 2**n for n in range(1, count))]
    right = int(np.searchsorted(np.cumsum(chances), random.random()))
    stated = [min(0.99, float(chance**0.7 * random.uniform(0.9, 1.1))) for chance in chances]
    return Outcome(stated, right if right < count else -1)


def recorded(path: Path) -> Trace:
    """Read what `benchmarks.simulator.record` wrote."""
    return {
        name: [Outcome(*each) for each in found]
        for name, found in json.loads(path.read_text()).items()
    }

"""Replaying a trace: through the planner, with fixed settings, and with knowledge of the future."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.simulator.rig import Rig, prose
from benchmarks.simulator.texts import Trace
from outrider import Drafter, Guess
from outrider.drafters import Subtree

Curve = Callable[[int], float]  # the cost of a pass by its rows; one row costs 1


def with_experts(chosen: int, count: int, share: float) -> Curve:
    """Experts are `share` of a plain pass. Each further row wakes fewer that are new."""

    def cost(rows: int) -> float:
        woken = count * (1 - (1 - chosen / count) ** rows)
        return 1 - share + share * woken / chosen + 0.02 * (rows - 1)

    return cost


CURVES: dict[str, Curve] = {
    "flat": lambda rows: 1 + 0.005 * (rows - 1),
    "knee at 8": lambda rows: max(1 + 0.017 * (rows - 1), 0.125 * rows),
    "knee at 3": lambda rows: max(1 + 0.08 * (rows - 1), 0.3 * rows + 0.2),
    "stairs": lambda rows: 1 if rows == 1 else 0.4 + 1.1 * -(-rows // 8),
    "half": lambda rows: 0.5 + 0.5 * rows,
    "steep": lambda rows: 0.4 + 0.6 * rows,
    "linear": lambda rows: rows,
    "2 of 8 experts": with_experts(2, 8, 0.85),
    "8 of 128 experts": with_experts(8, 128, 0.4),
}
CALLS: dict[str, Curve] = {  # the cost of a drafter's call, by its asks
    "lookup": lambda asks: 0.0005 * asks,
    "model": lambda asks: 0.06 + 0.01 * asks,
}
FIXED_COUNTS = (1, 2, 3, 4, 7, 11, 15, 31)


class Workload(NamedTuple):
    """Costs are in plain passes."""

    answer: int = 200  # tokens; a trace is cut into requests of this length
    unread: int = 0  # tokens of each prompt that the draft model must read before it guesses
    planning: float = 0.0  # the planner's own time, in each step that it plans
    drafters: tuple[str, ...] | None = None  # by default, all of the trace's


WORKLOADS = {
    "long answers": Workload(),
    "short answers": Workload(answer=25),
    "short answers, and a prompt to read": Workload(answer=25, unread=64),
    "a very small model": Workload(planning=0.06, drafters=("lookup",)),
}
READING = 0.03  # the cost of each token that the draft model catches up with

_NOISE, _SPIKES, _SPIKE = (
    0.05,
    0.01,
    5,
)  # of each timing: its spread; how often it is 5 times longer


class Replayed(Drafter):
    """With a `block`, one call answers for so many tokens."""

    def __init__(self, name: str, trace: Trace, rig: Rig, cost: Curve, spend: Callable, block: int):
        self.name, self.outcomes, self.rig = name, trace[name], rig
        self.cost, self.spend = cost, spend
        self.offset = 1 + 8 * list(trace).index(name)  # so that wrong guesses do not agree
        self.start = 0  # where the running request is in the trace
        self.block, self.drafts_blocks = block, block > 1
        self.unread = 0

    def backlog(self, text):
        return self.unread

    def catch_up(self, text):
        self.spend(READING * self.unread)
        self.unread = 0

    def guess_many(self, asks):
        self.spend(self.cost(len(asks)))
        return [self._subtrees(len(text.tokens) + len(path), self.block) for text, path in asks]

    def _subtrees(self, position: int, depth: int) -> Iterator[Guess]:
        for guess in self._guesses(position) if position < len(self.rig.script) else ():
            yield Subtree(*guess, self._subtrees(position + 1, depth - 1)) if depth > 1 else guess

    def _guesses(self, position: int) -> list[Guess]:
        confidences, right = self.outcomes[self.start + position - 1]
        truth = self.rig.script[position]
        return [
            Guess(truth if n == right else (truth + self.offset + n) % 256, confidence)
            for n, confidence in enumerate(confidences)
        ]


class Work(NamedTuple):
    """What a run did. Its cost leaves out the noise that the planner saw."""

    tokens: int
    passes: Counter[int]  # by rows
    drafting: float

    def speedup(self, curve: Curve) -> float:
        verifying = sum(count * curve(rows) for rows, count in self.passes.items())
        return self.tokens / (verifying + self.drafting)


def replay(
    trace: Trace,
    curve: Curve,
    names=None,
    draft_tokens=None,
    seed: int = 0,
    call_costs: dict[str, Curve] = CALLS,
    block: int = 1,
    workload: Workload = WORKLOADS["long answers"],
) -> Work:
    """One engine answers all the requests, starting with nothing learned."""
    random, calls = np.random.default_rng(seed), []

    def noisy(cost: float) -> float:
        return cost * random.lognormal(0, _NOISE) * (_SPIKE if random.random() < _SPIKES else 1)

    def spend(cost: float) -> None:
        calls.append(cost)
        rig.now += noisy(cost)

    rig = Rig(prose(1 + workload.answer), lambda rows: noisy(curve(rows)), draft_tokens)
    if workload.planning:
        rig.before_each_plan(lambda: spend(workload.planning))
    names, tokens = names or workload.drafters or trace, 0
    drafters = [Replayed(name, trace, rig, call_costs[name], spend, block) for name in names]
    for start in range(0, len(trace["model"]) - workload.answer + 1, workload.answer):
        for drafter in drafters:
            drafter.start, drafter.unread = start, workload.unread * (drafter.name == "model")
        tokens += len(rig.run(drafters).tokens)
    return Work(tokens, Counter(rig.passes), sum(calls))


def fixed_settings(trace: Trace) -> list[Work]:
    """Run every choice of drafters with every `draft_tokens`. No cost changes what these do."""
    choices = itertools.product([["lookup"], ["model"], None], FIXED_COUNTS)
    plain = Work(1, Counter([1]), 0)
    return [plain, *(replay(trace, CURVES["flat"], names, count) for names, count in choices)]


def clairvoyant(trace: Trace, curve: Curve) -> float:
    """Return the speed-up from drafting only right guesses, each by the cheapest drafter."""
    length = len(trace["model"])
    prices = [
        min((CALLS[name](1) for name in trace if trace[name][at].right >= 0), default=np.inf)
        for at in range(length)
    ]
    rest = [0.0] * (length + 1)  # the least cost from each position to the end
    for at in reversed(range(length)):
        drafting = itertools.accumulate(prices[at : min(at + 63, length - 1)], initial=0)
        rest[at] = min(cost + curve(n + 1) + rest[at + n + 1] for n, cost in enumerate(drafting))
    return length / rest[0]

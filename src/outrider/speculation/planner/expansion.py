"""Growing the trees: which drafter expands which nodes, while its gain exceeds its time."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable

from outrider.speculation.batch import Plan, dropped_if_it_fails
from outrider.speculation.drafter import Guesser, backlog_of
from outrider.speculation.planner.calls import Call, Caller, Leaf
from outrider.speculation.planner.constants import LEAST_CHANCE
from outrider.speculation.planner.costs import Clock
from outrider.speculation.planner.estimates import Estimates
from outrider.speculation.planner.gain import ExpectedGain
from outrider.speculation.planner.selection import Selection
from outrider.speculation.tree import Node

_TOKENS_PER_STEP = 2  # roughly, where guessing pays


class Expansion:
    def __init__(
        self, vocab_size: int, clock: Clock, estimates: Estimates, branching: bool
    ) -> None:
        self._calibration, self._exploration = estimates.calibration, estimates.exploration
        self._statistics, self._lengths = estimates.drafters, estimates.lengths
        self._caller = Caller(vocab_size, clock, estimates.calibration, branching)
        self._branching = branching
        self._gains: dict[tuple[str, Plan], ExpectedGain] = {}  # of this step
        self._trials: dict[str, Node] = {}  # by drafter: the root where a right guess would pay
        self._turn = 0  # rotates trials among the sequences

    @property
    def seconds_in_calls(self) -> float:
        return self._caller.seconds

    def expand(self, plans: list[Plan], selection: Selection) -> None:
        self._trials.clear()
        drafters, on_trial = self._one_of_each_family(plans, selection.rate)
        for drafter in on_trial:
            self._try(drafter, plans, selection)
        self._grow(drafters, plans, selection)
        for drafter in drafters:
            idle = not any(drafter.name in plan.tree.root.asked for plan in plans)
            if idle and self._is_due(drafter, plans, self._call_seconds(drafter)):
                self._try(drafter, plans, selection)
                self._grow(drafters, plans, selection)
        self._gains.clear()

    def note_outcome(self, node: Node, token: int) -> None:
        for name, root in self._trials.items():
            if root is node and node.top_guess(name) == token:
                self._exploration.follow_up(name)

    def _grow(self, drafters: list[Guesser], plans: list[Plan], selection: Selection) -> None:
        """Call the cheapest drafter that is worth it, again and again.

        So a draft model expands a whole chain of lookup's in one pass, and lookup then goes on
        from the model's guesses.
        """
        while True:
            thresholds = self._thresholds(plans, selection)
            if not any(self._call_if_worthwhile(d, thresholds, selection) for d in drafters):
                return

    def _call_if_worthwhile(
        self, drafter: Guesser, thresholds: dict[Plan, float], selection: Selection
    ) -> bool:
        affected = _served(drafter, list(thresholds))
        with dropped_if_it_fails(drafter, affected):
            offers = [
                offer
                for plan in affected
                for offer in self._offers(drafter, plan, thresholds[plan], selection)
            ]
            if not offers or not (leaves := self._best_leaves(drafter, offers, selection.rate)):
                return False
            affected[:] = dict.fromkeys(plan for plan, _ in leaves)
            self._caller.call(
                Call(drafter, self._statistics[drafter.name], leaves, thresholds), selection
            )
        return True

    def _offers(
        self, drafter: Guesser, plan: Plan, threshold: float, selection: Selection
    ) -> list[tuple[float, Leaf]]:
        """Return each node that this drafter could expand with profit, and the tokens to expect."""
        root, deepest, offers = plan.tree.root, min(plan.room - 1, selection.most), []
        guesses = [] if drafter.drafts_blocks else plan.tree.candidates(self._branching)
        depth = self._statistics[drafter.name].block_gain.value if drafter.drafts_blocks else 1.0
        nodes = [
            node
            for node in (root, *guesses)
            if node.reach > threshold
            and drafter.name not in node.asked
            and len(node.path) < deepest
        ]
        starting = nodes and drafter.name not in root.asked
        backlog_price = selection.rate * self._backlog_seconds(drafter, plan) if starting else 0.0
        for node in nodes:
            # A new guess has to beat the best one there, unless a fixed count is to be filled.
            rivals = [child.reach for child in node.children.values()] if selection.rate else []
            gain = depth * self._gain(drafter, plan).at(node.reach, max([threshold, *rivals]))
            if node is root and not selection.rate and not threshold:
                gain = max(gain, LEAST_CHANCE)  # however long this drafter has had no guess
            if gain > backlog_price:
                offers.append((gain - backlog_price, (plan, node)))
        return offers

    def _best_leaves(
        self, drafter: Guesser, offers: list[tuple[float, Leaf]], rate: float
    ) -> list[Leaf]:
        """Choose the set of nodes whose expected gain most exceeds the price of the call."""
        offers.sort(key=lambda offer: -offer[0])
        leaves: dict[Leaf, None] = {}  # in order, with parents before their children
        sizes = []
        for _, (plan, node) in offers:
            leaves.update(
                dict.fromkeys((plan, n) for n in _with_unexpanded_ancestors(node, drafter))
            )
            sizes.append(len(leaves))
        gains = itertools.accumulate(gain for gain, _ in offers)
        seconds = self._statistics[drafter.name].costs.span(1, len(leaves))
        surplus, size = max(
            (gain - rate * seconds[n - 1], n) for gain, n in zip(gains, sizes, strict=True)
        )
        return list(leaves)[:size] if surplus > 0 else []

    def _one_of_each_family(
        self, plans: list[Plan], rate: float
    ) -> tuple[list[Guesser], list[Guesser]]:
        """Return the drafters of this step, cheapest first, and those of them that are on trial."""
        families: defaultdict[Hashable, dict[str, Guesser]] = defaultdict(dict)
        for plan in plans:
            for drafter in plan.sequence.drafters:
                families[drafter.family][drafter.name] = drafter

        def surplus(drafter: Guesser) -> float:
            plan = _served(drafter, plans)[0]
            return self._gain(drafter, plan).at(1, 0) - rate * self._call_seconds(drafter)

        chosen, on_trial = [], []
        for family in families.values():
            best, *others = family.values()
            due = None
            if others:
                best, *others = sorted(family.values(), key=surplus, reverse=True)
                # A variant on trial takes the best one's place, and so loses what that would gain.
                lost = [(surplus(best) - surplus(o)) / rate if rate else math.inf for o in others]
                trials = zip(others, lost, strict=True)
                due = next((o for o, seconds in trials if self._is_due(o, plans, seconds)), None)
            on_trial += [due] if due else []
            chosen.append(due or best)
        return sorted(chosen, key=self._call_seconds) if chosen[1:] else chosen, on_trial

    def _is_due(self, drafter: Guesser, plans: list[Plan], loss: float) -> bool:
        if served := _served(drafter, plans):
            plan = served[self._turn % len(served)]
            with dropped_if_it_fails(drafter, [plan]):
                per_token = self._statistics[drafter.name].backlog_token.seconds
                loss += backlog_of(drafter, plan.text) * per_token
                return self._exploration.allows(drafter.name, loss)
        return False

    def _try(self, drafter: Guesser, plans: list[Plan], selection: Selection) -> None:
        """Expand one root with a drafter that does not seem to pay."""
        served, thresholds = _served(drafter, plans), self._thresholds(plans, selection)
        plan, self._turn = served[self._turn % len(served)], self._turn + 1
        with dropped_if_it_fails(drafter, [plan]):
            leaves = [(plan, plan.tree.root)]
            self._caller.call(
                Call(drafter, self._statistics[drafter.name], leaves, thresholds), selection
            )
        if thresholds[plan] + selection.rate * self._call_seconds(drafter) < plan.tree.root.reach:
            self._trials[drafter.name] = plan.tree.root

    def _thresholds(self, plans: list[Plan], selection: Selection) -> dict[Plan, float]:
        return dict(zip(plans, selection.thresholds([plan.tree for plan in plans]), strict=True))

    def _gain(self, drafter: Guesser, plan: Plan) -> ExpectedGain:
        if (key := (drafter.name, plan)) not in self._gains:
            chance_of = functools.partial(
                self._calibration.chance, drafter.name, corrections=plan.sequence.corrections
            )
            self._gains[key] = self._statistics[drafter.name].expected_gain(chance_of)
        return self._gains[key]

    def _call_seconds(self, drafter: Guesser) -> float:
        return self._statistics[drafter.name].costs.seconds(1)

    def _backlog_seconds(self, drafter: Guesser, plan: Plan) -> float:
        """Return this step's share of the time that a drafter needs to catch up with the text."""
        backlog = backlog_of(drafter, plan.text)
        if not backlog:
            return 0.0
        tokens_left = self._lengths.tokens_left(plan.sequence.written, plan.room)
        steps_left = max(1.0, tokens_left / _TOKENS_PER_STEP)
        # The backlog is read once, so its time is spread over the steps that are left. But each
        # step adds tokens that must be read in any case, and those count in full.
        tokens = max(backlog / steps_left, min(backlog, _TOKENS_PER_STEP))
        return tokens * self._statistics[drafter.name].backlog_token.seconds


def _served(drafter: Guesser, plans: list[Plan]) -> list[Plan]:
    return [plan for plan in plans if any(each is drafter for each in plan.sequence.drafters)]


def _with_unexpanded_ancestors(node: Node, drafter: Guesser) -> list[Node]:
    line = [node]
    while (parent := line[-1].parent) and drafter.name not in parent.asked:
        line.append(parent)
    return line[::-1]

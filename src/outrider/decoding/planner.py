"""The planner: guess only while it pays.

Time has a price. If the engine is achieving `rate` tokens per second, then a second spent on
anything costs `rate` tokens. A drafter is asked, and a guess gets a row, only when the tokens that
it is expected to add exceed that price.
"""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from outrider.decoding.chances import Chances
from outrider.decoding.costs import CostCurve
from outrider.decoding.drafter import Ask, Guess, Guesser, Text
from outrider.decoding.prices import FixedCount, MeasuredPrices, Prices
from outrider.decoding.prospects import Prospects
from outrider.decoding.tree import Node, Tree
from outrider.errors import first_line, real_number, whole_number

log = logging.getLogger("outrider")

Clock = Callable[[], float]

MOST_GUESSES = 64  # in one pass when planned, or per sequence when fixed
_WIDEST = 8  # guesses that one drafter may give after one node
_FADE = 0.96  # per step, of the tokens and seconds behind `rate`
_VARIANT_TRIAL = 8  # steps between tries of a variant that may not be the best
_CAUTION = 0.9  # guesses are chosen for looking good, so they earn somewhat less than expected
_END_IN_SIGHT = 256  # tokens of room, within which an answer is expected to use them all
_SHORT_BACKLOG = 16  # tokens that a drafter reads along with its asks


@dataclass(eq=False)
class Plan:
    """One sequence's part in a step."""

    text: Text
    drafters: list[Guesser]  # one that fails is taken off this list
    room: int  # the tokens that the sequence may still write
    tree: Tree = field(init=False)

    def __post_init__(self) -> None:
        self.tree = Tree(self.text.tokens[-1])


Question = tuple[Plan, Node]


class Planner:
    def __init__(self, vocab_size: int, clock: Clock, draft_tokens: int | None = None) -> None:
        self.costs = CostCurve()  # of the target's pass, with the walk and the commit
        self._vocab_size = vocab_size
        self._clock = clock
        self._fixed = draft_tokens
        self._steps = 0
        self._chances = Chances()
        self._prospects: defaultdict[str, Prospects] = defaultdict(Prospects)
        self._achieved: dict[int, tuple[float, float]] = {}  # batch size: (tokens, seconds)

    def grow(self, plans: Sequence[Plan], beside_prefill: bool, draining: bool) -> None:
        """Fill each plan's tree with the guesses that are worth their cost, which may be none.

        `draining` says that no request is waiting to take the place of one that ends.
        """
        drafters = {id(d): d for plan in plans for d in plan.drafters}.values()
        prices = self._prices(len(plans), beside_prefill) if drafters else None
        if prices is None:
            return
        if draining and prices.rate:
            self._discount_leaders(plans, prices.rate)
        # Cheap drafters go first, so that a costly one can check their guesses in one pass.
        by_cost = sorted(
            self._best_variants(drafters, prices.rate),
            key=lambda d: self._prospects[d.name].costs.seconds(1),
        )
        trees = [plan.tree for plan in plans]
        while True:
            bars = prices.bars(trees)
            if not any(self._consult(drafter, plans, bars, prices.rate) for drafter in by_cost):
                break
        chosen = prices.choose(trees)
        for tree in trees:
            tree.select(chosen)

    def learn(self, node: Node, token: int) -> None:
        """Take note that `token` followed `node`."""
        if node.children:
            self._chances.learn(node, token)
        for drafter in node.asked:
            right = node.favourite(drafter) == token
            if self._prospects[drafter].note_outcome(right):
                self._chances.forget(drafter)

    def record(self, batch: int, rows: int, tokens: int, checking: float, whole: float) -> None:
        """Take note of a step without prefill, and of its seconds in checking and in all."""
        self.costs.record(rows, checking)
        earlier_tokens, earlier_seconds = self._achieved.get(batch, (0.0, 0.0))
        self._achieved[batch] = (earlier_tokens * _FADE + tokens, earlier_seconds * _FADE + whole)
        for prospects in self._prospects.values():
            prospects.note_step(whole)

    def _prices(self, batch: int, beside_prefill: bool) -> Prices | None:
        if self._fixed is not None:
            return FixedCount(self._fixed) if self._fixed else None
        # Beside a prompt's chunk every row costs its full price, which no guess can repay.
        # And until a plain step has been timed, there is nothing to compare with.
        if beside_prefill or not self.costs.knows(batch):
            return None
        guesses = min(2 * max(self.costs.largest, batch) + 1 - batch, MOST_GUESSES)
        seconds = self.costs.span(batch, guesses + 1)
        tokens, elapsed = self._achieved.get(batch, (0.0, 0.0))
        return MeasuredPrices(max(batch / seconds[0], tokens / max(elapsed, 1e-9)), seconds)

    def _discount_leaders(self, plans: Sequence[Plan], rate: float) -> None:
        """Lower the worth of guesses for sequences that are about to end before the others.

        The passes must go on until the last sequence ends. So getting a leader out sooner saves
        only its own row in them, which may be nearly free.
        """
        most_room = max(plan.room for plan in plans)
        if len(plans) == 1 or most_room > _END_IN_SIGHT:
            return
        fewer, all_rows = self.costs.span(len(plans) - 1, 2)
        own_row = min(1.0, rate * (all_rows - fewer))
        for plan in plans:
            # A small lead may yet be lost. Leads wander by about the root of the distance left.
            still_last = math.exp((plan.room - most_room) / math.sqrt(most_room))
            plan.tree.root.reach = own_row + (1 - own_row) * still_last

    def _best_variants(self, drafters: Iterable[Guesser], rate: float) -> list[Guesser]:
        """Keep one drafter of each family: the one that pays best, or now and then another."""
        families: defaultdict[int, list[Guesser]] = defaultdict(list)
        for drafter in drafters:
            families[drafter.family or id(drafter)].append(drafter)
        self._steps += 1
        turn, waiting = divmod(self._steps, _VARIANT_TRIAL)
        if not waiting:
            return [family[turn % len(family)] for family in families.values()]
        return [
            max(family, key=lambda d: self._prospects[d.name].merit(rate))
            if family[1:]
            else family[0]
            for family in families.values()
        ]

    def _consult(
        self, drafter: Guesser, plans: Sequence[Plan], bars: Sequence[float], rate: float
    ) -> bool:
        """Let a drafter take one step if that is worth its time, and tell whether it did."""
        served = [(p, bar) for p, bar in zip(plans, bars, strict=True) if drafter in p.drafters]
        prospects = self._prospects[drafter.name]
        try:
            questions, retry = self._questions(drafter, served, rate, hopeful=False), False
            if not questions and not any(drafter.name in p.tree.root.asked for p, _ in served):
                questions, retry = self._retry(drafter, served, rate), True
            if not questions:
                return False
            served = [(plan, 0.0) for plan in dict.fromkeys(plan for plan, _ in questions)]
            start = self._clock()
            self._ask(drafter, questions)
            prospects.note_ask(retry, self._clock() - start)
        except Exception as error:  # a drafter may cost time, but never a request
            log.warning(
                "The drafter %s failed, and is left out: %s.", drafter.name, first_line(error)
            )
            for plan, _ in served:
                plan.drafters.remove(drafter)
        return True

    def _questions(
        self, drafter: Guesser, served: list[tuple[Plan, float]], rate: float, hopeful: bool
    ) -> list[Question]:
        """Choose the nodes to ask at: the set whose expected gain most exceeds its price."""
        prospects, offers = self._prospects[drafter.name], []
        for plan, bar in served:
            deepest = min(plan.room - 1, self._fixed or MOST_GUESSES)
            toll = rate * self._catching_up(drafter, plan, _steps_left(plan))
            for node in (plan.tree.root, *plan.tree.guesses):
                if node.reach > bar and drafter.name not in node.asked and len(node.path) < deepest:
                    # A new guess has to beat the best one there, unless rows are to be filled.
                    rival = max((c.reach for c in node.children.values()), default=0) if rate else 0
                    gain = _CAUTION * prospects.gain(node.reach, max(bar, rival), hopeful)
                    gain -= 0 if drafter.name in plan.tree.root.asked else toll
                    if gain > 0:
                        offers.append((gain, plan, node))
        if not offers:
            return []
        offers.sort(key=lambda offer: -offer[0])

        questions: dict[Question, None] = {}  # in order, with parents before their children
        gains, sizes = itertools.accumulate(gain for gain, _, _ in offers), []
        for _, plan, node in offers:
            questions.update(dict.fromkeys((plan, n) for n in _unasked_line(node, drafter.name)))
            sizes.append(len(questions))
        seconds = prospects.costs.span(1, len(questions))
        surplus, size = max(
            (g - rate * seconds[n - 1], n) for g, n in zip(gains, sizes, strict=True)
        )
        return list(questions)[:size] if surplus > 0 else []

    def _retry(
        self, drafter: Guesser, served: list[tuple[Plan, float]], rate: float
    ) -> list[Question]:
        """Now and then, ask an idle drafter at a root to see whether it has become right."""
        prospects = self._prospects[drafter.name]
        for plan, node in self._questions(drafter, served, rate, hopeful=True)[:1]:
            seconds = prospects.costs.seconds(1) + self._catching_up(drafter, plan)
            if prospects.retry_is_due(seconds):
                return [(plan, node)]
        return []

    def _catching_up(self, drafter: Guesser, plan: Plan, steps: float = 1) -> float:
        """Price a drafter's backlog. Several steps share a long one, but a short one recurs."""
        backlog = drafter.backlog(plan.text)
        seconds = backlog * self._prospects[drafter.name].seconds_per_token
        return min(seconds, max(seconds / steps, 2 * seconds / max(backlog, 1)))

    def _ask(self, drafter: Guesser, questions: list[Question]) -> None:
        prospects, rows = self._prospects[drafter.name], len(questions)
        for text in dict.fromkeys(plan.text for plan, _ in questions):
            if (backlog := drafter.backlog(text)) > _SHORT_BACKLOG:
                start = self._clock()
                drafter.catch_up(text)
                prospects.seconds_per_token = (self._clock() - start) / backlog
            else:
                rows += backlog
        start = self._clock()
        answers = drafter.guess_many([Ask(plan.text, node.path) for plan, node in questions])
        for (plan, node), answer in zip(questions, answers, strict=True):
            guesses = self._checked(answer)
            node.asked.append(drafter.name)
            for token, confidence in guesses.items():
                plan.tree.child(node, token).votes[drafter.name] = confidence
            if guesses:
                self._chances.assess(node)
            chances = (self._chances.of(drafter.name, hint) for hint in guesses.values())
            prospects.learn(max(chances, default=0.0))
        prospects.costs.record(rows, self._clock() - start)

    def _checked(self, answer: Iterable[Guess]) -> dict[int, float]:
        last = self._vocab_size - 1
        return {
            whole_number("A guess", token, 0, last): real_number("A confidence", confidence, 0, 1)
            for token, confidence in itertools.islice(answer, _WIDEST)
        }


def _unasked_line(node: Node, drafter: str) -> list[Node]:
    """Return a node after those of its ancestors at which the drafter has not been asked."""
    line = [node]
    while (parent := line[-1].parent) and drafter not in parent.asked:
        line.append(parent)
    return line[::-1]


def _steps_left(plan: Plan) -> float:
    """Estimate the steps that share a one-off cost. Many answers are short, but one tends to go
    on for as long as it already has.
    """
    written = len(plan.text.tokens) - plan.text.prompt_length
    return max(1.0, min(plan.room, 24 + written) / 2)

"""The planner: guess only while it pays.

Time has a price. If the engine is achieving `rate` tokens per second, then a second spent on
anything costs `rate` tokens. A drafter is asked, and a guess gets a row, only when the tokens that
it is expected to add exceed that price.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from outrider.errors import whole_number
from outrider.speculation.batch import Plan, dropped_if_it_fails
from outrider.speculation.drafter import ExtraRows
from outrider.speculation.planner.costs import CostCurve
from outrider.speculation.planner.expansion import Asker, Clock
from outrider.speculation.planner.extra_rows import Fare
from outrider.speculation.planner.selection import FixedCount, MeasuredPrices, Prices
from outrider.speculation.tree import Node
from outrider.speculation.undo import UndoCost

MOST_GUESSES = 64  # in one pass when planned, or per sequence when fixed
MOST_EXTRA_ROWS = 256  # of one drafter, for one sequence
_FADE = 0.96  # per step, of the tokens and seconds behind `rate`
_END_IN_SIGHT = 256  # tokens of room, within which an answer is expected to use them all


class Timing(NamedTuple):
    """A step without prefill."""

    batch: int  # sequences
    rows: int  # not counting a replay
    tokens: int
    checking: float  # seconds in the pass, the walk and the commit
    whole: float
    undo: UndoCost


class Planner:
    def __init__(
        self, vocab_size: int, clock: Clock, draft_tokens: int | None = None, trees: bool = True
    ) -> None:
        self.costs = CostCurve()  # of the target's pass, with the walk and the commit
        self._vocab_size = vocab_size
        self._fixed = draft_tokens
        self._trees = trees
        self._asker = Asker(vocab_size, clock, draft_tokens or MOST_GUESSES, trees)
        self._fares: defaultdict[tuple[str, str], Fare] = defaultdict(Fare)  # by drafter and source
        self._achieved: dict[int, tuple[float, float]] = {}  # batch size: (tokens, seconds)
        self._undo_seconds, self._guessing_steps = 0.0, 1.0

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
        in_order = self._asker.line_up(drafters, prices.rate)
        trees = [plan.tree for plan in plans]
        while True:
            bars = prices.bars(trees)
            if not any(self._asker.consult(d, plans, bars, prices.rate) for d in in_order):
                break
        chosen = prices.choose(trees)
        for tree in trees:
            tree.select(chosen)
        if self._trees:
            self._board_extra_rows(plans, prices.rate)

    def learn(self, node: Node, token: int) -> None:
        """Take note that `token` followed `node`."""
        self._asker.learn(node, token)
        if (guess := node.children.get(token)) and guess.row is not None:
            for origin in self._fares.keys() & guess.sources.items():
                self._fares[origin].note_earning(1 / len(guess.votes))

    def record(self, step: Timing) -> None:
        undo, rows = step.undo, step.rows + step.undo.replayed
        self.costs.record(rows, step.checking - undo.seconds)
        if step.rows > step.batch:
            self._undo_seconds *= _FADE
            self._guessing_steps = self._guessing_steps * _FADE + 1
        if undo.seconds or undo.replayed:  # these are part of the price of guessing at all
            replay = self.costs.seconds(rows) - self.costs.seconds(step.rows)
            self._undo_seconds += undo.seconds + replay
        self._undo_seconds *= 0.998  # so that a bad spell is tried again in the end
        tokens, seconds = self._achieved.get(step.batch, (0.0, 0.0))
        self._achieved[step.batch] = (tokens * _FADE + step.tokens, seconds * _FADE + step.whole)
        self._asker.note_step(step.whole)
        for fare in self._fares.values():
            fare.note_step(step.whole)

    def _prices(self, batch: int, beside_prefill: bool) -> Prices | None:
        if self._fixed is not None:
            return FixedCount(self._fixed, self._trees) if self._fixed else None
        # Beside a prompt's chunk every row costs its full price, which no guess can repay.
        # And until a plain step has been timed, there is nothing to compare with.
        if beside_prefill or not self.costs.knows(batch):
            return None
        guesses = min(2 * max(self.costs.largest, batch) + 1 - batch, MOST_GUESSES)
        plain, *others = self.costs.span(batch, guesses + 1)
        toll = self._undo_seconds / self._guessing_steps
        tokens, elapsed = self._achieved.get(batch, (0.0, 0.0))
        rate = max(batch / plain, tokens / max(elapsed, 1e-9))
        return MeasuredPrices(rate, [plain, *(seconds + toll for seconds in others)], self._trees)

    def _board_extra_rows(self, plans: Sequence[Plan], rate: float) -> None:
        for plan in plans:
            for drafter in list(plan.drafters):
                with dropped_if_it_fails(drafter, [plan]):
                    extra = drafter.extra_rows(plan.text)
                    if not extra or not 0 < len(extra.tokens) < plan.room:
                        continue
                    rows = sum(each.size for each in plans)
                    seconds = self.costs.span(rows, len(extra.tokens) + 1)
                    fare = self._fares[drafter.name, extra.source]
                    if fare.admits(seconds[-1] - seconds[0], rate):
                        plan.riders.append((drafter, self._checked(extra)))

    def _checked(self, extra: ExtraRows) -> ExtraRows:
        whole_number("The number of extra rows", len(extra.tokens), 1, MOST_EXTRA_ROWS)
        for row, (token, parent) in enumerate(zip(extra.tokens, extra.parents, strict=True)):
            whole_number("An extra row's token", token, 0, self._vocab_size - 1)
            whole_number("An extra row's parent", parent, -1, row - 1)
        return extra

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

"""The planner: guess only while it pays.

Time has a price. If the engine is achieving `rate` tokens per second, then a second spent on
anything costs `rate` tokens. A drafter is called, and a guess gets a row, only when the tokens that
it is expected to add exceed that price. Three estimates go into this: `costs`, `calibration` and
`gain`. `exploration` keeps them true, and `pauses` charges for the planner's own time.
"""

import functools
import math

from outrider.speculation.batch import Batch
from outrider.speculation.planner.constants import END_IN_SIGHT, LARGE_PASS, MARGIN
from outrider.speculation.planner.costs import Clock, CostCurve
from outrider.speculation.planner.estimates import Estimates
from outrider.speculation.planner.expansion import Expansion
from outrider.speculation.planner.extra_rows import ExtraRowAdmission
from outrider.speculation.planner.pauses import Pauses
from outrider.speculation.planner.selection import ByCost, FixedCount, Selection
from outrider.speculation.sequence import Sequence
from outrider.speculation.tree import Node

_SIZE = ("tree size",)  # as an option to explore; no drafter can have this name


class Planner:
    def __init__(
        self,
        vocab_size: int,
        clock: Clock,
        draft_tokens: int | None = None,
        trees: bool = True,
        estimates: Estimates | None = None,
    ) -> None:
        self.clock = clock
        known = self.estimates = estimates or Estimates()
        self._fixed, self._branching = draft_tokens, trees
        self._costs, self._rates, self._undo = known.costs, known.rates, known.undo
        self._calibration, self._exploration = known.calibration, known.exploration
        self._expansion = Expansion(vocab_size, clock, known, trees)
        self.extra_rows = ExtraRowAdmission(vocab_size, self._exploration)
        self._pauses = Pauses()

    def draft(self, batch: Batch) -> None:
        plans = [plan for plan in batch.plans if plan.room > 1 and plan.sequence.drafters]
        if not plans or self._pauses.skips_step():
            return
        start, calls_before = self.clock(), self._expansion.seconds_in_calls
        if (selection := self._selection(batch)) is None:
            return
        for plan in plans:
            for correction in plan.sequence.corrections.values():
                correction.age(len(plan.text.tokens))
        if batch.draining and selection.rate and not batch.prefill_rows:
            self._discount_early_finishers(batch, selection.rate)
        self._expansion.expand(plans, selection)
        chosen = selection.choose([plan.tree for plan in plans])
        for plan in plans:
            plan.tree.select(chosen)
        for plan in plans if self._branching else ():
            self.extra_rows.add(plan, selection.rate, functools.partial(self._added_seconds, batch))
        if selection.rate:
            calls = self._expansion.seconds_in_calls - calls_before
            planning = self.clock() - start - calls
            self._pauses.note_plan(selection.surplus / selection.rate, planning, calls)

    def learn(self, sequence: Sequence, node: Node, token: int) -> None:
        """Take note that `token` followed `node`."""
        if node.children:
            self._calibration.learn(node, token, sequence.corrections)
            self._expansion.note_outcome(node, token)
        if (guess := node.children.get(token)) and guess.row is not None:
            self.extra_rows.note_accepted(guess)

    def record(self, batch: Batch, tokens: int) -> None:
        """Learn from a step's timings."""
        costs, rows, undo = self._costs.at(batch.context), batch.rows, batch.undo
        verifying = batch.ended - batch.drafted - undo.seconds
        self._pauses.note_step(batch.ended - batch.started)
        if not batch.rows_known:
            return
        if batch.prefill_rows:
            return costs.record_prefill(rows, verifying)
        costs.record(rows + undo.replayed, verifying)
        replay = costs.seconds(rows + undo.replayed) - costs.seconds(rows) if undo.replayed else 0.0
        if rows > batch.roots or replay:
            self._undo.add(undo.seconds + replay, rows > batch.roots)
        self._rates[batch.roots].add(tokens, batch.ended - batch.started)
        self._exploration.note_step(batch.ended - batch.started)

    def plain_seconds(self, batch: Batch) -> float:
        """Estimate this batch's step without guesses, or return 0 if none has been timed."""
        return self.pass_seconds(batch.roots, batch.context) if batch.roots else 0.0

    def pass_seconds(self, rows: int, context: int) -> float:
        """Estimate a pass of so many rows, or return 0 if none has been timed."""
        costs = self._costs.at(context)
        return costs.seconds(rows) if costs.knows(rows) else 0.0

    def _selection(self, batch: Batch) -> Selection | None:
        if self._fixed == 0 or not batch.most_guesses:
            return None
        if self._fixed is not None:
            return FixedCount(min(self._fixed, batch.most_guesses), self._branching)
        costs, rows = self._costs.at(batch.context), batch.rows
        # Plain steps are timed first, so that there is something to compare with. Beside a prompt
        # they cannot be, and then any timed size will do.
        if not (costs.largest if batch.prefill_rows else costs.knows(rows)):
            return None
        most = min(2 * max(costs.largest, batch.roots) + 1 - batch.roots, batch.most_guesses)
        plain, *others = self._pass_seconds(batch, most + 1)
        decoding = costs.seconds(batch.roots)
        # The rows of a prompt are there in any case, so the margin leaves them out.
        prefill = max(0.0, plain - decoding)
        seconds = [plain, *(each + MARGIN * (each - prefill) + self._undo.value for each in others)]
        # A second is worth what decoding achieves in it, even while a prompt is being read.
        rate = max(batch.roots / decoding, self._rates[batch.roots].value)
        trial = (
            None if batch.prefill_rows else functools.partial(self._size_trial, costs, rows, rate)
        )
        return ByCost(rate, seconds, self._branching, trial)

    def _pass_seconds(self, batch: Batch, count: int) -> list[float]:
        """Estimate the batch's pass as it is, with one more row, with two more, and so on."""
        costs, rows = self._costs.at(batch.context), batch.rows
        if batch.prefill_rows and rows >= LARGE_PASS and costs.prefill_row_seconds:
            return [costs.prefill_row_seconds * (rows + more) for more in range(count)]
        return costs.span(rows, count)

    def _added_seconds(self, batch: Batch, rows: int) -> float:
        seconds = self._pass_seconds(batch, rows + 1)
        return seconds[-1] - seconds[0]

    def _size_trial(
        self, costs: CostCurve, rows: int, rate: float, losses: list[float]
    ) -> int | None:
        """Now and then, pick the number of guesses that has gone untimed longest for its loss."""
        others = [count for count, loss in enumerate(losses) if loss > 0]
        if not others:
            return None
        count = max(others, key=lambda count: costs.passes_since(rows + count) / losses[count])
        return count if self._exploration.allows(_SIZE, losses[count] / rate) else None

    def _discount_early_finishers(self, batch: Batch, rate: float) -> None:
        """Lower the worth of guesses for sequences that are about to end before the others.

        The passes must go on until the last sequence ends. So ending another one sooner saves only
        its own row in them, which may be nearly free.
        """
        most_room = max(plan.room for plan in batch.plans)
        if batch.roots == 1 or most_room > END_IN_SIGHT:
            return
        fewer, all_rows = self._costs.at(batch.context).span(batch.roots - 1, 2)
        own_row = min(1.0, rate * (all_rows - fewer))
        for plan in batch.plans:
            # A small lead may yet be lost. Leads vary by the square root of the tokens left.
            ends_last = math.exp((plan.room - most_room) / math.sqrt(most_room))
            plan.tree.root.reach = own_row + (1 - own_row) * ends_last

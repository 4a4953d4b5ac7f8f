"""Extra rows: rows of the verify pass that are no guesses, such as lookahead's Jacobi window.

A drafter adds them only to see their logits. They yield no token now, so their cost is weighed
against the guesses from them that get accepted later.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from outrider.errors import whole_number
from outrider.sampling.logits import Logits, Row, as_row
from outrider.speculation.batch import Plan, dropped_if_it_fails
from outrider.speculation.drafter import Guesser, Text, ability_of
from outrider.speculation.planner.averages import RecentRatio
from outrider.speculation.planner.constants import PRIOR_WEIGHT
from outrider.speculation.planner.exploration import Exploration
from outrider.speculation.tree import Node, Tree

_MOST_ROWS = 256  # of one drafter, for one sequence
_PRIOR_GAIN = 0.15  # tokens a pass that new extra rows are expected to earn, so that they get tried


class ExtraRows(NamedTuple):
    tokens: Sequence[int]
    parents: Sequence[int]  # an earlier extra row, or -1 for the last committed token
    source: str  # they are paid for by the accepted guesses that have this source


class AddsRows(Protocol):
    def extra_rows(self, text: Text) -> ExtraRows | None:
        """Ask for rows that are no guesses. They are run while the guesses they lead to pay."""

    def review_extra_rows(self, text: Text, logits: Sequence[Row]) -> None:
        """See the logits after each of those rows, if they were run."""


class ExtraRowAdmission:
    def __init__(self, vocab_size: int, exploration: Exploration) -> None:
        self._vocab_size, self._exploration = vocab_size, exploration
        # By drafter and source: the accepted tokens that came from its rows, per pass with them.
        self._records: defaultdict[tuple[str, str], RecentRatio] = defaultdict(
            lambda: RecentRatio(_PRIOR_GAIN * PRIOR_WEIGHT, PRIOR_WEIGHT)
        )

    def add(self, plan: Plan, rate: float, seconds_for: Callable[[int], float]) -> None:
        """`seconds_for` returns the time that so many more rows add to the pass."""
        for drafter, adder in _adders(plan):
            with dropped_if_it_fails(drafter, [plan]):
                extra = adder.extra_rows(plan.text)
                if extra and 0 < len(extra.tokens) < plan.room:
                    origin = (drafter.name, extra.source)
                    if self._admits(origin, seconds_for(len(extra.tokens)), rate):
                        plan.tree.extra += self._nodes(plan.tree, drafter.name, extra)

    def show_logits(self, plan: Plan, logits: Logits) -> None:
        """Show each drafter the logits of its own rows."""
        nodes = plan.tree.extra
        plan.sequence.metrics.extra_rows += len(nodes)
        for drafter, adder in _adders(plan) if nodes else ():
            if own := [as_row(logits[n.row or 0]) for n in nodes if drafter.name in n.sources]:
                with dropped_if_it_fails(drafter, [plan]):
                    adder.review_extra_rows(plan.text, own)

    def note_accepted(self, guess: Node) -> None:
        for origin in self._records.keys() & guess.sources.items():
            self._records[origin].numerator += 1 / len(guess.votes)

    def _admits(self, origin: tuple[str, str], seconds: float, rate: float) -> bool:
        record = self._records[origin]
        pays = record.value >= rate * seconds
        if not pays and not self._exploration.allows(origin, seconds):
            return False
        record.add(0, 1)
        return True

    def _nodes(self, tree: Tree, drafter: str, extra: ExtraRows) -> list[Node]:
        whole_number("The number of extra rows", len(extra.tokens), 1, _MOST_ROWS)
        nodes: list[Node] = []
        for token, parent in zip(extra.tokens, extra.parents, strict=True):
            token = whole_number("An extra row's token", token, 0, self._vocab_size - 1)
            whole_number("An extra row's parent", parent, -1, len(nodes) - 1)
            node = Node(token, nodes[parent] if parent >= 0 else tree.root)
            node.row, node.sources[drafter] = tree.size + len(nodes), extra.source
            nodes.append(node)
        return nodes


def _adders(plan: Plan) -> list[tuple[Guesser, AddsRows]]:
    drafters = plan.sequence.drafters
    return [(each, adder) for each in drafters if (adder := ability_of(each, AddsRows))]

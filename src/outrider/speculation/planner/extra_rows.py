"""Deciding whether a drafter's extra rows, such as lookahead's Jacobi window, join the pass.

They yield no token now, so their cost is weighed against the guesses from them that get accepted
later.
"""

from collections import defaultdict
from collections.abc import Callable

from outrider.errors import whole_number
from outrider.speculation.batch import Plan, dropped_if_it_fails
from outrider.speculation.drafter import AddsRows, ExtraRows, can
from outrider.speculation.planner.averages import RecentRatio
from outrider.speculation.planner.constants import PRIOR_WEIGHT
from outrider.speculation.planner.exploration import Exploration
from outrider.speculation.tree import Node, Tree

_MOST_ROWS = 256  # of one drafter, for one sequence
_PRIOR_GAIN = 0.15  # tokens a pass that new extra rows are expected to earn, so that they get tried


class ExtraRowAdmission:
    def __init__(self, vocab_size: int, exploration: Exploration) -> None:
        self._vocab_size, self._exploration = vocab_size, exploration
        # By drafter and source: the accepted tokens that came from its rows, per pass with them.
        self._records: defaultdict[tuple[str, str], RecentRatio] = defaultdict(
            lambda: RecentRatio(_PRIOR_GAIN * PRIOR_WEIGHT, PRIOR_WEIGHT)
        )

    def add(self, plan: Plan, rate: float, seconds_for: Callable[[int], float]) -> None:
        """`seconds_for` returns the time that so many more rows add to the pass."""
        for drafter in plan.sequence.drafters:
            adder = drafter  # `can` narrows the type of this name only
            if not can(adder, AddsRows):
                continue
            with dropped_if_it_fails(drafter, [plan]):
                extra = adder.extra_rows(plan.text)
                if extra and 0 < len(extra.tokens) < plan.room:
                    origin = (drafter.name, extra.source)
                    if self._admits(origin, seconds_for(len(extra.tokens)), rate):
                        plan.tree.extra += self._nodes(plan.tree, drafter.name, extra)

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

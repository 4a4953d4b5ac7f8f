"""The work of one step: a plan for each sequence, and the path that each one takes."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.errors import MayFitNow, first_line
from outrider.sampling.logits import Logits
from outrider.speculation.drafter import Guesser
from outrider.speculation.planner.constants import MOST_GUESSES
from outrider.speculation.runner import State
from outrider.speculation.sequence import Sequence
from outrider.speculation.tree import Node, Tree
from outrider.speculation.undo import LONGEST_REPLAY, UndoCost

log = logging.getLogger("outrider")


class Path(NamedTuple):
    nodes: list[Node]  # the root, and the accepted guesses
    tokens: list[int]  # what followed each node, as far as that is known
    written: int  # tokens, with a last one that another engine has not reported yet
    logits: Logits | None = None


class Plan:
    """One sequence's rows in a step."""

    def __init__(
        self, sequence: Sequence, state: State, room: int, prefill: list[int] | None = None
    ) -> None:
        """`room` is the most tokens that it may write: 0 while its prompt is being read."""
        self.sequence, self.text, self.state = sequence, sequence.text, state
        self.prefill = prefill or []  # tokens that are read in front of the root
        self.decodes = room > 0
        # A pass without guesses needs no undo, so it ends a replay that has grown long.
        self.room = room if state.to_replay < LONGEST_REPLAY else min(room, 1)
        self.is_first = not sequence.written
        self.tree = Tree(sequence.text.tokens[-1])

    @property
    def tree_rows(self) -> int:
        return self.tree.size if self.decodes else 0

    def kept_rows(self, path: Path) -> list[int]:
        """Return the rows to commit: the prefill, and each node that a token has followed."""
        root = len(self.prefill)
        return [*range(root), *(root + (node.row or 0) for node in path.nodes[: path.written])]


@dataclass(eq=False)
class Batch:
    plans: list[Plan]
    draining: bool = False  # no request is waiting to take the place of one that ends
    rows_known: bool = True  # False if another engine reads a prompt in the same pass
    most_guesses: int = MOST_GUESSES
    started: float = 0.0
    drafted: float = 0.0
    ended: float = 0.0
    undo: UndoCost = field(default_factory=UndoCost)

    def __post_init__(self) -> None:
        self.prefill_rows = sum(len(plan.prefill) for plan in self.plans)
        self.roots = sum(plan.decodes for plan in self.plans)
        self.context = sum(len(plan.text.tokens) for plan in self.plans) // len(self.plans)

    @property
    def rows(self) -> int:
        return self.prefill_rows + sum(plan.tree_rows for plan in self.plans)


@contextlib.contextmanager
def dropped_if_it_fails(drafter: Guesser, plans: list[Plan]) -> Iterator[None]:
    """A drafter may cost time, but never a request."""
    try:
        yield
    except Exception as error:
        has_retried = any(plan.sequence.has_retried_drafter for plan in plans)
        if isinstance(error, MayFitNow) and not has_retried:  # it starts afresh at the next step
            for plan in plans:
                plan.sequence.has_retried_drafter = True
                with dropped_if_it_fails(drafter, [plan]):
                    drafter.release(plan.text)
            return
        log.warning("The drafter %s failed, and is left out: %s.", drafter.name, first_line(error))
        for plan in plans:
            plan.sequence.drafters = [d for d in plan.sequence.drafters if d is not drafter]

"""One sequence's part in a step."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from outrider.errors import first_line
from outrider.sampling.logits import Logits, as_row
from outrider.speculation.drafter import ExtraRows, Guesser, Review, Text
from outrider.speculation.tree import Tree

log = logging.getLogger("outrider")


@dataclass(eq=False)
class Plan:
    text: Text
    drafters: list[Guesser]  # one that fails is taken off this list
    room: int  # the tokens that the sequence may still write
    tree: Tree = field(init=False)
    riders: list[tuple[Guesser, ExtraRows]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tree = Tree(self.text.tokens[-1])

    @property
    def size(self) -> int:
        return len(self.tree.rows) + sum(len(extra.tokens) for _, extra in self.riders)

    def rows(self) -> tuple[list[int], list[int]]:
        """Return each row's token and parent: the tree, and then the extra rows."""
        tokens = [node.token for node in self.tree.rows]
        parents = [-1] + [node.parent.row or 0 for node in self.tree.rows if node.parent]
        for _, extra in self.riders:
            parents += [0 if parent < 0 else len(tokens) + parent for parent in extra.parents]
            tokens += extra.tokens
        return tokens, parents

    def keep_only_root(self) -> None:
        self.tree.select(set())
        self.riders.clear()

    def show(self, logits: Logits) -> None:
        """Let each drafter review the pass."""
        rows = [as_row(row) for row in logits] if self.drafters else []
        checked = [(node.token, row) for node, row in zip(self.tree.rows, rows, strict=False)]
        own, start = {}, len(self.tree.rows)
        for drafter, extra in self.riders:
            own[drafter.name] = rows[start : (start := start + len(extra.tokens))]
        for drafter in list(self.drafters):
            with dropped_if_it_fails(drafter, [self]):
                drafter.review(self.text, Review(checked, own.get(drafter.name, ())))


@contextlib.contextmanager
def dropped_if_it_fails(drafter: Guesser, plans: Sequence[Plan]) -> Iterator[None]:
    """A drafter may cost time, but never a request."""
    try:
        yield
    except Exception as error:
        log.warning("The drafter %s failed, and is left out: %s.", drafter.name, first_line(error))
        for plan in plans:
            plan.drafters.remove(drafter)

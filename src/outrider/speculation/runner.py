"""What a step needs of whatever runs the target."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from outrider.speculation.undo import UndoCost


class State(Protocol):
    """What a model has read of one sequence: committed tokens, and a tree of nodes after them.

    Nodes are numbered from 0 in the order that they were fed, until the next commit.
    """

    @property
    def to_replay(self) -> int:
        """Committed tokens that a restored snapshot lost, and the next pass reads again."""

    def reserve(self, nodes: int) -> bool:
        """Make room for this many more nodes, or return False if memory does not allow it."""

    def commit(self, path: Sequence[int]) -> UndoCost | None:
        """Keep one path of nodes from the top of the tree, and drop all others."""


class Feed(NamedTuple):
    """One sequence's rows in a pass. Room for them must have been reserved."""

    state: State
    tokens: Sequence[int]
    parents: Sequence[int]  # a node's number, or -1 to follow the committed tokens
    outputs: int  # how many of the last rows return a result

    @classmethod
    def chain(cls, state: State, tokens: Sequence[int], outputs: int = 0) -> "Feed":
        return cls(state, tokens, range(-1, len(tokens) - 1), outputs)


Outputs = Any  # one feed's results, by row: logits or, from another engine, the tokens it sampled


class Runner(Protocol):
    def forward(self, feeds: Sequence[Feed]) -> Sequence[Outputs]:
        """Run one pass, in which each row attends to its ancestors."""

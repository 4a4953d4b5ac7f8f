"""What the loop and the drafters need of a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from outrider.decoding.sampler import FloatArray


class State(Protocol):
    """What a model has read of one sequence: committed tokens, and a tree of nodes after them.

    Nodes are numbered from 0 in the order that they were scored, until the next commit.
    """

    @property
    def tokens(self) -> Sequence[int]:
        """The committed tokens."""

    def reserve(self, nodes: int) -> bool:
        """Make room for this many more nodes, or return False if memory does not allow it."""

    def commit(self, path: Sequence[int]) -> None:
        """Keep one path of nodes from the top of the tree, and drop all others."""

    def truncate(self, length: int) -> None:
        """Forget the committed tokens past this many. There must be no nodes."""

    def share(self) -> None:
        """Offer the committed tokens to later sequences that begin with them."""

    def close(self) -> None:
        """Share what was committed, and free the rest."""


class Feed(NamedTuple):
    """One sequence's rows in a pass. Room for them must have been reserved."""

    state: State
    tokens: Sequence[int]
    parents: Sequence[int]  # a node's number, or -1 to follow the committed tokens
    outputs: int  # how many of the last rows return logits

    @classmethod
    def chain(cls, state: State, tokens: Sequence[int], outputs: int = 0) -> "Feed":
        return cls(state, tokens, range(-1, len(tokens) - 1), outputs)


class Backend(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_context(self) -> int: ...

    @property
    def capacity(self) -> int:
        """The most tokens of one sequence that the memory budget could hold."""

    def open(self, tokens: Sequence[int]) -> State:
        """Start a sequence with as many of these tokens as are cached already."""

    def with_head(self, tokens: Sequence[int]) -> "Backend":
        """Return this model with logits for only these tokens. The two share their states."""

    def score(self, feeds: Sequence[Feed]) -> list[FloatArray]:
        """Run one pass, and return each feed's logits as (outputs, vocab)."""

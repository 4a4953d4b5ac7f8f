"""What the loop and the drafters need of a model."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol

from outrider import _core
from outrider.sampling.logits import FloatArray, Logits
from outrider.speculation.undo import Compatibility, UndoCost


class State(Protocol):
    """What a model has read of one sequence: committed tokens, and a tree of nodes after them.

    Nodes are numbered from 0 in the order that they were scored, until the next commit.
    """

    @property
    def tokens(self) -> Sequence[int]:
        """The committed tokens."""

    @property
    def longest(self) -> int:
        """The most tokens that it can hold. A text that outgrows it must be opened anew."""

    @property
    def owed(self) -> int:
        """Committed tokens that a restored checkpoint lost, and the next pass reads again."""

    @property
    def final_state(self) -> FloatArray | None:
        """What the output head read at the last committed token, if that returned logits."""

    def hidden_states(self, layers: Sequence[int], start: int, stop: int) -> FloatArray | None:
        """Return these layers' inputs at committed tokens, as (tokens, layers, hidden).

        Return None if the sequence began before `ModelRunner.keep_states` asked for them.
        """

    def reserve(self, nodes: int) -> bool:
        """Make room for this many more nodes, or return False if memory does not allow it."""

    def commit(self, path: Sequence[int]) -> UndoCost | None:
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


class ModelRunner(Protocol):
    vocab_size: int
    hidden_size: int
    layers: int
    max_context: int
    compatibility: Compatibility

    @property
    def capacity(self) -> int:
        """The most tokens of one sequence that the memory budget could hold."""

    def open(self, tokens: Sequence[int], salt: Hashable = None) -> State:
        """Start a sequence with as many of these tokens as are cached under this salt."""

    def forget(self) -> None:
        """Empty the prefix cache."""

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits]:
        """Run one pass, and return each feed's logits as (outputs, vocab)."""

    def with_head(self, tokens: Sequence[int]) -> "ModelRunner":
        """Return this model with logits for only these tokens. The two share their states."""

    def keep_states(self, layers: Iterable[int]) -> None:
        """Keep these layers' inputs too, for every token of the sequences opened from now on."""

    def embedding(self, token: int) -> FloatArray: ...

    def output_head(self) -> _core.Matrix: ...

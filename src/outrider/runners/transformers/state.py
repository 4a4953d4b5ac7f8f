"""What every torch sequence keeps, whichever way its cache is run."""

import abc
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Self

import numpy as np
from torch import Tensor

from outrider.runners.protocol import Feed
from outrider.runners.transformers.network import Network
from outrider.sampling.logits import FloatArray
from outrider.speculation.undo import UndoCost


class TorchState(abc.ABC):
    def __init__(self, network: Network) -> None:
        self.tokens: list[int] = []
        self.salt: Hashable = None
        self.kept = network.kept
        self.longest = sys.maxsize
        self.on_close: Callable[[TorchState], None] = lambda _: None
        self._network = network
        self._node_tokens: list[int] = []
        self._parents: list[int] = []
        self._states: list[Tensor | None] = []  # of the committed tokens, and then of the nodes
        self._finals: dict[int, Tensor] = {}  # by node
        self._final: Tensor | None = None

    @classmethod
    @abc.abstractmethod
    def forward(cls, network: Network, feeds: Sequence[Feed]) -> list[Tensor]: ...

    @abc.abstractmethod
    def reusable(self, tokens: Sequence[int]) -> int:
        """Count the first of these tokens that a new sequence could take over from this one."""

    @abc.abstractmethod
    def _copy_cache(self, other: Self) -> None:
        """Take over another's cache, for as many tokens as this one has."""

    @abc.abstractmethod
    def _keep(self, path: Sequence[int]) -> UndoCost | None:
        """Make the cache follow a commit. The path's tokens have been added already."""

    @property
    def owed(self) -> int:
        return 0

    @property
    def final_state(self) -> FloatArray | None:
        return None if self._final is None else _array(self._final)

    def hidden_states(self, layers: Sequence[int], start: int, stop: int) -> FloatArray | None:
        states = [state for state in self._states[start:stop] if state is not None]
        if not set(layers) <= set(self.kept) or len(states) < stop - start:
            return None
        columns = [self.kept.index(layer) for layer in layers]
        return np.stack([_array(state)[columns] for state in states])

    def start_from(self, other: Self, length: int) -> None:
        self.tokens, self._states = other.tokens[:length], other._states[:length]
        self._copy_cache(other)

    def reserve(self, nodes: int) -> bool:
        return True  # torch allocates as it goes

    def commit(self, path: Sequence[int]) -> UndoCost | None:
        first = len(self.tokens)
        self.tokens += [self._node_tokens[node] for node in path]
        self._states[first:] = [self._states[first + node] for node in path]
        if path:
            self._final = self._finals.get(path[-1])
        self._node_tokens, self._parents, self._finals = [], [], {}
        return self._keep(path)

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            del self.tokens[length:], self._states[length:]
            self._final = None
            self._keep([])

    def share(self) -> None:
        return  # only a closed sequence is offered to others

    def close(self) -> None:
        self.commit([])
        self.on_close(self)

    def _add(self, feed: Feed) -> range:
        """Note a feed's rows, and return their nodes."""
        self._node_tokens += feed.tokens
        self._parents += feed.parents
        self._states += [None] * len(feed.tokens)
        return range(len(self._parents) - len(feed.tokens), len(self._parents))

    def _line(self, node: int) -> list[int]:
        line = [node]
        while (parent := self._parents[line[-1]]) >= 0:
            line.append(parent)
        return line[::-1]

    def _note(self, nodes: Sequence[int], states: Tensor | None, final: Tensor | None) -> None:
        """Keep the hidden states of a pass. Each tensor's last row is the last node's."""
        if states is not None and self.kept == self._network.kept:
            for node, state in zip(reversed(nodes), states.flip(0), strict=False):
                self._states[len(self.tokens) + node] = state
        if final is not None:
            self._finals |= zip(reversed(nodes), final.flip(0), strict=False)


def _array(tensor: Tensor) -> FloatArray:
    return tensor.float().cpu().numpy()

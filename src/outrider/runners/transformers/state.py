"""What every torch sequence keeps, whichever way its cache is run."""

import abc
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from outrider.cache.budget import Block
from outrider.cache.ends import ANYWHERE, Ends
from outrider.cache.kinds import CacheKind
from outrider.cache.prefix_tree import PrefixTree, release
from outrider.runners.nodes import Nodes
from outrider.runners.transformers.loading import OutOfDeviceMemory, memory_errors
from outrider.runners.transformers.network import Network
from outrider.sampling.logits import FloatArray
from outrider.speculation.runner import Feed
from outrider.speculation.undo import UndoCost


class TorchState(abc.ABC):
    """A running sequence has tensors of its own. The prefix tree holds copies."""

    kind: ClassVar[CacheKind]

    def __init__(self, network: Network) -> None:
        self.tokens: list[int] = []
        self.kept = network.kept
        self.longest = sys.maxsize
        self._prefixes: PrefixTree | None = None
        self._salt: Hashable = None
        self._ends = ANYWHERE
        self._branch_points: list[int] = []  # where an earlier sequence parted from it, uncached
        self._network = network
        self.nodes = Nodes()
        self._states: list[Tensor | None] = []  # of the committed tokens, and then of the nodes
        self._finals: dict[int, Tensor] = {}  # by node
        self._final: Tensor | None = None

    @classmethod
    @abc.abstractmethod
    def forward(cls, network: Network, feeds: Sequence[Feed]) -> list[Tensor]: ...

    @abc.abstractmethod
    def _copy_out(self, page: int) -> tuple[Any, int]:
        """Return a copy of what the prefix tree keeps for this page, and its size in bytes."""

    @abc.abstractmethod
    def _copy_in(self, values: list[Any]) -> None:
        """Fill the cache from what `_copy_out` returned, for as many tokens as this one has."""

    @abc.abstractmethod
    def _keep(self, path: Sequence[int]) -> UndoCost | None:
        """Make the cache follow a commit. The path's tokens have been added already."""

    @property
    def to_replay(self) -> int:
        return 0

    def last_lines(self, count: int) -> list[list[int]]:
        """Return, for each of the last nodes, the tokens from the top of the tree down to it."""
        nodes = range(len(self.nodes) - count, len(self.nodes))
        return [self.nodes.tokens_of(self.nodes.line(node)) for node in nodes]

    @property
    def final_state(self) -> FloatArray | None:
        return None if self._final is None else as_array(self._final)

    def hidden_states(self, layers: Sequence[int], start: int, stop: int) -> FloatArray | None:
        states = self.states_on_device(layers, start, stop)
        return None if states is None else as_array(states)

    def states_on_device(self, layers: Sequence[int], start: int, stop: int) -> Tensor | None:
        committed = self._states[start : min(stop, len(self.tokens))]
        states = [state for state in committed if state is not None]
        if not set(layers) <= set(self.kept) or len(states) < stop - start:
            return None
        kept = torch.stack(states)
        return torch.stack([kept[:, self.kept.index(layer)] for layer in layers], dim=1)

    def resume(
        self, tokens: Sequence[int], salt: Hashable, prefixes: PrefixTree, ends: Ends
    ) -> None:
        """Begin with as many of these tokens as the tree has."""
        self._prefixes, self._salt, self._ends = prefixes, (salt, self.kept, self.longest), ends
        match = prefixes.match(tokens, self._salt, [self.kind], ends)
        self.tokens, self._branch_points = list(tokens[: match.length]), match.branch_points
        try:
            if match.length:
                self._copy_in([block.value for block in match.blocks[self.kind] if block])
        finally:
            release(match.blocks[self.kind])

    def reserve(self, nodes: int, at_once: int | None = None, prompt_rows: int = 0) -> bool:
        return True  # torch allocates as it goes

    def commit(self, path: Sequence[int]) -> UndoCost | None:
        first = len(self.tokens)
        self.tokens += self.nodes.tokens_of(path)
        kept = [self._states[first + node] for node in path]
        if len(path) < len(self.nodes):  # each is a view, which would hold the rejected rows too
            kept = [None if state is None else state.clone() for state in kept]
        self._states[first:] = kept
        if path:
            self._final = self._finals.get(path[-1])
        self.nodes, self._finals = Nodes(), {}
        return self._keep(path)

    def abandon_pass(self) -> None:
        """Forget the nodes of a pass that failed halfway. Committed tokens may be lost too."""
        self.commit([])

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            del self.tokens[length:], self._states[length:]
            self._final = None
            self._keep([])

    def resume_points(self, length: int, likely: Iterable[int]) -> set[int]:
        points = self.kind.resume_points(length, [*likely, *self._branch_points])
        return set(map(self._ends.round_down, points))

    def share(self) -> None:
        if self._prefixes is None or not (held := self.tokens[: len(self.tokens) - self.to_replay]):
            return
        if not self.kind.resumes_mid_page and len(held) not in self._ends:
            return
        budget = self._prefixes.budget

        def block_for(page: int) -> Block | None:
            try:
                with memory_errors("the prefix cache"):
                    value, size = self._copy_out(page)
            except OutOfDeviceMemory:
                return None
            return Block(value, size, budget) if budget.make_room(size) else None

        first = self.kind.first_page(len(held))
        release(self._prefixes.insert(held, self._salt, self.kind, first, block_for))

    def close(self, share: bool = True) -> None:
        if share:
            self.commit([])
            self.share()

    def _copied_states(self, start: int, stop: int) -> tuple[list[Tensor | None], int]:
        states = [None if state is None else state.clone() for state in self._states[start:stop]]
        return states, sum(state.nbytes for state in states if state is not None)

    def add(self, feed: Feed) -> range:
        """Note a feed's rows, and return their nodes."""
        self._states += [None] * len(feed.tokens)
        return self.nodes.add(feed)

    def note(self, nodes: Sequence[int], states: Tensor | None, final: Tensor | None) -> None:
        """Keep the hidden states of a pass. Each tensor's last row is the last node's."""
        if states is not None and self.kept == self._network.kept:
            for node, state in zip(reversed(nodes), states.flip(0), strict=False):
                self._states[len(self.tokens) + node] = state
        if final is not None:
            self._finals |= zip(reversed(nodes), final.flip(0), strict=False)


def as_array(tensor: Tensor) -> FloatArray:
    return tensor.detach().float().cpu().contiguous().numpy()

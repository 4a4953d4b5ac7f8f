"""Every other model: it runs its own cache, one sequence and one chain at a time."""

import copy
import time
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from outrider.cache.kinds import Snapshot
from outrider.runners.rewind import Rewinder
from outrider.runners.transformers.network import Network, Output
from outrider.runners.transformers.state import TorchState
from outrider.speculation.runner import Feed
from outrider.speculation.undo import Undo, UndoCost
from outrider.tokens import shared_length


class OwnCache:
    """A model's own cache, as the memory that a `Rewinder` works on."""

    def __init__(self, network: Network) -> None:
        self.cache: Any = None
        self._network = network

    def read(self, tokens: Sequence[int], start: int, outputs: int) -> Output:
        """Read the tokens from `start` on; those before are held."""
        start = 0 if self.cache is None else start  # a model with no cache reads all, every time
        places = range(len(tokens) - start - outputs, len(tokens) - start)
        result = self._network.run(tokens[start:], range(start, len(tokens)), places, self.cache)
        self.cache = result.cache
        return result

    def remove(self, start: int, stop: int) -> None:
        if self.cache is not None:
            if any(getattr(self.cache, "is_sliding", ())):
                raise NotImplementedError("a full sliding window cannot be cut back")
            self.cache.crop(start - stop)

    def create_checkpoint(self) -> tuple[Any, int]:
        return _copied(self.cache)

    def restore_checkpoint(self, handle: Any) -> int:
        self.cache, size = _copied(handle)  # a draft model may come back to it
        return size

    def delete_checkpoint(self, handle: Any) -> None:
        pass


def _unchanging(cache: Any) -> dict[int, Tensor]:
    """Return plain keys and values by id. A pass replaces them, and never writes to them."""
    return {
        id(tensor): tensor
        for layer in getattr(cache, "layers", ())
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
        for tensor in (layer.keys, layer.values)
        if tensor is not None
    }


def _copied(cache: Any) -> tuple[Any, int]:
    """Copy a cache, sharing what never changes, and count the bytes that were copied."""
    shared = _unchanging(cache)
    copies = dict(shared)
    twin = copy.deepcopy(cache, copies)
    return twin, sum(t.nbytes for i, t in copies.items() if i not in shared and torch.is_tensor(t))


class ChainState(TorchState):
    """Its cache is cut back with `crop`."""

    kind = Snapshot()
    undo = Undo.FULL

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._start_over()

    @classmethod
    def forward(cls, network: Network, feeds: Sequence[Feed]) -> list[Tensor]:
        return [cast(ChainState, feed.state)._forward(feed) for feed in feeds]

    @property
    def to_replay(self) -> int:
        return len(self.tokens) - len(self._rewinder.held)

    def abandon_pass(self) -> None:
        self._start_over()  # some layers of its cache have taken the tokens, and some have not
        super().abandon_pass()
        self.truncate(0)

    def _copy_out(self, page: int) -> tuple[Any, int]:
        cache, size = _copied(self._memory.cache)
        states, states_size = self._copied_states(0, len(self._rewinder.held))
        size += sum(tensor.nbytes for tensor in _unchanging(cache).values())
        return (cache, states), max(1, size + states_size)

    def _copy_in(self, values: list[Any]) -> None:
        ((cache, states),) = values
        self._memory.restore_checkpoint(cache)
        self._states, self._rewinder.held = list(states), list(self.tokens)

    def _keep(self, path: Sequence[int]) -> UndoCost:
        self._go_back(self.tokens)
        return self._rewinder.settle()

    def _forward(self, feed: Feed) -> Tensor:
        """Run one pass for each branch. A target has one; a draft model may be asked for more."""
        nodes = self.add(feed)
        wanted, logits = nodes[len(nodes) - feed.outputs :], dict[int, Tensor]()
        for node in reversed(wanted or nodes[-1:]):
            if node not in logits:
                line = self.nodes.line(node)
                shown = [n for n in line if n in wanted and n not in logits]
                result = self._read(line, len(shown), guessing=feed.outputs > 1 or nodes.start > 0)
                logits |= zip(shown, result.logits, strict=True)
        return torch.stack([logits[node] for node in wanted]) if wanted else torch.empty(0, 0)

    def _read(self, line: list[int], outputs: int, guessing: bool) -> Output:
        tokens = self.tokens + self.nodes.tokens_of(line)
        self._go_back(tokens[: -max(1, outputs)])
        start = len(self._rewinder.held)
        self._rewinder.read(tokens[start:], guessing)
        result = self._memory.read(tokens, start, outputs)
        self.note(line, result.states, result.final)
        return result

    def _go_back(self, tokens: Sequence[int]) -> None:
        """Make the cache hold some beginning of these tokens."""
        length = shared_length(self._rewinder.held, tokens)
        if self._rewinder.can_keep(length):
            self._rewinder.keep(length)
        else:
            self._start_over()

    def _start_over(self) -> None:
        self._memory = OwnCache(self._network)
        self._rewinder = Rewinder(self._memory, self.undo, time.perf_counter)


class SnapshotState(ChainState):
    """Its cache is copied before guesses are read."""

    undo = Undo.CHECKPOINT


class PlainState(ChainState):
    """It is used only as `generate` would: the whole prompt at once, and then token by token."""

    undo = Undo.NONE

    def resume_points(self, length: int, likely: Iterable[int]) -> set[int]:
        return set()

    def share(self) -> None:
        pass

    def _forward(self, feed: Feed) -> Tensor:
        if feed.outputs:
            return super()._forward(feed)
        self.add(feed)
        return torch.empty(0, 0)

    def _read(self, line: list[int], outputs: int, guessing: bool) -> Output:
        if outputs > 1 or len(self.tokens) + len(line) > len(self._rewinder.held) + 1:
            self._start_over()
        return super()._read(line, outputs, guessing)

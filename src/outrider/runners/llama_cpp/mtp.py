"""A model's own MTP layer, which llama.cpp runs in a context of its own, on the same device.

A row reads the target's final state at one token, together with the next token. So the layer's text
is the target's without its first token. After the root there is no such state yet, and a guess
reads what the layer itself gave for its parent.
"""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from outrider.runners.abilities import Path
from outrider.runners.llama_cpp.runner import Passes
from outrider.runners.llama_cpp.state import LlamaState
from outrider.runners.protocol import ModelState
from outrider.sampling.logits import FloatArray, Row
from outrider.speculation.runner import Feed


class MtpLayer:
    def __init__(self, passes: Passes, state_size: int) -> None:
        self.passes, self.unknown_state = passes, np.zeros(state_size, np.float32)

    def open(self) -> "MtpState":
        return MtpState(self)


class MtpState:
    def __init__(self, layer: MtpLayer) -> None:
        self._layer = layer
        self._state: LlamaState | None = None  # opened once the target's state is at hand
        self._length = 0  # of the text that the nodes follow
        self._chain = 0  # nodes that are tokens of the text, up to its root
        self._nodes: dict[Path, int] = {}
        self._logits: dict[Path, Row] = {}

    @property
    def rows_read(self) -> int:
        return len(self._state.tokens) + self._chain if self._state else 0

    def catch_up(self, target: ModelState, tokens: Sequence[int]) -> None:
        state = self._followed(target, tokens)
        if (unread := tokens[1 + len(state.tokens) : -1]) and state.reserve(len(unread)):
            self._layer.passes.forward([Feed.chain(state, unread)])
            state.commit(range(len(unread)))

    def logits(
        self, target: ModelState, tokens: Sequence[int], paths: Sequence[Path]
    ) -> Mapping[Path, Row]:
        state = self._followed(target, tokens)
        unread = [] if self._chain else tokens[1 + len(state.tokens) :]
        if unread and state.reserve(len(unread)):
            ((self._logits[()],),) = self._layer.passes.forward([Feed.chain(state, unread, 1)])
            self._chain, self._nodes[()] = len(unread), len(unread) - 1
        for depth in range(1, max(map(len, paths)) + 1):
            lines = dict.fromkeys(path[:depth] for path in paths if len(path) >= depth)
            due = [line for line in lines if line not in self._nodes and line[:-1] in self._nodes]
            if due and state.reserve(len(due)):
                parents = [self._nodes[line[:-1]] for line in due]
                feed = Feed(state, [line[-1] for line in due], parents, len(due))
                self._logits |= zip(due, self._layer.passes.forward([feed])[0], strict=True)
                first = self._chain + len(self._nodes) - 1
                self._nodes |= {line: node for node, line in enumerate(due, first)}
        return {path: self._logits[path] for path in paths if path in self._logits}

    def close(self) -> None:
        if self._state:
            self._state.commit(range(self._chain))
            self._state.close()

    def _followed(self, target: ModelState, tokens: Sequence[int]) -> LlamaState:
        """If the text has moved on, drop the guesses: even right ones read an inexact state."""
        slot = cast(LlamaState, target).slot
        assert slot is not None
        if self._state is None or self._state.slot is None:
            ends = cast(LlamaState, target).ends
            self._state = self._layer.passes.open(tokens[1:-1], slot.salt, ends=ends)
        state, unknown = self._state, self._layer.unknown_state
        if len(tokens) != self._length:
            state.commit(range(self._chain))
            self._length, self._chain, self._nodes, self._logits = len(tokens), 0, {}, {}
        length, own_states = self._length, state.node_states

        def hidden_state_for(position: int, parent: int) -> FloatArray:
            if position < length - 1:
                return slot.final_states.get(position, unknown)
            return own_states[parent]

        state.hidden_state_for = hidden_state_for
        return state

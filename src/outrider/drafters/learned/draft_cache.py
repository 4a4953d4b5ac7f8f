"""A learned drafter's own keys and values. They are made from the target's states."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from outrider import _core
from outrider.architectures.caches import Caches
from outrider.cache.ends import ANYWHERE, Ends
from outrider.cache.kinds import attention_kinds
from outrider.drafters.protocol import RunningTarget
from outrider.runners.cpu.state import PagedState, Slot
from outrider.runners.protocol import ModelState
from outrider.sampling.logits import FloatArray
from outrider.speculation.drafter import Text
from outrider.speculation.runner import Feed

_CHUNK = 256  # rows in one pass of catching up

# Given the target's state and a range of its committed tokens, returns a row for each.
Read = Callable[[ModelState, int, int], FloatArray | None]


def states_of(layers: Sequence[int]) -> Read:
    """Read these layers' inputs, side by side."""

    def read(state: ModelState, start: int, stop: int) -> FloatArray | None:
        states = state.hidden_states(layers, start, stop)
        return None if states is None else states.reshape(stop - start, -1)

    return read


class Chunk(NamedTuple):
    """Rows of one text that the drafter is about to read."""

    text: Text
    state: PagedState
    slots: Sequence[Slot]
    inputs: FloatArray  # (slots, width)
    is_last: bool  # it reaches the end of the text

    def segment(self, outputs: int = 0) -> _core.Segment:
        return self.state.segment(self.slots, outputs)


class DraftCache:
    """A text has a row for each token that the target has read, which is all but the last.

    With a `shift` of 1, a row pairs the target's state with the token after it.
    """

    def __init__(self, host: RunningTarget, caches: Caches, read: Read, shift: int) -> None:
        self._host, self._read, self._shift = host, read, shift
        self._kinds = attention_kinds(caches, host.runtime.pool)
        self._prefixes = host.runtime.prefix_tree(self)

    def program(self, heads: int) -> _core.Program:
        return self._host.runtime.program([kind.shape for kind in self._kinds], heads)

    def open(self, text: Text) -> PagedState:
        # With a shift, the cached tokens leave out the text's first one. The keys still depend on
        # it through the target's states, so it joins the salt, to tell such texts apart.
        salt = (text.shared_salt or text.salt, *text.tokens[: self._shift])
        tokens = text.tokens[self._shift : -1]
        ends = Ends(len(tokens)) if text.shared_salt else ANYWHERE
        return PagedState(tokens, salt, self._kinds, self._prefixes, ends=ends)

    def backlog(self, text: Text, state: PagedState) -> int:
        return max(0, len(text.tokens) - 2 - len(state.tokens))

    def follow(
        self, states: Mapping[Text, PagedState], run: Callable[[list[Chunk]], None], leave: int = 0
    ) -> None:
        """Have `run` read what is new in these texts, but for the last `leave` rows."""
        most = max(1, _CHUNK // max(1, len(states)))
        while chunks := [c for t, s in states.items() if (c := self._next(t, s, most, leave))]:
            run(chunks)
            for chunk in chunks:
                chunk.state.commit(range(len(chunk.slots)))

    def forget(self) -> None:
        self._prefixes.clear()

    def _next(self, text: Text, state: PagedState, most: int, leave: int) -> Chunk | None:
        start, end = len(state.tokens), len(text.tokens) - 1
        stop = min(end - leave, start + most)
        if start >= stop:
            return None
        state.commit([])  # drops the last step's guesses, which did not read the target's states
        inputs = self._read(self._host.state_of(text), start, stop)
        if inputs is None or not state.reserve(stop - start):
            return None
        tokens = text.tokens[start + self._shift : stop + self._shift]
        return Chunk(text, state, state.place(Feed.chain(state, tokens)), inputs, stop == end)

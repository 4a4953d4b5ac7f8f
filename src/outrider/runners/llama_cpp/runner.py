"""A llama.cpp context as a `ModelRunner`."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import numpy as np

from outrider import _core
from outrider.cache.budget import Budget
from outrider.cache.ends import ANYWHERE, Ends
from outrider.errors import OutriderError
from outrider.runners.limits import PassLimits
from outrider.runners.llama_cpp.allocation import Allocation
from outrider.runners.llama_cpp.memory import MOST_IDS, MOST_OUTPUTS, MOST_ROWS
from outrider.runners.llama_cpp.probe import compatibility
from outrider.runners.llama_cpp.slots import Slots
from outrider.runners.llama_cpp.state import LlamaState, Pass
from outrider.sampling.logits import ArrayRow, Logits, Row, TokenArray
from outrider.speculation.runner import Feed


class Passes:
    """Sequences on one context: a model's, or that of its MTP layer."""

    def __init__(self, allocation: Allocation, host_budget: Budget) -> None:
        self.allocation, self._slots = allocation, Slots(allocation, host_budget)
        weakref.finalize(self, allocation.budget.defer, allocation.free)

    def open(
        self,
        tokens: Sequence[int],
        salt: Hashable = None,
        most: int | None = None,
        ends: Ends = ANYWHERE,
    ) -> LlamaState:
        return LlamaState(self._slots, tokens[:most], salt, ends)

    def forget(self) -> None:
        self._slots.forget()

    def forward(self, feeds: Sequence[Feed]) -> list[list[Row]]:
        """This is one call to llama.cpp, unless ids are short or the rows are too many."""
        states = [cast(LlamaState, feed.state) for feed in feeds]
        try:
            for state, feed in zip(states, feeds, strict=True):
                state.begin(feed)
            if self._slots.layout.recurrent_state:
                self._recurrent_passes(states)
            while due := [state for state in states if state.has_unread_rows]:
                self._pass(due)
        except BaseException:
            for state in states:
                state.abandon()
            raise
        return [state.take_logits() for state in states]

    def _recurrent_passes(self, states: list[LlamaState]) -> None:
        """Run the largest group of equally long chains together, and then the others one by one.

        llama.cpp would split unequal ones too. But to run several at once it moves other sequences'
        states, and leaves behind what those need to roll back.
        """
        by_length: dict[int, list[LlamaState]] = {}
        for state in states:
            if length := state.chain_length():
                by_length.setdefault(length, []).append(state)
        groups = (alike[: MOST_OUTPUTS // length] for length, alike in by_length.items())
        if len(group := max(groups, key=len, default=[])) > 1:
            self._slots.forbid_rollbacks()
            self._pass(group)
        for state in states:
            while state.has_unread_rows:
                self._pass([state])

    def _pass(self, states: list[LlamaState], may_retry: bool = True) -> None:
        batch = Pass()
        for state in states:
            state.add_rows(batch)
        if (decoded := self._slots.memory.decode(batch.rows)) is None:
            if not (may_retry and self._slots.layout.window.tokens):
                raise OutriderError("llama.cpp's cache is full. Lower max_sequences.")
            batch.take_back()
            self._slots.trim_windows()
            return self._pass(states[:1], may_retry=False)
        logits, finals = iter(decoded.logits), decoded.final_states
        for number, (row, (state, node)) in enumerate(zip(batch.rows, batch.owners, strict=True)):
            final_state = None if finals is None else finals[number].copy()
            state.note(node, next(logits) if row.has_output else None, final_state)


class Description(NamedTuple):
    vocab_size: int
    max_context: int
    format: str
    setting: str
    on_gpu: bool


class LlamaRunner(Passes):
    pool: _core.Pool | None = None  # our threads would spin while llama.cpp's want the cores
    pauses_in_grids = False

    def __init__(
        self, model: Description, allocation: Allocation, host_budget: Budget, rollback: int
    ) -> None:
        super().__init__(allocation, host_budget)
        self.vocab_size, self.max_context, self.format, self.setting, self.on_gpu = model
        self.lone_chunk = (
            MOST_ROWS - 1 if model.on_gpu else 256
        )  # a prompt's last token comes on top
        self.compatibility = compatibility(allocation.layout, rollback)
        self.resumes_anywhere = not allocation.layout.needs_snapshots

    def pass_limits(self, sequences: int, prefill_rows: int) -> PassLimits:
        return PassLimits(min(sequences, MOST_IDS), min(prefill_rows, MOST_ROWS - 1))

    def capacity(self, at_once: int) -> int:
        return self.allocation.capacity(self.max_context)

    def with_head(self, tokens: Sequence[int]) -> "_CutHead":
        return _CutHead(self.forward, np.array(tokens, np.intp))


class _CutHead(NamedTuple):
    whole: Callable[[Sequence[Feed]], list[list[Row]]]
    tokens: TokenArray

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        return [[ArrayRow(row.take(self.tokens)) for row in rows] for rows in self.whole(feeds)]

"""Our drafters and planner, for a decoding loop that is someone else's."""

import functools
import time
from collections import abc
from typing import Any, NamedTuple

from outrider.chat.tokenizer import ChatTokenizer
from outrider.drafters.protocol import Target
from outrider.engine.active_drafters import (
    ActiveDrafters,
    Drafters,
    release_text,
    remember_answer,
)
from outrider.engine.prompt.encoder import token_ids
from outrider.errors import OutriderError, optional_number, whole_number
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model, Source
from outrider.pairing.automatic import Draft, automatic_draft
from outrider.runners.host import Callbacks, HostRunner, UnseenState
from outrider.runners.loading import Loader
from outrider.runners.runtime import Runtime
from outrider.speculation.batch import Batch, Path, Plan
from outrider.speculation.drafter import Text
from outrider.speculation.metrics import Metrics
from outrider.speculation.planner.constants import MOST_GUESSES
from outrider.speculation.planner.costs import Clock
from outrider.speculation.planner.planner import Planner
from outrider.speculation.sequence import Sequence
from outrider.speculation.step import commit, draft, step
from outrider.speculation.tree import Node


class Step(NamedTuple):
    tokens: list[int]  # the accepted guesses, and then one more; never empty
    drafted: int
    replay: bool  # whether the pass began by reading again what a restored checkpoint had lost


class _HostedSequence(Sequence):
    has_logits = False

    def pick(self, output: Any) -> int:
        return int(output)  # the host has sampled it


class Speculator:
    """Guesses for one sequence at a time, and only while the host's own timings say that it pays.

    Args:
        target: The model that the host runs, for its tokenizer and its draft model. Its weights are
            not loaded. Without it, only drafters that need nothing can be used.
        drafters: As for `Engine`, but for those that read the inside of the target.
        draft_tokens: Offer up to this many guesses at every step, whatever they cost.
        threads: For a draft model.
        offline: Never use the network.
        clock: Returns seconds.
    """

    def __init__(
        self,
        target: Model | Source | None = None,
        *,
        drafters: Drafters = "auto",
        draft_tokens: int | None = None,
        threads: int | None = None,
        offline: bool = False,
        clock: Clock = time.perf_counter,
    ) -> None:
        self._fixed = optional_number("draft_tokens", draft_tokens, 0, MOST_GUESSES)
        threads = optional_number("threads", threads, 1, 1024)
        cache = target.cache if isinstance(target, Model) else None
        loader = Loader(Runtime(threads, cache=cache), offline, heeds_claims=False)
        loader.runtime.budget.bound_idle = True  # there is no kv_memory to bound a draft's cache
        self._target, active = _target_and_drafters(target, loader)
        self._chosen = active.choose(drafters)
        self._drafters = [drafter for drafter, _ in self._chosen]
        self._clock = clock
        self._sequence: Sequence | None = None
        self._host: HostRunner | None = None
        self._open_draft: Batch | None = None  # between `draft` and `accept`
        self._last_accepted: Node | None = None  # the next `draft` shows what followed it
        self.reset()

    @property
    def drafters(self) -> dict[str, str]:
        """The name of each active drafter, and why it is there."""
        return {drafter.name: reason for drafter, reason in self._chosen}

    @property
    def running(self) -> bool:
        """Whether a sequence has begun."""
        return self._sequence is not None

    @property
    def stats(self) -> Metrics:
        """The sums since the last `reset`."""
        return self._metrics + (self._sequence.metrics if self._sequence else Metrics())

    def forget(self) -> None:
        """End the sequence, and forget all text."""
        self._end_sequence()
        for drafter in self._drafters:
            drafter.forget()

    def reset(self) -> None:
        """Forget the timings and statistics too."""
        self.forget()
        self._planner = Planner(self._target.vocab_size, self._clock, self._fixed, trees=False)
        self._metrics = Metrics()  # of the sequences that have ended

    def begin(self, prompt: abc.Sequence[int], callbacks: Callbacks | None = None) -> None:
        """Start a sequence, which ends the one before. With callbacks, the host must be empty."""
        if not (tokens := self._checked("The prompt", prompt)):
            raise OutriderError("The prompt is empty. Give the model something to continue.")
        if ended := self._end_sequence():
            remember_answer(self._drafters, ended.text)
        self._sequence = _HostedSequence(Text(tokens, len(tokens)), self._drafters, self._clock())
        if callbacks:
            checked = functools.partial(self._checked, "What sample returns")
            self._host = HostRunner(callbacks, self._clock, checked)

    def draft(self, tokens: abc.Sequence[int], limit: int = MOST_GUESSES) -> list[int]:
        """Guess at most `limit` tokens to follow `tokens`, which are the prompt and all since."""
        sequence, limit = self._running(driven=False), whole_number("limit", limit, 0)
        if self._open_draft:
            if self._open_draft.rows > 1:
                raise OutriderError("The last draft is still open. Call accept, even with 0.")
            self.accept(0)
        known = sequence.text.tokens
        new = self._checked("tokens", tokens[len(known) :])
        if list(tokens[: len(known)]) != known:
            raise OutriderError(
                "tokens must go on from the earlier ones and the accepted guesses. "
                "For another sequence, call begin."
            )
        if self._last_accepted and new:
            self._planner.learn(sequence, self._last_accepted, new[0])
        known += new
        plan, sequence.last_time = Plan(sequence, UnseenState(), limit + 1), self._clock()
        self._open_draft = Batch([plan], rows_known=not plan.is_first)
        draft(self._open_draft, self._planner)
        return [node.token for node in plan.tree.rows[1:]]

    def accept(self, count: int) -> None:
        """Say how many of the last draft's guesses were right. Call it as soon as that is known."""
        sequence, batch = self._running(driven=False), self._open_draft
        if batch is None:
            raise OutriderError("There is no open draft to accept. Call draft first.")
        most = batch.rows - 1
        count = whole_number(f"The count accepted of {most} drafted", count, 0, most)
        nodes = batch.plans[0].tree.rows[: 1 + count]
        accepted = [node.token for node in nodes[1:]]
        sequence.text.tokens += accepted
        commit(batch, [Path(nodes, accepted, written=count + 1)], self._planner)
        self._open_draft, self._last_accepted = None, nodes[-1]

    def step(self, limit: int = MOST_GUESSES) -> Step:
        """Draft at most `limit` guesses, have the host verify them, and undo the wrong ones."""
        sequence, limit = self._running(driven=True), whole_number("limit", limit, 0)
        assert self._host is not None
        host, self._host = self._host, None  # if it fails, its state is unknown
        tokens, length = sequence.text.tokens, len(sequence.text.tokens)
        room = limit + 1 if host.can_undo and sequence.written else 1
        batch = Batch([Plan(sequence, host, room, prefill=tokens[len(host.tokens) : -1])])
        batch.rows_known, sequence.last_time = bool(sequence.written), self._clock()
        try:
            step(batch, self._planner, host)
        finally:
            host.abandon()
        self._host = host
        return Step(tokens[length:], batch.plans[0].tree_rows - 1, batch.undo.replayed > 0)

    def _end_sequence(self) -> Sequence | None:
        ended, self._sequence = self._sequence, None
        self._host = self._open_draft = self._last_accepted = None
        if ended:
            release_text(self._drafters, ended.text)
            self._metrics += ended.metrics
        return ended

    def _running(self, driven: bool) -> Sequence:
        if self._sequence is None:
            raise OutriderError("No sequence has begun. Call begin first.")
        if driven and not self._host:
            raise OutriderError("step needs a host in a known state. Call begin with callbacks.")
        if self._host and not driven:
            raise OutriderError("This sequence was begun with callbacks. Call step.")
        return self._sequence

    def _checked(self, name: str, tokens: abc.Sequence[int]) -> list[int]:
        return token_ids(name, tokens, self._target.name, self._target.vocab_size)


def _target_and_drafters(
    source: Model | Source | None, loader: Loader
) -> tuple[Target, ActiveDrafters]:
    if source is None:
        target = Target("the host's model", 1 << 24, None, loader.load)
        return target, ActiveDrafters(
            target, lambda _: Draft(None, "no target was named to find a draft for")
        )
    model = source if isinstance(source, Model) else Model(source)
    checkpoint = Checkpoint.find(model, loader.offline)
    tokenizer = ChatTokenizer.load(model, checkpoint, loader.offline)
    size = max(tokenizer.size, checkpoint.config.text_model().count("vocab_size", tokenizer.size))
    target = Target(checkpoint.short_name, size, tokenizer, loader.load)
    return target, ActiveDrafters(
        target, lambda _: automatic_draft(checkpoint, tokenizer, model, loader.offline, None)
    )

"""Our drafters and planner, for a decoding loop that is someone else's."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from outrider.chat.tokenizer import ChatTokenizer
from outrider.drafters.protocol import Target
from outrider.engine.active_drafters import ActiveDrafters, Drafters, release_text, remember_answer
from outrider.engine.prompts import token_ids
from outrider.errors import OutriderError, optional_number, whole_number
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model, Source
from outrider.pairing.automatic import Draft, automatic_draft
from outrider.runners.cpu.runtime import Runtime
from outrider.runners.loading import Loader
from outrider.runners.rewind import Memory, Rewinder
from outrider.speculation.batch import Plan
from outrider.speculation.counting import count_step, count_undo
from outrider.speculation.drafter import Guesser, Text
from outrider.speculation.metrics import Metrics
from outrider.speculation.planner.expansion import Clock
from outrider.speculation.planner.planner import MOST_GUESSES, Planner, Timing
from outrider.speculation.tree import walk
from outrider.speculation.undo import LONGEST_REPLAY, Undo, UndoCost


@dataclass(frozen=True, kw_only=True)
class Callbacks:
    """How a `Speculator` drives a host engine.

    Attributes:
        undo: FULL needs `remove`, CHECKPOINT the three checkpoint functions, and NONE neither.
        add: Add (token, position, whether it needs logits) to the host's batch.
        sample: Run the batch, given the guesses at its end. Sample after each row with logits for
            as long as the token is the next guess, and return the tokens: at least one.
        remove: Drop the positions from start up to stop.
        create_checkpoint: Copy the state, and return a handle and the size in bytes.
        restore_checkpoint: Go back to a handle's state, and return the size that was read.
        delete_checkpoint: Free a handle.
    """

    undo: Undo
    add: Callable[[int, int, bool], object]
    sample: Callable[[list[int]], Sequence[int]]
    remove: Callable[[int, int], object] | None = None
    create_checkpoint: Callable[[], tuple[Any, int]] | None = None
    restore_checkpoint: Callable[[Any], int] | None = None
    delete_checkpoint: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.undo, Undo):
            raise OutriderError(f"undo must be Undo.FULL, CHECKPOINT or NONE, not {self.undo!r}.")
        checkpoints = ["create_checkpoint", "restore_checkpoint", "delete_checkpoint"]
        needed = {Undo.FULL: ["remove"], Undo.CHECKPOINT: checkpoints}.get(self.undo, [])
        for name in ("add", "sample", *needed):
            if not callable(getattr(self, name)):
                raise OutriderError(f"A host with {self.undo.name} undo needs the callback {name}.")


class Step(NamedTuple):
    tokens: list[int]  # the accepted guesses, and then one more; never empty
    drafted: int
    replay: bool  # whether the pass began by reading again what a restored checkpoint had lost


@dataclass
class _Draft:
    plan: Plan
    started: float
    drafted: float
    accepted: int | None = None  # None until the host has said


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
        loader = Loader(Runtime(optional_number("threads", threads, 1, 1024)), offline)
        self._target, active = _active(target, loader)
        self._chosen = active.choose(drafters)
        self._drafters = [drafter for drafter, _ in self._chosen]
        self._clock = clock
        self._text: Text | None = None
        self.reset()

    @property
    def drafters(self) -> dict[str, str]:
        """The name of each active drafter, and why it is there."""
        return {drafter.name: reason for drafter, reason in self._chosen}

    @property
    def running(self) -> bool:
        """Whether a sequence has begun."""
        return self._text is not None

    @property
    def stats(self) -> Metrics:
        """The sums since the last `reset`."""
        return self._metrics + Metrics()

    def forget(self) -> None:
        """End the sequence, and forget all text."""
        if self._text:
            release_text(self._drafters, self._text)
        self._text = None
        for drafter in self._drafters:
            drafter.forget()

    def reset(self) -> None:
        """Forget the timings and statistics too."""
        self.forget()
        self._planner = Planner(self._target.vocab_size, self._clock, self._fixed, trees=False)
        self._metrics = Metrics()
        self._draft: _Draft | None = None
        self._host: tuple[Callbacks, Rewinder] | None = None

    def begin(self, prompt: Sequence[int], callbacks: Callbacks | None = None) -> None:
        """Start a sequence, which ends the one before. With callbacks, the host must be empty."""
        if not (tokens := self._checked("The prompt", prompt)):
            raise OutriderError("The prompt is empty. Give the model something to continue.")
        if self._text:
            release_text(self._drafters, self._text)
            remember_answer(self._drafters, self._text)
        self._text, self._draft, self._host = Text(tokens, len(tokens)), None, None
        self._asking = cast(list[Guesser], list(self._drafters))
        if callbacks:
            self._host = callbacks, Rewinder(cast(Memory, callbacks), callbacks.undo, self._clock)
        self._metrics.requests += 1
        self._metrics.prompt_tokens += len(tokens)

    def draft(self, tokens: Sequence[int], limit: int = MOST_GUESSES) -> list[int]:
        """Guess at most `limit` tokens to follow `tokens`, which are the prompt and all since."""
        text, limit = self._running(driven=False), whole_number("limit", limit, 0)
        if self._draft and self._draft.accepted is None:
            if self._draft.plan.size > 1:
                raise OutriderError("The last draft is still open. Call accept, even with 0.")
            self.accept(0)
        new = self._checked("tokens", tokens[len(text.tokens) :])
        rows = (
            self._draft.plan.tree.rows[1 : 1 + (self._draft.accepted or 0)] if self._draft else []
        )
        if list(tokens[: len(text.tokens)]) != text.tokens or new[: len(rows)] != [
            node.token for node in rows
        ]:
            raise OutriderError(
                "tokens must go on from the earlier ones and the accepted guesses. "
                "For another sequence, call begin."
            )
        self._extend(text, new)
        return self._guess(text, limit)

    def accept(self, count: int) -> None:
        """Say how many of the last draft's guesses were right. Call it as soon as that is known."""
        text = self._running(driven=False)
        if self._draft is None or self._draft.accepted is not None:
            raise OutriderError("There is no open draft to accept. Call draft first.")
        most = self._draft.plan.size - 1
        self._close(
            text, whole_number(f"The count accepted of {most} drafted", count, 0, most), UndoCost()
        )

    def step(self, limit: int = MOST_GUESSES) -> Step:
        """Draft at most `limit` guesses, have the host check them, and take back the wrong ones."""
        text, limit = self._running(driven=True), whole_number("limit", limit, 0)
        assert self._host is not None
        (host, rewinder), self._host = self._host, None  # if the host fails, its state is unknown
        start = len(rewinder.held)
        unread = text.tokens[start:]
        may_guess = host.undo is not Undo.NONE and start > 0 and len(unread) <= LONGEST_REPLAY
        guesses = self._guess(text, limit if may_guess else 0)
        try:
            rewinder.read(unread + guesses, guessing=bool(guesses))
            for position, token in enumerate(unread + guesses, start):
                host.add(token, position, position >= len(text.tokens) - 1)
            tokens = self._checked("What sample returns", host.sample(list(guesses)))
            if not tokens or tokens[:-1] != guesses[: len(tokens) - 1]:
                raise OutriderError(
                    f"sample must return some first guesses of {guesses} and one more token, "
                    f"not {tokens}."
                )
            rewinder.keep(len(text.tokens) + len(tokens) - 1)
        finally:
            cost = rewinder.settle()
        self._close(text, len(tokens) - 1, cost)
        self._extend(text, tokens)
        self._host = host, rewinder
        return Step(tokens, len(guesses), cost.replayed > 0)

    def _running(self, driven: bool) -> Text:
        if self._text is None:
            raise OutriderError("No sequence has begun. Call begin first.")
        if driven and not self._host:
            raise OutriderError("step needs a host in a known state. Call begin with callbacks.")
        if self._host and not driven:
            raise OutriderError("This sequence was begun with callbacks. Call step.")
        return self._text

    def _guess(self, text: Text, limit: int) -> list[int]:
        started, plan = self._clock(), Plan(text, self._asking, limit + 1)
        self._planner.grow([plan], beside_prefill=False, draining=False)
        self._draft = _Draft(plan, started, self._clock())
        return [node.token for node in plan.tree.rows[1:]]

    def _close(self, text: Text, accepted: int, undo: UndoCost) -> None:
        draft, metrics, now = cast(_Draft, self._draft), self._metrics, self._clock()
        draft.accepted = accepted
        count_step(metrics, draft.plan, draft.plan.tree.rows[1 : 1 + accepted])
        count_undo(metrics, undo)
        metrics.output_tokens += accepted + 1
        metrics.decoded_tokens += accepted + 1
        if len(text.tokens) == text.prompt_length:  # the host was reading the prompt too
            metrics.seconds_to_first_token += now - draft.started
            metrics.steps -= draft.plan.size == 1
            metrics.decoded_tokens -= draft.plan.size == 1
            return
        checking, whole = now - draft.drafted, now - draft.started
        self._planner.record(Timing(1, draft.plan.size, accepted + 1, checking, whole, undo))
        metrics.decode_seconds += whole
        metrics.checking_seconds += checking
        metrics.drafting_seconds += whole - checking
        if self._planner.costs.has_timed(1):
            metrics.plain_seconds += (accepted + 1) * self._planner.costs.seconds(1)

    def _extend(self, text: Text, new: list[int]) -> None:
        """Let the planner walk the last tree along the tokens that came, checked or not."""
        if self._draft and new:
            following = iter(new)
            for node, token in walk(self._draft.plan.tree, lambda _: next(following, -1)):
                if token >= 0:
                    self._planner.learn(node, token)
        text.tokens += new

    def _checked(self, name: str, tokens: Sequence[int]) -> list[int]:
        return token_ids(name, tokens, self._target.name, self._target.vocab_size)


def _active(source: Model | Source | None, loader: Loader) -> tuple[Target, ActiveDrafters]:
    if source is None:
        target = Target("the host's model", 1 << 24, None, loader.load)
        return target, ActiveDrafters(
            target, lambda: Draft(None, "no target was named to find a draft for")
        )
    model = source if isinstance(source, Model) else Model(source)
    checkpoint = Checkpoint.find(model, loader.offline)
    tokenizer = ChatTokenizer.load(model, checkpoint, loader.offline)
    size = max(tokenizer.size, checkpoint.config.text_model().count("vocab_size", tokenizer.size))
    target = Target(checkpoint.short_name, size, tokenizer, loader.load)
    return target, ActiveDrafters(
        target, lambda: automatic_draft(checkpoint, tokenizer, model, loader.offline, None)
    )

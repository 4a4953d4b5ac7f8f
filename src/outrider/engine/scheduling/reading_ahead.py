"""Reading prompts into the prefix cache before they are sent, while no request is running.

The cache changes no bit of an answer, so a prompt that never comes costs only idle time.
"""

import dataclasses
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from outrider.cache.budget import Block, Budget
from outrider.cache.ends import ANYWHERE
from outrider.cache.kinds import PAGE_SLOTS
from outrider.drafters.protocol import Drafter
from outrider.engine.answer.results import Chunk, Result
from outrider.engine.scheduling.images import ENCODER_POLL
from outrider.engine.scheduling.prompted import PromptedSequence
from outrider.errors import first_line
from outrider.image_tokens import has_images, without_vectors
from outrider.runners.protocol import ModelRunner
from outrider.speculation.batch import Batch, Plan, dropped_if_it_fails
from outrider.speculation.drafter import ReadsPrompt, Text, ability_of, backlog_of
from outrider.speculation.planner.planner import Planner
from outrider.speculation.step import step
from outrider.tokens import shared_length

log = logging.getLogger("outrider")

MOST_OF_A_CLIENT, _MOST = 4, 32  # prompts that wait; the oldest is dropped
_LONGEST_CHUNK = 7  # plain passes; a request that arrives waits for the chunk to end
_FEWEST_ROWS, _USUAL_ROWS, _MOST_ROWS = 4, 16, 64
_DRAFTERS_BACKLOG = range(64, 257)  # tokens, at which a drafter catches up with the target
_CHANGING_END = 64  # tokens of a prompt that may differ in a later one of its conversation
_GRACE = 0.03  # seconds before a next turn is read, as a program may send its own at once
_MOST_UNUSED = 3  # next turns in a row, after which a client's are no longer read
_CLIENTS = 1024  # for which that is counted


class ExpectedPrompt(PromptedSequence):
    """Its `text` is as much as has been read, so that drafters can follow in small steps."""

    def __init__(self, text: Text, drafters: list[Drafter]) -> None:
        super().__init__(text, drafters, time.perf_counter())
        self.tokens = text.tokens  # of which all but the last are read
        self.draft = range(0)  # the tokens of a last message that may still be being typed
        self.since = 0  # the budget's clock when it was made

    def pick(self, output: Any) -> int:
        raise AssertionError("It is never answered.")

    def end(self) -> None:
        result = Result("", [], "length", self.text.seed, None, self.metrics)
        self.mailbox.end(Chunk([], "length"), result, None)


@dataclass(eq=False)
class _NextTurn:
    """It is rendered only once the engine is idle."""

    salt: Hashable
    make: Callable[[], ExpectedPrompt | None]
    since: int
    due: float


@dataclass(eq=False)
class _Expectation:
    """What was last expected of a conversation. The tokens in `span` were read ahead."""

    salt: Hashable
    tokens: list[int]
    span: range = range(0)
    leftovers: list[Block] = field(default_factory=list)  # that were cached for a draft's end

    def __post_init__(self) -> None:
        if has_images(self.tokens):
            self.tokens = list(without_vectors(self.tokens))


def _replaces(newer: list[int], older: list[int]) -> bool:
    """Tell whether a prompt goes on from an older one, or changes only its end.

    Only whole pages count, so that the outcome tells no more of a text than the cache does.
    """
    pages = max(len(older) - _CHANGING_END, len(older) // 2) // PAGE_SLOTS
    return shared_length(newer, older) >= max(1, pages) * PAGE_SLOTS


def _is_redrafted(older: _Expectation, prompt: ExpectedPrompt) -> bool:
    """A prompt that is too short to tell counts as an earlier draft. It is soon read again."""
    return len(older.tokens) <= _CHANGING_END or _replaces(prompt.tokens, older.tokens)


def _uncache_unless_held(blocks: list[Block]) -> list[Block]:
    """Keep a draft from leaving a page at each pause in its typing. Return the held blocks."""
    for block in blocks:
        if not block.holders:
            block.uncache()
    return [block for block in blocks if block.holders]


class ReadingAhead:
    """Only the worker's thread calls it. The newest prompt is read first."""

    def __init__(self, target: ModelRunner, planner: Planner, budget: Budget) -> None:
        self.tokens_read = 0
        self._target, self._planner, self._budget = target, planner, budget
        self._waiting: list[ExpectedPrompt | _NextTurn] = []
        self._expectations: deque[_Expectation] = deque(maxlen=_MOST)
        self._unused: OrderedDict[Hashable, int] = OrderedDict()  # next turns in a row, by salt
        self._rows = _USUAL_ROWS
        self.current: ExpectedPrompt | None = None  # the one that has a state

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, prompt: ExpectedPrompt) -> None:
        prompt.since = self._budget.clock
        self.give_way_to(prompt.salt, prompt.tokens)
        self._queue(prompt)

    def add_next_turn(self, salt: Hashable, make: Callable[[], ExpectedPrompt | None]) -> None:
        self._queue(_NextTurn(salt, make, self._budget.clock, time.perf_counter() + _GRACE))

    def give_way_to(self, salt: Hashable, tokens: list[int]) -> None:
        """Hand what has been read to the cache, and drop the older prompts of this conversation."""
        self._pause()
        for each in list(self._waiting):
            known = each.tokens if isinstance(each, ExpectedPrompt) else None
            if each.salt == salt and known and _replaces(tokens, known):
                self._end(each)

    def used_by(self, salt: Hashable, tokens: list[int], cached: int) -> int:
        """Count the tokens of a request's cached prefix that were read ahead."""
        used = set[int]()
        for each in [each for each in self._expectations if each.salt == salt]:
            shared = shared_length(each.tokens, tokens)
            if shared >= len(each.tokens) - 1:
                self._unused.pop(salt, None)
            end = min(cached, shared, each.span.stop)
            if end > each.span.start:
                each.leftovers = []  # some are a request's now
            used.update(range(each.span.start, end))
            each.span = range(max(each.span.start, end), each.span.stop)  # none counts twice
        return len(used)

    def drop_all(self) -> None:
        for each in list(self._waiting):
            self._end(each)
        self._expectations.clear()
        self._unused.clear()

    def drop_cancelled(self) -> None:
        for each in list(self._waiting):
            if isinstance(each, ExpectedPrompt) and each.mailbox.cancelled:
                self._end(each)

    def step(self) -> None:
        """Do one short piece of work. Whatever goes wrong, the real request will meet it too."""
        newest = self._waiting[-1]
        try:
            with self._budget.sparing(newest.since):
                if isinstance(newest, _NextTurn):
                    self._render(newest)
                elif not self._read(newest):
                    self._end(newest)
        except Exception as error:
            log.debug("A prompt could not be read ahead: %s.", first_line(error))
            self._pause(share=False)
            self._end(newest)

    def _queue(self, prompt: ExpectedPrompt | _NextTurn) -> None:
        self._pause()
        self._waiting.append(prompt)
        own = [each for each in self._waiting if each.salt == prompt.salt]
        for each in (*own[:-MOST_OF_A_CLIENT], *self._waiting[:-_MOST]):
            self._end(each)

    def _render(self, turn: _NextTurn) -> None:
        if time.perf_counter() < turn.due:
            return time.sleep(0.001)
        prompt = turn.make()
        self._waiting.remove(turn)
        later = (each.tokens for each in self._expectations if each.salt == turn.salt)
        if not prompt or any(
            shared_length(t, prompt.tokens) >= len(prompt.tokens) - 1 for t in later
        ):
            return
        prompt.since = turn.since
        unused = self._unused[turn.salt] = self._unused.pop(turn.salt, 0) + 1
        if len(self._unused) > _CLIENTS:
            self._unused.popitem(last=False)
        if unused <= _MOST_UNUSED:
            self._waiting.append(prompt)
        else:  # it is only noted, to see when this client does go on
            self._expectations.append(_Expectation(turn.salt, prompt.tokens))

    def _read(self, prompt: ExpectedPrompt) -> bool:
        """Let the target or a drafter read a little. Return False once there is no more to do."""
        if self.current is not prompt:
            self._open(prompt)
        assert prompt.state is not None
        stop = len(prompt.tokens) - 1
        if self._catch_up(prompt, is_last=prompt.read == stop):
            return True
        ahead = (point for point in prompt.resume_points if point > prompt.read)
        rows = self._rows
        if prompt.ends is not ANYWHERE and not self._target.resumes_anywhere:
            rows = max(rows, PAGE_SLOTS)  # as it could not be paused inside a page
        if (encoded := prompt.images.readable(prompt.read, stop)) == prompt.read < stop:
            time.sleep(ENCODER_POLL)
            return True
        end = min(stop, encoded, (prompt.read // rows + 1) * rows, *ahead)
        if (end := prompt.images.chunk_end(prompt.read, end)) > stop:  # it ends inside an image
            return False
        count = end - prompt.read
        if not count or not prompt.state.reserve(count, count, count):
            return False
        plan = Plan(prompt, prompt.state, 0, prompt.tokens[prompt.read : end])
        step(batch := Batch([plan]), self._planner, self._target)
        prompt.text.tokens += prompt.tokens[len(prompt.text.tokens) : end + 1]
        prompt.mailbox.tokens_read, self.tokens_read = end, self.tokens_read + count
        self._expectations[-1].span = range(self._expectations[-1].span.start, end)
        if end in prompt.resume_points:
            with self._noting_leftovers(prompt):
                prompt.state.share()
        if count == self._rows:
            self._fit_rows(batch)
        return True

    def _fit_rows(self, batch: Batch) -> None:
        if plain := self._planner.pass_seconds(1, batch.context):
            passes = (batch.ended - batch.started) / plain
            if passes > _LONGEST_CHUNK:
                self._rows = max(_FEWEST_ROWS, self._rows // 2)
            elif 2 * passes < _LONGEST_CHUNK:
                self._rows = min(_MOST_ROWS, self._rows * 2)

    def _catch_up(self, prompt: ExpectedPrompt, is_last: bool) -> bool:
        """Let one drafter read what the target has. Return whether any did."""
        assert prompt.state is not None
        for drafter in prompt.drafters:
            with dropped_if_it_fails(drafter, [Plan(prompt, prompt.state, 0)]):
                backlog = backlog_of(drafter, prompt.text)
                is_due = backlog in _DRAFTERS_BACKLOG or (
                    is_last and 0 < backlog < _DRAFTERS_BACKLOG.start
                )
                if is_due and (reader := ability_of(drafter, ReadsPrompt)):
                    reader.catch_up(prompt.text)
                    if backlog_of(drafter, prompt.text) >= backlog:  # it has no room
                        prompt.drafters = [each for each in prompt.drafters if each is not drafter]
                    return True
        return False

    def _open(self, prompt: ExpectedPrompt) -> None:
        self._pause()
        self.current = prompt
        prompt.open(self._target, prompt.tokens[:-1], len(prompt.tokens) - 1)
        if not prompt.mailbox.tokens_read:
            prompt.metrics.cached_tokens = prompt.read
        start = prompt.mailbox.tokens_read = prompt.read
        known = prompt.tokens[: start + 1]
        prompt.text = dataclasses.replace(prompt.text, tokens=known, prompt_length=len(known))
        leftovers: list[Block] = []
        for each in list(self._expectations):
            if each.salt == prompt.salt and _is_redrafted(each, prompt):
                self._expectations.remove(each)
                leftovers += _uncache_unless_held(each.leftovers)
                start = (
                    min(start, each.span.start) if each.span and each.span.stop >= start else start
                )
        self._expectations.append(
            _Expectation(prompt.salt, prompt.tokens, range(start, prompt.read), leftovers)
        )

    def _pause(self, share: bool = True) -> None:
        prompt, self.current = self.current, None
        if prompt:
            with self._budget.sparing(prompt.since), self._noting_leftovers(prompt):
                prompt.release(share)

    def _noting_leftovers(self, prompt: ExpectedPrompt) -> AbstractContextManager[None]:
        """What is cached inside a draft's page, or after its text, is of no use once it changes."""
        read, draft = prompt.read, prompt.draft
        is_passing = (
            draft.stop and read >= draft.start and (read % PAGE_SLOTS or read >= draft.stop)
        )
        leftovers = self._expectations[-1].leftovers if is_passing and self._expectations else []
        return self._budget.noting_cached(leftovers)

    def _end(self, prompt: ExpectedPrompt | _NextTurn) -> None:
        if prompt is self.current:
            self._pause()
        if prompt in self._waiting:
            self._waiting.remove(prompt)
            if isinstance(prompt, ExpectedPrompt):
                prompt.end()

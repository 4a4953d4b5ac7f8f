"""Reading prompts into the prefix cache before they are sent, while no request is running.

The cache changes no bit of an answer, so a prompt that never comes costs only idle time.
"""

import dataclasses
import logging
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from outrider.cache.budget import Budget
from outrider.cache.ends import ANYWHERE
from outrider.cache.kinds import PAGE_SLOTS
from outrider.drafters.protocol import Drafter
from outrider.engine.answer.results import Chunk, Result
from outrider.engine.scheduling.expectations import Expectations, replaces
from outrider.engine.scheduling.images import ENCODER_POLL
from outrider.engine.scheduling.prompted import PromptedSequence
from outrider.errors import first_line
from outrider.runners.protocol import ModelRunner
from outrider.speculation.batch import Batch, Plan, dropped_if_it_fails
from outrider.speculation.drafter import ReadsPrompt, Text, ability_of, backlog_of
from outrider.speculation.planner.planner import Planner
from outrider.speculation.step import step

log = logging.getLogger("outrider")

MOST_OF_A_CLIENT, _MOST = 4, 32  # prompts that wait; the oldest is dropped
_LONGEST_CHUNK = 7  # plain passes; a request that arrives waits for the chunk to end
_FEWEST_ROWS, _USUAL_ROWS, _MOST_ROWS = 4, 16, 64
_DRAFTERS_BACKLOG = range(64, 257)  # tokens, at which a drafter catches up with the target
_GRACE = 0.03  # seconds before a next turn is read, as a program may send its own at once


class ExpectedPrompt(PromptedSequence):
    """Its `text` is as much as has been read, so that drafters can follow in small steps."""

    def __init__(self, text: Text, drafters: list[Drafter]) -> None:
        super().__init__(text, drafters, time.perf_counter())
        self.tokens = text.tokens  # of which all but the last are read
        self.being_typed = range(0)  # the tokens of a last message that may still be being typed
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


class ReadingAhead:
    """Only the worker's thread calls it. The newest prompt is read first."""

    def __init__(self, target: ModelRunner, planner: Planner, budget: Budget) -> None:
        self.tokens_read = 0
        self._target, self._planner, self._budget = target, planner, budget
        self._waiting: list[ExpectedPrompt | _NextTurn] = []
        self.expectations = Expectations()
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
            if each.salt == salt and known and replaces(tokens, known):
                self._end(each)

    def drop_all(self) -> None:
        for each in list(self._waiting):
            self._end(each)
        self.expectations = Expectations()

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
        if prompt and self.expectations.wants_next_turn(turn.salt, prompt.tokens):
            prompt.since = turn.since
            self._waiting.append(prompt)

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
        expected = self.expectations.newest
        expected.span = range(expected.span.start, end)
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
        prompt.mailbox.tokens_read = prompt.read
        known = prompt.tokens[: prompt.read + 1]
        prompt.text = dataclasses.replace(prompt.text, tokens=known, prompt_length=len(known))
        self.expectations.begin(prompt.salt, prompt.tokens, prompt.read)

    def _pause(self, share: bool = True) -> None:
        prompt, self.current = self.current, None
        if prompt:
            with self._budget.sparing(prompt.since), self._noting_leftovers(prompt):
                prompt.release(share)

    def _noting_leftovers(self, prompt: ExpectedPrompt) -> AbstractContextManager[None]:
        """Note the blocks that are cached in here, if further typing will make them useless.

        That is so for a partly filled page of the message, and for all that follows the message.
        """
        read, typed = prompt.read, prompt.being_typed
        is_inside_page = read % PAGE_SLOTS
        will_change = typed.stop and read >= typed.start and (is_inside_page or read >= typed.stop)
        return self._budget.noting_cached(self.expectations.newest.leftovers if will_change else [])

    def _end(self, prompt: ExpectedPrompt | _NextTurn) -> None:
        if prompt is self.current:
            self._pause()
        if prompt in self._waiting:
            self._waiting.remove(prompt)
            if isinstance(prompt, ExpectedPrompt):
                prompt.end()

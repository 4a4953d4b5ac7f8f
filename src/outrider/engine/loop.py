"""The one loop. Plain decoding, speculation, prefill and batches are all this step."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from outrider.engine.request import Request
from outrider.engine.results import Chunk
from outrider.errors import OutriderError
from outrider.runners.protocol import Feed, ModelRunner, State
from outrider.sampling.logits import Logits
from outrider.speculation.batch import Plan
from outrider.speculation.counting import count_undo
from outrider.speculation.drafter import Guesser
from outrider.speculation.planner.expansion import Clock
from outrider.speculation.planner.planner import Planner, Timing
from outrider.speculation.undo import LONGEST_REPLAY, UndoCost


class _Turn(NamedTuple):
    """A request's rows in a step: a chunk of its prompt, then a tree if that ends the prompt."""

    request: Request
    state: State
    chunk: list[int]
    plan: Plan | None

    def feed(self) -> Feed:
        tokens, parents = self.plan.rows() if self.plan else ([], [])
        first = len(self.chunk)
        parents = [*range(-1, first - 1), *(first + parent for parent in parents)]
        return Feed(self.state, self.chunk + tokens, parents, len(tokens))


class Loop:
    def __init__(
        self, target: ModelRunner, planner: Planner, clock: Clock, prefill_chunk: int
    ) -> None:
        self._target = target
        self._planner = planner
        self._clock = clock
        self._prefill_chunk = prefill_chunk

    def step(
        self, requests: Sequence[Request], draining: bool
    ) -> dict[Request, Chunk | OutriderError]:
        """Run one pass for these requests, each of which has room for its unread tokens."""
        started = self._clock()
        turns = self._turns(requests)
        plans = [t.plan for t in turns if t.plan and t.request.written and not t.chunk]
        only_decoding = len(plans) == len(turns)
        self._planner.grow(plans, beside_prefill=not only_decoding, draining=draining)
        for turn in turns:
            if turn.plan and turn.plan.size > 1 and not turn.state.reserve(turn.plan.size):
                turn.plan.keep_only_root()  # no memory for guesses

        drafted = self._clock()
        outcomes: dict[Request, Chunk | OutriderError] = {}
        tokens, undo = 0, UndoCost()
        scores = self._target.forward([turn.feed() for turn in turns])
        for turn, logits in zip(turns, scores, strict=True):
            try:
                tokens += self._commit(turn, logits, undo)
            except OutriderError as error:
                outcomes[turn.request] = error

        now, costs = self._clock(), self._planner.costs
        if only_decoding:
            rows = sum(plan.size for plan in plans)
            self._planner.record(
                Timing(len(plans), rows, tokens, now - drafted, now - started, undo)
            )
        else:
            costs.record_prefill(sum(len(turn.chunk) for turn in turns), now - drafted)
        plain = costs.seconds(len(plans)) if costs.has_timed(len(plans)) else 0.0
        for turn in turns:
            turn.request.ran_alone &= len(turns) == 1
            if turn.plan and turn.request not in outcomes:
                outcomes[turn.request] = turn.request.take_chunk(started, drafted, now, plain)
        return outcomes

    def _commit(self, turn: _Turn, logits: Logits, undo: UndoCost) -> int:
        """Keep the rows that came true, let everyone learn from them, and count the new tokens."""
        request, state, chunk, plan = turn
        path = request.advance(plan, logits) if plan else []
        rows = [len(chunk) + cast(int, node.row) for node, _ in path]
        if cost := state.commit([*range(len(chunk)), *rows]):
            undo += cost
            count_undo(request.metrics, cost)
        if chunk:
            state.share()
        for node, token in path:
            self._planner.learn(node, token)
        if plan:
            plan.show(logits)
        return len(path)

    def _turns(self, requests: Sequence[Request]) -> list[_Turn]:
        """Give every decoding request its root, and share one chunk's rows among the prompts."""
        turns, spare = [], self._prefill_chunk
        for request in requests:
            assert request.state is not None
            read, tokens = len(request.state.tokens), request.text.tokens
            chunk = tokens[read : min(read + spare, len(tokens) - 1)]
            spare -= len(chunk)
            plan = None
            if read + len(chunk) == len(tokens) - 1:
                room = min(request.room, request.state.longest - len(tokens) + 1)
                room = room if request.state.owed < LONGEST_REPLAY else 1
                plan = Plan(request.text, cast(list[Guesser], request.asking), room)
            if chunk or plan:
                turns.append(_Turn(request, request.state, chunk, plan))
        return turns

"""The one loop. Plain decoding, speculation, prefill and batches are all this step."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from outrider.backends.protocol import Backend, Feed, State
from outrider.decoding.drafter import Guesser
from outrider.decoding.planner import Clock, Plan, Planner
from outrider.engine.request import Request
from outrider.engine.results import Chunk
from outrider.errors import OutriderError


class _Turn(NamedTuple):
    """A request's rows in a step: a chunk of its prompt, then a tree if that ends the prompt."""

    request: Request
    state: State
    chunk: list[int]
    plan: Plan | None

    def feed(self) -> Feed:
        rows, first = self.plan.tree.rows if self.plan else [], len(self.chunk)
        parents = [first + (cast(int, node.parent.row) if node.parent else -1) for node in rows]
        tokens = self.chunk + [node.token for node in rows]
        return Feed(self.state, tokens, [*range(-1, first - 1), *parents], len(rows))


class Loop:
    def __init__(self, target: Backend, planner: Planner, clock: Clock, prefill_chunk: int) -> None:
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
            if turn.plan and not turn.state.reserve(len(turn.chunk) + len(turn.plan.tree.rows)):
                turn.plan.tree.select(set())  # no memory for guesses

        drafted = self._clock()
        outcomes: dict[Request, Chunk | OutriderError] = {}
        tokens = 0
        for turn, logits in zip(turns, self._target.score([t.feed() for t in turns]), strict=True):
            try:
                path = turn.request.advance(turn.plan.tree, logits) if turn.plan else []
            except OutriderError as error:
                outcomes[turn.request], path = error, []
            rows = [len(turn.chunk) + cast(int, node.row) for node, _ in path]
            turn.state.commit([*range(len(turn.chunk)), *rows])
            if turn.chunk:
                turn.state.share()
            for node, token in path:
                self._planner.learn(node, token)
            tokens += len(path)

        now, costs = self._clock(), self._planner.costs
        if only_decoding:
            size = sum(len(plan.tree.rows) for plan in plans)
            self._planner.record(len(plans), size, tokens, now - drafted, now - started)
        else:
            costs.record_prefill(sum(len(turn.chunk) for turn in turns), now - drafted)
        plain = costs.seconds(len(plans)) if costs.has_timed(len(plans)) else 0.0
        for turn in turns:
            if turn.plan and turn.request not in outcomes:
                outcomes[turn.request] = turn.request.take_chunk(now, plain)
        return outcomes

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
                plan = Plan(request.text, cast(list[Guesser], request.asking), request.room)
            if chunk or plan:
                turns.append(_Turn(request, request.state, chunk, plan))
        return turns

"""Calling a drafter: timing the call, and adding its answers to the trees."""

import heapq
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from outrider.errors import real_number, whole_number
from outrider.speculation.batch import Plan
from outrider.speculation.drafter import (
    Ask,
    Guess,
    Guesser,
    ReadsPrompt,
    Subtree,
    ability_of,
    backlog_of,
)
from outrider.speculation.planner.calibration import Calibration
from outrider.speculation.planner.constants import MOST_CHILDREN, SHORT_BACKLOG
from outrider.speculation.planner.costs import Clock
from outrider.speculation.planner.gain import DrafterStatistics
from outrider.speculation.planner.selection import Selection
from outrider.speculation.tree import Node

Leaf = tuple[Plan, Node]  # a node to expand
PendingChildren = list[tuple[Node, Iterable[Guess]]]  # guesses, each with its offered children


class Call(NamedTuple):
    drafter: Guesser
    statistics: DrafterStatistics
    leaves: list[Leaf]  # parents before their children
    thresholds: dict[Plan, float]


class Caller:
    def __init__(
        self, vocab_size: int, clock: Clock, calibration: Calibration, branching: bool
    ) -> None:
        self._vocab_size, self._clock = vocab_size, clock
        self._calibration, self._branching = calibration, branching
        self.seconds = 0.0  # of all calls so far

    def call(self, call: Call, selection: Selection) -> None:
        began = self._clock()
        rows = len(call.leaves) + self._catch_up(call)
        known = {plan: len(plan.tree.guesses) for plan, _ in call.leaves}
        start = self._clock()
        answers = call.drafter.guess_many([Ask(plan.text, node.path) for plan, node in call.leaves])
        unread: dict[Plan, PendingChildren] = {}
        for (plan, node), answer in zip(call.leaves, answers, strict=True):
            unread.setdefault(plan, []).extend(self._add(call, plan, node, answer))
        answered = self._clock()
        call.statistics.costs.record(rows, answered - start)
        # Subtrees are timed apart: each of their nodes is read only if it repays its own time.
        if nodes := sum(self._descend(call, *pair, selection) for pair in unread.items()):
            call.statistics.subtree_node.record((self._clock() - answered) / nodes)
        for plan, count in known.items() if call.drafter.drafts_blocks else ():
            _note_block(call, plan, plan.tree.guesses[count:], selection)
        self.seconds += self._clock() - began

    def _catch_up(self, call: Call) -> int:
        """Do what is paid only once outside the call's timing, and return the backlog left."""
        left = 0
        for text in dict.fromkeys(plan.text for plan, _ in call.leaves):
            call.drafter.sequence_state(text)
            backlog = backlog_of(call.drafter, text)
            if backlog > SHORT_BACKLOG and (reader := ability_of(call.drafter, ReadsPrompt)):
                start = self._clock()
                reader.catch_up(text)
                call.statistics.backlog_token.record((self._clock() - start) / backlog)
            else:
                left += backlog
        return left

    def _descend(
        self, call: Call, plan: Plan, offered: PendingChildren, selection: Selection
    ) -> int:
        """Read subtrees, likeliest first, while their guesses could get rows. Count the nodes."""
        queue: list[tuple[float, int, Node, Iterable[Guess]]] = []
        arrival, deepest, expanded = itertools.count(), min(plan.room - 1, selection.most), 0
        timing = call.statistics.subtree_node
        node_price = selection.rate * timing.seconds if timing.trusted else 0.0
        while expanded < selection.most:
            for node, children in offered:
                heapq.heappush(queue, (-node.reach, next(arrival), node, children))
            if not queue:
                break
            _, _, node, children = heapq.heappop(queue)
            threshold = max(call.thresholds[plan], selection.row_price(expanded + 1))
            if node.reach <= threshold + node_price:
                break
            offered = []
            if len(node.path) < deepest and call.drafter.name not in node.asked:
                offered = self._add(call, plan, node, children)
                expanded += 1
        return expanded

    def _add(self, call: Call, plan: Plan, node: Node, answer: Iterable[Guess]) -> PendingChildren:
        name, grammar = call.drafter.name, plan.text.grammar
        given = [(self._checked(guess), guess) for guess in itertools.islice(answer, MOST_CHILDREN)]
        if given and grammar:  # what it forbids never costs a row
            allowed = grammar.allowed(node.path)
            given = [pair for pair in given if allowed[pair[0].token]]
        node.asked.append(name)
        unread: PendingChildren = []
        for (token, confidence, source), guess in given:
            child = plan.tree.child(node, token)
            child.votes[name], child.sources[name] = confidence, source
            if isinstance(guess, Subtree) and guess.children:
                unread.append((child, guess.children))
        if given:
            self._calibration.assess(node, plan.sequence.corrections)
        call.statistics.note_answer(max((g.confidence for g, _ in given), default=None))
        return unread if self._branching else sorted(unread, key=lambda pair: pair[0].reach)[-1:]

    def _checked(self, given: Guess) -> Guess:
        token, confidence, source = Guess(*given)
        if type(token) is not int or not 0 <= token < self._vocab_size:
            token = whole_number("A guess", token, 0, self._vocab_size - 1)
        if type(confidence) is not float or not 0 <= confidence <= 1:
            confidence = real_number("A confidence", confidence, 0, 1)
        return Guess(token, confidence, str(source))


def _note_block(call: Call, plan: Plan, added: list[Node], selection: Selection) -> None:
    reaches = sorted((node.reach for node in added), reverse=True)[: selection.most]
    gains = [
        max(0.0, reach - max(call.thresholds[plan], selection.row_price(rows)))
        for rows, reach in enumerate(reaches)
    ]
    if any(gains):
        call.statistics.block_gain.add(sum(gains), max(gains))

"""Which drafter is asked, and at which nodes: wherever the expected gain exceeds the time."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from outrider.errors import real_number, whole_number
from outrider.speculation.batch import Plan, dropped_if_it_fails
from outrider.speculation.drafter import Ask, Guess, Guesser
from outrider.speculation.planner.calibration import Chances
from outrider.speculation.planner.gain import Prospects
from outrider.speculation.tree import Node

Clock = Callable[[], float]
Question = tuple[Plan, Node]

_WIDEST = 8  # guesses that one drafter may give after one node
_VARIANT_TRIAL = 8  # steps between tries of a variant that may not be the best
_CAUTION = 0.9  # guesses are chosen for looking good, so they earn somewhat less than expected
_SHORT_BACKLOG = 16  # tokens that a drafter reads along with its asks


class Asker:
    def __init__(self, vocab_size: int, clock: Clock, deepest: int, trees: bool) -> None:
        self._vocab_size = vocab_size
        self._clock = clock
        self._deepest = deepest
        self._trees = trees
        self._steps = 0
        self._chances = Chances()
        self._prospects: defaultdict[str, Prospects] = defaultdict(Prospects)

    def line_up(self, drafters: Iterable[Guesser], rate: float) -> list[Guesser]:
        """Cheap drafters go first, so that a costly one can check their guesses in one pass."""
        return sorted(
            self._best_variants(drafters, rate),
            key=lambda d: self._prospects[d.name].costs.seconds(1),
        )

    def learn(self, node: Node, token: int) -> None:
        if node.children:
            self._chances.learn(node, token)
        for drafter in node.asked:
            right = node.top_guess(drafter) == token
            if self._prospects[drafter].note_outcome(right):
                self._chances.forget(drafter)

    def note_step(self, seconds: float) -> None:
        for prospects in self._prospects.values():
            prospects.note_step(seconds)

    def consult(
        self, drafter: Guesser, plans: Sequence[Plan], bars: Sequence[float], rate: float
    ) -> bool:
        """Let a drafter take one step if that is worth its time, and tell whether it did."""
        served = [(p, bar) for p, bar in zip(plans, bars, strict=True) if drafter in p.drafters]
        at_stake = [plan for plan, _ in served]
        with dropped_if_it_fails(drafter, at_stake):
            questions, retry = self._questions(drafter, served, rate, hopeful=False), False
            if not questions and not any(drafter.name in p.tree.root.asked for p in at_stake):
                questions, retry = self._retry(drafter, served, rate), True
            if not questions:
                return False
            at_stake[:] = dict.fromkeys(plan for plan, _ in questions)
            start = self._clock()
            self._ask(drafter, questions)
            self._prospects[drafter.name].note_ask(retry, self._clock() - start)
        return True

    def _best_variants(self, drafters: Iterable[Guesser], rate: float) -> list[Guesser]:
        """Keep one drafter of each family: the one that pays best, or now and then another."""
        families: defaultdict[int, list[Guesser]] = defaultdict(list)
        for drafter in drafters:
            families[drafter.family or id(drafter)].append(drafter)
        self._steps += 1
        turn, waiting = divmod(self._steps, _VARIANT_TRIAL)
        if not waiting:
            return [family[turn % len(family)] for family in families.values()]
        return [
            max(family, key=lambda d: self._prospects[d.name].merit(rate))
            if family[1:]
            else family[0]
            for family in families.values()
        ]

    def _questions(
        self, drafter: Guesser, served: list[tuple[Plan, float]], rate: float, hopeful: bool
    ) -> list[Question]:
        """Choose the nodes to ask at: the set whose expected gain most exceeds its price."""
        prospects, offers = self._prospects[drafter.name], []
        for plan, bar in served:
            deepest = min(plan.room - 1, self._deepest)
            toll = rate * self._catching_up(drafter, plan, _steps_left(plan))
            for node in (plan.tree.root, *plan.tree.candidates(self._trees)):
                if node.reach > bar and drafter.name not in node.asked and len(node.path) < deepest:
                    # A new guess has to beat the best one there, unless rows are to be filled.
                    rival = max((c.reach for c in node.children.values()), default=0) if rate else 0
                    gain = _CAUTION * prospects.gain(node.reach, max(bar, rival), hopeful)
                    gain -= 0 if drafter.name in plan.tree.root.asked else toll
                    if gain > 0:
                        offers.append((gain, plan, node))
        if not offers:
            return []
        offers.sort(key=lambda offer: -offer[0])

        questions: dict[Question, None] = {}  # in order, with parents before their children
        gains, sizes = itertools.accumulate(gain for gain, _, _ in offers), []
        for _, plan, node in offers:
            questions.update(dict.fromkeys((plan, n) for n in _unasked_line(node, drafter.name)))
            sizes.append(len(questions))
        seconds = prospects.costs.span(1, len(questions))
        surplus, size = max(
            (g - rate * seconds[n - 1], n) for g, n in zip(gains, sizes, strict=True)
        )
        return list(questions)[:size] if surplus > 0 else []

    def _retry(
        self, drafter: Guesser, served: list[tuple[Plan, float]], rate: float
    ) -> list[Question]:
        """Now and then, ask an idle drafter at a root to see whether it has become right."""
        prospects = self._prospects[drafter.name]
        for plan, node in self._questions(drafter, served, rate, hopeful=True)[:1]:
            seconds = prospects.costs.seconds(1) + self._catching_up(drafter, plan)
            if prospects.retry_is_due(seconds):
                return [(plan, node)]
        return []

    def _catching_up(self, drafter: Guesser, plan: Plan, steps: float = 1) -> float:
        """Price a drafter's backlog. Several steps share a long one, but a short one recurs."""
        backlog = drafter.backlog(plan.text)
        seconds = backlog * self._prospects[drafter.name].seconds_per_token
        return min(seconds, max(seconds / steps, 2 * seconds / max(backlog, 1)))

    def _ask(self, drafter: Guesser, questions: list[Question]) -> None:
        prospects, rows = self._prospects[drafter.name], len(questions)
        for text in dict.fromkeys(plan.text for plan, _ in questions):
            if (backlog := drafter.backlog(text)) > _SHORT_BACKLOG:
                start = self._clock()
                drafter.catch_up(text)
                prospects.seconds_per_token = (self._clock() - start) / backlog
            else:
                rows += backlog
        start = self._clock()
        answers = drafter.guess_many([Ask(plan.text, node.path) for plan, node in questions])
        for (plan, node), answer in zip(questions, answers, strict=True):
            guesses = [self._checked(Guess(*guess)) for guess in itertools.islice(answer, _WIDEST)]
            if guesses and plan.text.grammar:  # what it forbids never costs a row
                allowed = plan.text.grammar.allowed(node.path)
                guesses = [guess for guess in guesses if allowed[guess.token]]
            node.asked.append(drafter.name)
            for token, confidence, source in guesses:
                child = plan.tree.child(node, token)
                child.votes[drafter.name], child.sources[drafter.name] = confidence, source
            if guesses:
                self._chances.assess(node)
            chances = (self._chances.of(drafter.name, guess.confidence) for guess in guesses)
            prospects.learn(max(chances, default=0.0))
        prospects.costs.record(rows, self._clock() - start)

    def _checked(self, guess: Guess) -> Guess:
        token = whole_number("A guess", guess.token, 0, self._vocab_size - 1)
        return Guess(token, real_number("A confidence", guess.confidence, 0, 1), str(guess.source))


def _unasked_line(node: Node, drafter: str) -> list[Node]:
    """Return a node after those of its ancestors at which the drafter has not been asked."""
    line = [node]
    while (parent := line[-1].parent) and drafter not in parent.asked:
        line.append(parent)
    return line[::-1]


def _steps_left(plan: Plan) -> float:
    """Estimate the steps that share a one-off cost. Many answers are short, but one tends to go
    on for as long as it already has.
    """
    written = len(plan.text.tokens) - plan.text.prompt_length
    return max(1.0, min(plan.room, 24 + written) / 2)

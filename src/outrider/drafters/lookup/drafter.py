"""`lookup`: guess that text goes on as it did the last time it ended this way."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from outrider.drafters.lookup.memory import EVERYONE, UNSALTED, Memory, Remembered, owner_of
from outrider.drafters.lookup.ngrams import LONGEST_MATCH, Match, NgramIndex
from outrider.drafters.lookup.prediction import Prediction
from outrider.drafters.protocol import Drafter
from outrider.errors import whole_number
from outrider.speculation.drafter import Guess, Subtree, Text

DEFAULT_MEMORY = 1 << 20
MOST_MEMORY = 1 << 24
PREDICTION = "prediction"  # the source of the guesses that it agrees with
_MEMORY = "memory"  # the source of those that only other texts speak for


class _TextIndex:
    """The n-grams of one sequence, and where it stands in its prediction."""

    def __init__(self, text: Text) -> None:
        self.prediction = Prediction(text.prediction) if text.prediction else None
        self._capacity = 0
        self.follow(text)

    def follow(self, text: Text) -> None:
        if len(text.tokens) > self._capacity:
            self._capacity = 2 * len(text.tokens) + 1024
            self.ngrams = NgramIndex(self._capacity, orders=(8, 4, 2, 1))
        if len(text.tokens) > self.ngrams.total:
            self.ngrams.extend(text.tokens[self.ngrams.total :])


class Lookup(Drafter):
    """Matches in the prompt, the output, the request's prediction and a memory of earlier text.

    Args:
        memory: How many tokens of earlier answers and observed text to keep, at 64 bytes each.
            All salts share them. The oldest go first, and 0 keeps none.
    """

    name = "lookup"

    def __init__(self, memory: int = DEFAULT_MEMORY) -> None:
        self.memory = whole_number("lookup's memory", memory, 0, MOST_MEMORY)
        self.earlier_texts = Memory(self.memory)

    def open_sequence(self, text: Text) -> _TextIndex:
        return _TextIndex(text)

    def guess(self, text: Text, path: tuple[int, ...]) -> list[Guess]:
        index: _TextIndex = self.sequence_state(text)
        index.follow(text)
        tail = (*text.tokens[-LONGEST_MATCH:], *path)[-LONGEST_MATCH:]
        matches, predicted = index.ngrams.matches(tail), None
        own = {token for token, _ in matches}
        # A short match says less about another text than about this one.
        earlier = self.earlier_texts.matches(tail, text.salt)
        matches += [Match(token, length - 1) for token, length in earlier]
        if index.prediction and (match := index.prediction.match(tail, committed=not path)):
            matches, predicted = [*matches, match], match.token
        return [
            Subtree(
                token,
                confidence,
                PREDICTION if token == predicted else "" if token in own else _MEMORY,
                self._after(text, (*path, token)),
            )
            for token, confidence in _vote(matches)
        ]

    def observe(self, tokens: Sequence[int]) -> None:
        self._remember(UNSALTED, tokens)

    def observe_privately(self, tokens: Sequence[int], salt: str) -> None:
        self._remember(owner_of(salt), tokens)

    def observe_for_all(self, tokens: Sequence[int]) -> None:
        self._remember(EVERYONE, tokens)

    def is_from_memory(self, source: str) -> bool:
        return source == _MEMORY

    def forget(self) -> None:
        self.earlier_texts.clear()

    def _remember(self, owner: int, tokens: Sequence[int]) -> None:
        if tokens:
            self.earlier_texts.add([Remembered.of(owner, tokens[-self.memory :])])

    def _after(self, text: Text, path: tuple[int, ...]) -> Iterator[Guess]:
        """A generator, so that nothing is searched unless the planner goes this deep."""
        yield from self.guess(text, path)


def _vote(matches: list[Match]) -> list[tuple[int, float]]:
    """Let each match vote for its next token. Longer matches, and more of them, are surer."""
    votes: defaultdict[int, float] = defaultdict(float)
    for token, length in matches:
        votes[token] += length**2
    total = sum(votes.values())
    guesses = []
    for token in sorted(votes, key=votes.__getitem__, reverse=True)[:3]:
        lengths = [length for other, length in matches if other == token]
        evidence = max(lengths) + 0.5 * (len(lengths) - 1)
        guesses.append((token, votes[token] / total * evidence**1.3 / (evidence**1.3 + 3.5)))
    return guesses

"""`lookup`: guess that text goes on as it did the last time it ended this way."""

from collections import defaultdict
from collections.abc import Sequence

from outrider.drafters.lookup.ngrams import BOUNDARY, LONGEST_MATCH, Match, NgramIndex
from outrider.drafters.lookup.prediction import Prediction
from outrider.drafters.protocol import Drafter
from outrider.drafters.salted import Salted
from outrider.errors import whole_number
from outrider.speculation.drafter import Guess, Text

DEFAULT_MEMORY = 1 << 20
MOST_MEMORY = 1 << 24
PREDICTION = "prediction"  # the source of the guesses that it agrees with
_SALTED_MEMORY = 1 << 16


class _Reading:
    """What lookup has indexed of one request."""

    def __init__(self, text: Text) -> None:
        self.capacity = 2 * len(text.tokens) + 1024
        self.index = NgramIndex(self.capacity, orders=(8, 4, 2, 1))
        self.prediction = Prediction(text.prediction) if text.prediction else None


class Lookup(Drafter):
    """Matches in the prompt, the output, the request's prediction and a memory of earlier text.

    Args:
        memory: How many tokens of earlier answers and observed text to keep, at 52 bytes each.
            The oldest go first, and 0 keeps none.
    """

    name = "lookup"

    def __init__(self, memory: int = DEFAULT_MEMORY) -> None:
        self.memory = whole_number("lookup's memory", memory, 0, MOST_MEMORY)
        self._readings: dict[Text, _Reading] = {}
        self._memories = Salted(
            lambda salt: NgramIndex(
                memory if salt is None else min(memory, _SALTED_MEMORY), (8, 4, 2)
            )
        )

    def guess(self, text: Text, path: tuple[int, ...]) -> list[Guess]:
        reading = self._read(text)
        tail = (*text.tokens[-LONGEST_MATCH:], *path)[-LONGEST_MATCH:]
        matches = reading.index.matches(tail)
        if memory := self._memories.get(text.salt):
            # A short match says less about another text than about this one.
            matches += [Match(token, length - 1) for token, length in memory.matches(tail)]
        if reading.prediction and (match := reading.prediction.match(tail, committed=not path)):
            guesses = _vote([*matches, match])
            return [g._replace(source=PREDICTION) if g.token == match.token else g for g in guesses]
        return _vote(matches)

    def release(self, text: Text) -> None:
        self._readings.pop(text, None)

    def observe(self, tokens: Sequence[int]) -> None:
        if self.memory:
            self._memories[None].extend([*tokens[-self.memory :], BOUNDARY])

    def observe_privately(self, tokens: Sequence[int], salt: str) -> None:
        if self.memory:
            self._memories[salt].extend([*tokens, BOUNDARY])

    def forget(self) -> None:
        self._memories.clear()

    def remembered(self) -> list[int]:
        """Return the memory, oldest first, with -1 between one text and the next."""
        memory = self._memories.get(None)
        return memory.tokens()[:-1] if memory else []

    def _read(self, text: Text) -> _Reading:
        reading = self._readings.get(text)
        if reading is None or len(text.tokens) > reading.capacity:
            reading = self._readings[text] = _Reading(text)
        reading.index.extend(text.tokens[reading.index.total :])
        return reading


def _vote(matches: list[Match]) -> list[Guess]:
    """Let each match vote for its next token. Longer matches, and more of them, are surer."""
    votes: defaultdict[int, float] = defaultdict(float)
    for token, length in matches:
        votes[token] += length**2
    total = sum(votes.values())
    guesses = []
    for token in sorted(votes, key=votes.__getitem__, reverse=True)[:3]:
        lengths = [length for other, length in matches if other == token]
        evidence = max(lengths) + 0.5 * (len(lengths) - 1)
        guesses.append(Guess(token, votes[token] / total * evidence**1.3 / (evidence**1.3 + 3.5)))
    return guesses

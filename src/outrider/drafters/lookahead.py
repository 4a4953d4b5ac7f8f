"""`lookahead`: a Jacobi window joins the verify pass, and leaves n-grams in a pool.

The window is a guess at the next positions. Each pass improves every position at once from the
last guess. The tokens that a column takes in turn follow one another in the target's opinion, so
they make an n-gram that may fit somewhere later (Fu et al., arXiv 2402.02057).
"""

import random
from collections import OrderedDict
from collections.abc import Sequence

from outrider.drafters.protocol import Drafter
from outrider.drafters.salted import Salted
from outrider.errors import whole_number
from outrider.sampling.logits import Row
from outrider.speculation.drafter import Guess, Text
from outrider.speculation.planner.extra_rows import ExtraRows

_WINDOW, _OBSERVED = "window", "observed"
_FOLLOWERS = 3  # kept for each context


class NgramPool:
    """The latest followers of each beginning of an n-gram. The least recently fed go first."""

    def __init__(self, size: int, ngram: int) -> None:
        self._size, self._longest = size, ngram - 1
        self._followers: OrderedDict[tuple[int, ...], dict[int, str]] = OrderedDict()

    def add(self, ngram: Sequence[int], source: str) -> None:
        for length in range(1, len(ngram)):
            context, token = tuple(ngram[:length]), ngram[length]
            known = self._followers.pop(context, {})
            known[token] = known.pop(token, source)  # whoever found it first keeps the credit
            self._followers[context] = dict(list(known.items())[-_FOLLOWERS:])
        while len(self._followers) > self._size:
            self._followers.popitem(last=False)

    def after(self, context: Sequence[int]) -> list[Guess]:
        """Guess from the longest end of the context that the pool knows, the newest first."""
        for length in range(min(self._longest, len(context)), 0, -1):
            if known := self._followers.get(tuple(context[-length:])):
                best = length / (length + 3)
                newest = enumerate(reversed(known.items()))
                return [Guess(token, best / 3**age, source) for age, (token, source) in newest]
        return []


class Lookahead(Drafter):
    """Guesses from n-grams that the target makes up on the side, in window * (ngram - 1) rows.

    Args:
        window: The positions that are worked on at once, from 1 to 32.
        ngram: The length of an n-gram, from 2 to 8.
        pool: The most contexts that the pool holds.
    """

    name = "lookahead"

    def __init__(self, *, window: int = 3, ngram: int = 3, pool: int = 65_536) -> None:
        self.window = whole_number("lookahead's window", window, 1, 32)
        self.ngram = whole_number("lookahead's ngram", ngram, 2, 8)
        self.pool = whole_number("lookahead's pool", pool, 1, 1 << 22)
        self._pools = Salted(lambda _: NgramPool(pool, ngram))
        self._for_all = NgramPool(pool, ngram)

    def predict(self, context: Sequence[int]) -> list[int]:
        """Return the pool's best continuation of these tokens: at most ngram - 1 more."""
        tokens = list(context)
        for _ in range(self.ngram - 1):
            tokens += [guess.token for guess in self._after(tokens, None)[:1]]
        return tokens[len(context) :]

    def open_sequence(self, text: Text) -> list[list[int]]:
        """Return the window as (levels, columns), with the oldest level first."""
        drawn = random.Random(len(text.tokens)).choices(text.tokens, k=self.window)
        return [list(map(int, drawn))]  # so that the pool keeps no image

    def guess(self, text: Text, path: tuple[int, ...]) -> list[Guess]:
        return self._after([*text.tokens[-self.ngram :], *path], text.salt)

    def extra_rows(self, text: Text) -> ExtraRows:
        """The oldest level is a chain after the root, and the columns hang from it."""
        tokens = [token for level in self.sequence_state(text) for token in level]
        parents = [*range(-1, self.window - 1), *range(len(tokens) - self.window)]
        return ExtraRows(tokens, parents, _WINDOW)

    def review_extra_rows(self, text: Text, logits: Sequence[Row]) -> None:
        levels = self.sequence_state(text)
        levels.append([row.best(1)[0][0] for row in logits[-self.window :]])
        if len(levels) == self.ngram:
            for column in zip(*levels, strict=True):
                self._pools[text.salt].add(column, _WINDOW)
            del levels[0]

    def observe(self, tokens: Sequence[int]) -> None:
        self._remember(tokens, self._pools[None])

    def observe_privately(self, tokens: Sequence[int], salt: str) -> None:
        self._remember(tokens, self._pools[salt])

    def observe_for_all(self, tokens: Sequence[int]) -> None:
        self._remember(tokens, self._for_all)

    def forget(self) -> None:
        self._pools.clear()
        self._for_all = NgramPool(self.pool, self.ngram)

    def _after(self, context: Sequence[int], salt: str | None) -> list[Guess]:
        """Guess from the pool that knows the longer end of the context, and so is surer."""
        found = (pool.after(context) for pool in (self._pools[salt], self._for_all))
        return max(filter(None, found), key=lambda guesses: guesses[0].confidence, default=[])

    def _remember(self, tokens: Sequence[int], pool: NgramPool) -> None:
        for start in range(max(0, len(tokens) - 1 - 4 * self.pool), len(tokens) - 1):
            pool.add(tokens[start : start + self.ngram], _OBSERVED)

"""A drafter in a package of its own. After `pip install .` here, it is `counting(order=2)`."""

from collections import Counter

from outrider.drafters import Drafter, Guess, Text


class Counting(Drafter):
    """Guesses the tokens that have most often followed the last few in this text."""

    name = "counting"

    def __init__(self, *, order: int = 1) -> None:
        self.order = order

    def guess(self, text: Text, path: tuple[int, ...]) -> list[Guess]:
        tokens, order = [*text.tokens[-512:], *path], self.order
        followers = Counter(
            tokens[place]
            for place in range(order, len(tokens))
            if tokens[place - order : place] == tokens[-order:]
        )
        return [Guess(t, count / (followers.total() + 1)) for t, count in followers.most_common(2)]

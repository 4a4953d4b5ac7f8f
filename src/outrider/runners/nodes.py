"""The tree of nodes that a sequence has been fed since its last commit."""

from collections.abc import Iterable

from outrider.speculation.runner import Feed


class Nodes:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []  # a node's number, or -1 after the committed tokens

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, feed: Feed) -> range:
        """Note a feed's rows, and return their numbers."""
        first = len(self)
        self.tokens += feed.tokens
        self.parents += feed.parents
        return range(first, len(self))

    def line(self, node: int) -> list[int]:
        """Return the nodes from the top of the tree down to this one."""
        line = [node]
        while (parent := self.parents[line[-1]]) >= 0:
            line.append(parent)
        return line[::-1]

    def tokens_of(self, line: Iterable[int]) -> list[int]:
        return [self.tokens[node] for node in line]

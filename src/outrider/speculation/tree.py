"""A tree of guesses. The root is the last committed token, and each child may come next."""


class Node:
    __slots__ = (
        "asked",
        "chance",
        "children",
        "parent",
        "path",
        "reach",
        "row",
        "sources",
        "token",
        "votes",
    )

    def __init__(self, token: int, parent: "Node | None" = None) -> None:
        self.token = token
        self.parent = parent
        self.path: tuple[int, ...] = (*parent.path, token) if parent else ()  # after the root
        self.children: dict[int, Node] = {}
        self.votes: dict[str, float] = {}  # who guessed this token, and with what confidence
        self.sources: dict[str, str] = {}  # which part of each of them
        self.asked: list[str] = []  # who was asked what follows it
        self.chance = 1.0  # of being right, if the parent is
        self.reach = 1.0  # of being right with all its ancestors; less if its text ends early
        self.row: int | None = None  # in the target's pass; None if it is not verified

    @property
    def drafter(self) -> str:
        """The drafter that gets the credit: the one that was surest."""
        return max(self.votes, key=self.votes.__getitem__)

    def top_guess(self, drafter: str) -> int | None:
        """Return the token that a drafter was surest would follow."""
        votes = {c.token: c.votes[drafter] for c in self.children.values() if drafter in c.votes}
        return max(votes, key=votes.__getitem__, default=None)

    def update_reach(self) -> None:
        for child in self.children.values():
            child.reach = self.reach * child.chance
            child.update_reach()


class Tree:
    def __init__(self, token: int) -> None:
        self.root = Node(token)
        self.guesses: list[Node] = []  # all that were proposed, parents before children
        self.rows: list[Node] = []  # the root, and the guesses that the target verifies
        # Nodes that a drafter only wants the logits of. No node has them as children.
        self.extra: list[Node] = []
        self.select(set())

    @property
    def size(self) -> int:
        """Count its rows in the target's pass."""
        return len(self.rows) + len(self.extra)

    @property
    def in_pass(self) -> list[Node]:
        """The node of each of those rows."""
        return self.rows + self.extra

    def child(self, parent: Node, token: int) -> Node:
        """Return the node for this guess. Drafters that agree share it."""
        if token not in parent.children:
            parent.children[token] = Node(token, parent)
            self.guesses.append(parent.children[token])
        return parent.children[token]

    def candidates(self, branching: bool) -> list[Node]:
        """Return the guesses that may get a row: all, or only the likeliest chain."""
        if branching:
            return self.guesses
        chain = [self.root]
        while chain[-1].children:
            chain.append(max(chain[-1].children.values(), key=_order))
        return chain[1:]

    def select(self, chosen: set[Node]) -> None:
        """Give rows to the chosen guesses, whose parents must be chosen too.

        The likeliest chain comes first, so an accepted path seldom has to be moved into place.
        """
        for node in self.rows:
            node.row = None
        self.rows, self.extra, stack = [], [], [self.root]
        while stack:
            node = stack.pop()
            node.row = len(self.rows)
            self.rows.append(node)
            stack += sorted(chosen.intersection(node.children.values()), key=_order)


def _order(node: Node) -> tuple[float, int]:
    return node.chance, -node.token

"""Another engine as a runner. It samples for itself, so its outputs are tokens and not logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from outrider.errors import OutriderError
from outrider.runners.rewind import Memory, Rewinder
from outrider.speculation.planner.costs import Clock
from outrider.speculation.runner import Feed
from outrider.speculation.undo import Undo, UndoCost


@dataclass(frozen=True, kw_only=True)
class Callbacks:
    """How a `Speculator` drives a host engine.

    Attributes:
        undo: FULL needs `remove`, CHECKPOINT the three checkpoint functions, and NONE neither.
        add: Add (token, position, whether it needs logits) to the host's batch.
        sample: Run the batch, given the guesses at its end. Sample after each row with logits for
            as long as the token is the next guess, and return the tokens: at least one.
        remove: Drop the positions from start up to stop.
        create_checkpoint: Copy the state, and return a handle and the size in bytes.
        restore_checkpoint: Go back to a handle's state, and return the size that was read.
        delete_checkpoint: Free a handle.
    """

    undo: Undo
    add: Callable[[int, int, bool], object]
    sample: Callable[[list[int]], Sequence[int]]
    remove: Callable[[int, int], object] | None = None
    create_checkpoint: Callable[[], tuple[Any, int]] | None = None
    restore_checkpoint: Callable[[Any], int] | None = None
    delete_checkpoint: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.undo, Undo):
            raise OutriderError(f"undo must be Undo.FULL, CHECKPOINT or NONE, not {self.undo!r}.")
        checkpoints = ["create_checkpoint", "restore_checkpoint", "delete_checkpoint"]
        needed = {Undo.FULL: ["remove"], Undo.CHECKPOINT: checkpoints}.get(self.undo, [])
        for name in ("add", "sample", *needed):
            if not callable(getattr(self, name)):
                raise OutriderError(f"A host with {self.undo.name} undo needs the callback {name}.")


class HostRunner:
    """Runs one sequence's chains through callbacks. It is that sequence's state too."""

    def __init__(
        self, host: Callbacks, clock: Clock, checked: Callable[[Sequence[int]], list[int]]
    ) -> None:
        """`checked` refuses what is no list of the target's tokens."""
        self.can_undo = host.undo is not Undo.NONE
        self.tokens: list[int] = []  # committed
        self._host, self._checked = host, checked
        self._rewinder = Rewinder(cast(Memory, host), host.undo, clock)
        self._nodes: Sequence[int] = ()

    @property
    def to_replay(self) -> int:
        return max(0, len(self.tokens) - len(self._rewinder.held))

    def reserve(self, nodes: int) -> bool:
        return True

    def forward(self, feeds: Sequence[Feed]) -> list[list[int]]:
        (feed,) = feeds
        start, self._nodes = len(self._rewinder.held), feed.tokens
        rows = [*self.tokens[start:], *feed.tokens]
        root = len(rows) - feed.outputs
        guesses = rows[root + 1 :]
        self._rewinder.read(rows, guessing=bool(guesses))
        for row, token in enumerate(rows):
            self._host.add(token, start + row, row >= root)
        tokens = self._checked(self._host.sample(list(guesses)))
        if not tokens or tokens[:-1] != guesses[: len(tokens) - 1]:
            raise OutriderError(
                f"sample must return some first guesses of {guesses} and one more token, "
                f"not {tokens}."
            )
        return [tokens]

    def commit(self, path: Sequence[int]) -> UndoCost:
        self.tokens += [self._nodes[node] for node in path]
        self._rewinder.keep(len(self.tokens))
        return self._rewinder.settle()

    def abandon(self) -> None:
        """Free what a step that failed still holds."""
        self._rewinder.settle()


class UnseenState:
    """The state of a host that runs its own loop, and so takes back wrong guesses itself."""

    to_replay = 0

    def reserve(self, nodes: int) -> bool:
        return True

    def commit(self, path: Sequence[int]) -> None:
        return None

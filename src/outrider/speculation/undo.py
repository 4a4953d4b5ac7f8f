"""How a model takes back the rows of wrong guesses, and what that costs."""

import enum
from dataclasses import dataclass

LONGEST_REPLAY = 12  # tokens, from which a step checks no guesses, so that the replay is kept


class Undo(enum.Enum):
    FULL = "full"  # any suffix can be dropped
    CHECKPOINT = "checkpoint"  # a snapshot is restored, and what was right is read again
    NONE = "none"  # so nothing is guessed


@dataclass(frozen=True)
class Compatibility:
    """What speculation a model allows, and how that is known."""

    undo: Undo
    trees: bool  # whether a pass verifies trees, or only chains
    reason: str

    def __str__(self) -> str:
        shape = "trees" if self.trees else "chains"
        guesses = "plain decoding" if self.undo is Undo.NONE else shape
        return f"{self.undo.name} undo, {guesses}: {self.reason}"


@dataclass
class UndoCost:
    checkpoints: int = 0
    bytes: int = 0
    seconds: float = 0.0  # in saving and restoring
    replayed: int = 0  # rows that were read a second time

    def __iadd__(self, other: "UndoCost") -> "UndoCost":
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)
        return self

"""The contract between the planner and a drafter."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(eq=False)
class Text:
    """A request as drafters see it. They must not change it, and may use it as a key."""

    tokens: list[int]  # the prompt and the output so far; it only ever grows
    prompt_length: int
    temperature: float = 0.0
    seed: int = 0
    prediction: Sequence[int] = ()


class Guess(NamedTuple):
    token: int
    confidence: float = 0.5  # from 0 to 1; only a hint, which the planner calibrates


class Ask(NamedTuple):
    """What follows `text.tokens`, and then `path`?"""

    text: Text
    path: tuple[int, ...]


class Guesser(Protocol):
    """The planner's side of a drafter. `outrider.Drafter` documents each method."""

    name: str

    def guess_many(self, asks: Sequence[Ask]) -> Sequence[Iterable[Guess]]: ...

    def backlog(self, text: Text) -> int: ...

    def catch_up(self, text: Text) -> None: ...

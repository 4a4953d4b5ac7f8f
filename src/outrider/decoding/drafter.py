"""The contract between the planner and a drafter."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


@dataclass(eq=False)
class Text:
    """A request as drafters see it. They must not change it, and may use it as a key."""

    tokens: list[int]  # the prompt and the output so far; it only ever grows
    prompt_length: int
    temperature: float = 0.0
    seed: int = 0
    prediction: Sequence[int] = ()
    messages: Sequence[Mapping[str, Any]] = ()  # the prompt before the template, if it was a chat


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
    family: int | None

    def guess_many(self, asks: Sequence[Ask]) -> Sequence[Iterable[Guess]]: ...

    def backlog(self, text: Text) -> int: ...

    def catch_up(self, text: Text) -> None: ...

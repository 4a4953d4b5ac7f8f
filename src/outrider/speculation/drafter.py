"""The contract between the planner and a drafter."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar, cast

from outrider.sampling.logits import Row
from outrider.sampling.sampler import Grammar

Ability = TypeVar("Ability")


@dataclass(eq=False)
class Text:
    """A request as drafters see it. They must not change it, and may use it as a key."""

    tokens: list[int]  # the prompt and the output so far; it only ever grows
    prompt_length: int
    temperature: float = 0.0
    seed: int = 0
    prediction: Sequence[int] = ()
    messages: Sequence[Mapping[str, Any]] = ()  # the prompt before the template, if it was a chat
    salt: str | None = None  # what is learned under one salt must not serve another
    grammar: Grammar | None = None
    # Set where strangers may share a salt. Only whole pages of a prefix may be reused under it.
    shared_salt: str | None = None
    # What `Drafter.sequence_state` has opened, by family.
    drafter_states: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)


class Guess(NamedTuple):
    token: int
    confidence: float = 0.5  # from 0 to 1; only a hint, which the planner calibrates
    source: str = ""  # the part of the drafter that it came from, for the metrics


class Subtree(Guess):
    """A guess, with the guesses that would follow it. Those may be subtrees again.

    `children` is read only if the planner finds this guess likely enough. So a generator can
    describe a tree without end, and pays only for what is used.
    """

    children: Iterable[Guess] = ()

    def __new__(
        cls, token: int, confidence: float = 0.5, source: str = "", children: Iterable[Guess] = ()
    ) -> Self:
        subtree = super().__new__(cls, token, confidence, source)
        subtree.children = children
        return subtree


class Ask(NamedTuple):
    """What follows `text.tokens`, and then `path`?"""

    text: Text
    path: tuple[int, ...]


# One text's root and verified guesses, each as its token and the target's logits after it.
Review = Sequence[tuple[int, Row]]


class Guesser(Protocol):
    """The planner's side of a drafter. `outrider.Drafter` documents each method."""

    name: str
    drafts_blocks: bool

    @property
    def family(self) -> Hashable: ...

    def guess_many(self, asks: Sequence[Ask]) -> Sequence[Iterable[Guess]]: ...

    def sequence_state(self, text: Text) -> Any: ...

    def release(self, text: Text) -> None: ...


# A drafter has each of the following abilities by having its methods.


class ReadsPrompt(Protocol):
    """It must read the text before it can guess, as a model does."""

    def backlog(self, text: Text) -> int:
        """Count the tokens before the last that would have to be read before the next guess."""

    def catch_up(self, text: Text) -> None:
        """Read a long backlog. The planner times this apart, as it is paid only once."""


class ReviewsLogits(Protocol):
    def review(self, text: Text, review: Review) -> None:
        """See the logits of a pass, once its tokens have been added to the text."""


@functools.cache
def methods_of(ability: object) -> list[str]:
    return [name for name in vars(ability) if not name.startswith("_")]


def ability_of(drafter: Guesser, ability: Callable[..., Ability]) -> Ability | None:
    """Return the drafter if it has a protocol's methods. `isinstance` is too slow for a step."""
    has_all = all(map(hasattr, itertools.repeat(drafter), methods_of(ability)))
    return cast(Ability, drafter) if has_all else None


def backlog_of(drafter: Guesser, text: Text) -> int:
    reader = ability_of(drafter, ReadsPrompt)
    return reader.backlog(text) if reader else 0

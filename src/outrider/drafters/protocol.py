"""The base class of every drafter."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from outrider.backends.protocol import Backend
from outrider.decoding.drafter import Ask, Guess, Text
from outrider.models.model import Model
from outrider.models.tokenizer import Tokenizer


@dataclass(frozen=True)
class Target:
    """What a drafter is told about the model that it guesses for."""

    name: str
    vocab_size: int
    tokenizer: Tokenizer
    load_model: Callable[[Model], tuple[Backend, Tokenizer]]  # on the engine's threads and budget


class Drafter:
    """Subclass this and write `guess`. The other methods are there for drafters that need them.

    An object serves one engine, which never calls it from two threads at once. The planner times
    it, calibrates its confidences, and asks it only while that pays.
    """

    name = ""  # in metrics and messages; a subclass that sets none gets its own name
    family: int | None = None  # the same for all the variants of one drafter

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def load(self, target: Target) -> None:
        """Get ready, once, before the first guess."""

    def variants(self) -> "list[Drafter]":
        """Offer several ways to do one job. Each step, the planner uses the best paying."""
        return [self]

    def guess(self, text: Text, path: tuple[int, ...]) -> Iterable[Guess]:
        """Guess the one token that follows `text.tokens` and then `path`, with up to 8 tries.

        `path` is empty at a step's first ask. Later asks go on from anybody's guesses, and every
        beginning of a path is asked about before the path itself.
        """
        raise NotImplementedError(f"{self.name} must define guess or guess_many")

    def guess_many(self, asks: Sequence[Ask]) -> Sequence[Iterable[Guess]]:
        """Answer several asks, of one text or of many. Override this to share a pass among them."""
        return [self.guess(text, path) for text, path in asks]

    def backlog(self, text: Text) -> int:
        """Count the tokens before the last that would have to be read before the next guess."""
        return 0

    def catch_up(self, text: Text) -> None:
        """Read a long backlog. The planner times this apart, as it is paid only once."""

    def release(self, text: Text) -> None:
        """Free what is held for a text. It has ended, or memory is short and it may come back."""

    def observe(self, tokens: Sequence[int]) -> None:
        """Learn from text that may come again: a finished answer, or what the user supplied."""

    def forget(self) -> None:
        """Drop all that was learned from earlier text."""

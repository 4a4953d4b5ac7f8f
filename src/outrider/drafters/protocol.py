"""The base class of every drafter."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from outrider.chat.tokenizer import ChatTokenizer
from outrider.drafters.forms import HasTextForm
from outrider.drafters.remembering import Remembering
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.runners.abilities import HasHiddenStates
from outrider.runners.protocol import ModelRunner, ModelState
from outrider.runners.runtime import Runtime
from outrider.speculation.drafter import Ask, Guess, Text, ability_of


@dataclass(frozen=True)
class RunningTarget:
    """The running target, for drafters that read its hidden states or run its layers."""

    runner: ModelRunner
    state_of: Callable[[Text], ModelState]
    runtime: Runtime
    checkpoint: Checkpoint
    cache: Path
    offline: bool

    @property
    def runner_with_states(self) -> HasHiddenStates:
        return self.states_for("Training")

    def states_for(self, purpose: str) -> HasHiddenStates:
        if not isinstance(self.runner, HasHiddenStates):
            raise OutriderError(
                f"{purpose} needs the target's hidden states, which only the native and torch "
                "backends show. Load the model with one of those as its backend."
            )
        return self.runner


@dataclass(frozen=True)
class Target:
    """What a drafter is told about the model that it guesses for."""

    name: str
    vocab_size: int
    tokenizer: ChatTokenizer | None  # None only in a Speculator that was given no target
    # Loads on the engine's threads and budget.
    load_model: Callable[[Model], tuple[ModelRunner, ChatTokenizer]]
    host: RunningTarget | None = None  # None where another engine runs the target

    @property
    def known_tokenizer(self) -> ChatTokenizer:
        if self.tokenizer is None:
            raise OutriderError("A draft model needs the target's tokenizer. Name the target.")
        return self.tokenizer

    def host_for(self, drafter: "Drafter") -> RunningTarget:
        if self.host is None:
            raise OutriderError(
                f"{drafter.name} needs the inside of the target, which only an Engine has. "
                "Choose another drafter."
            )
        return self.host


class Drafter(HasTextForm, Remembering):
    """Subclass this and write `guess`. The other methods are there for drafters that need them.

    An object serves one engine, which calls it from one thread. The planner times
    it, calibrates its confidences, and asks it only while that pays.

    A drafter has a further ability by having the methods of its protocol:

        ReadsPrompt, ReviewsLogits    in `speculation/drafter.py`
        AddsRows                      in `speculation/planner/extra_rows.py`
        HasVariants                   below
    """

    # True if one costly call gives `Subtree`s of many tokens. It is then asked only at the root,
    # and the call is weighed against all that those bring.
    drafts_blocks = False

    def __bool__(self) -> bool:
        """A subclass that has a `__len__` must not count as absent while it is empty."""
        return True

    @functools.cached_property
    def family(self) -> Hashable:
        """The key under which its states are kept. Variants that share states return the same."""
        return object()

    def prefetch_weights(self, target: Target) -> None:
        """Do slow work, such as a download, on the caller's thread, so that no request waits."""

    def load(self, target: Target) -> None:
        """Get ready, once, on the thread that later asks for guesses."""

    def open_sequence(self, text: Text) -> Any:
        """Return an object for what this drafter knows of one text. It may have a `close`."""
        return None

    def sequence_state(self, text: Text) -> Any:
        """Return the object that `open_sequence` made, which lasts until `release`."""
        if self.family not in text.drafter_states:
            text.drafter_states[self.family] = self.open_sequence(text)
        return text.drafter_states[self.family]

    def guess(self, text: Text, path: tuple[int, ...]) -> Iterable[Guess]:
        """Guess the one token that follows `text.tokens` and then `path`, with up to 8 tries.

        `path` is empty at a step's first ask. Later asks go on from anybody's guesses, and every
        beginning of a path is asked about before the path itself. A guess that is a `Subtree`
        brings those that follow it, which saves the later asks.
        """
        raise NotImplementedError(f"{self.name} must define guess or guess_many")

    def guess_many(self, asks: Sequence[Ask]) -> Sequence[Iterable[Guess]]:
        """Answer several asks, of one text or of many. Override this to share a pass among them."""
        return [self.guess(text, path) for text, path in asks]

    def release(self, text: Text) -> None:
        """Free what is held for a text. It has ended, or memory is short and it may come back."""
        state = text.drafter_states.pop(self.family, None)
        if hasattr(state, "close"):
            state.close()


class HasVariants(Protocol):
    def variants(self) -> list[Drafter]:
        """Offer several ways to do one job. Each step, the planner uses the best paying."""


def variants_of(drafter: Drafter) -> list[Drafter]:
    several = ability_of(drafter, HasVariants)
    return several.variants() if several else [drafter]

"""What the scheduler and the drafters need of a model that we run, beyond what a step needs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Protocol, TypeVar, cast

from outrider import _core
from outrider.cache.ends import ANYWHERE, Ends
from outrider.runners.limits import PassLimits
from outrider.sampling.logits import FloatArray, Logits
from outrider.speculation.runner import Feed, State
from outrider.speculation.undo import Compatibility

T = TypeVar("T")

UNBOUNDED_CONTEXT = 1 << 20  # tokens, for a model that states no limit, such as a recurrent one


class ModelState(State, Protocol):
    @property
    def tokens(self) -> Sequence[int]:
        """The committed tokens."""

    @property
    def longest(self) -> int:
        """The most tokens that it can hold. A text that outgrows it must be opened anew."""

    @property
    def final_state(self) -> FloatArray | None:
        """What the output head read at the last committed token, if that returned logits."""

    def hidden_states(self, layers: Sequence[int], start: int, stop: int) -> FloatArray | None:
        """Return these layers' inputs at committed tokens, as (tokens, layers, hidden).

        As in `transformers`, the number after the last layer's stands for the final state, which
        has been through the final norm.

        Return None if the sequence began before `keep_states` asked for them.
        """

    def reserve(self, nodes: int, at_once: int | None = None, prompt_rows: int = 0) -> bool:
        """Make room in the cache for more nodes, or return False if the budget has none.

        If the nodes are committed `at_once` at a time, call this again before each pass.

        The first `prompt_rows` of them are a chain without logits, which is sure to be committed
        and so takes less room on recurrent layers.
        """

    def truncate(self, length: int) -> None:
        """Go back to this many committed tokens. Call it only between a commit and the next pass.

        A cache that cannot go back so far, such as a recurrent one, starts again from no tokens.
        """

    def resume_points(self, length: int, likely: Iterable[int]) -> set[int]:
        """Return the lengths at which to pause and `share` while reading a prompt of `length`.

        `likely` are the places at which later prompts are expected to differ from this one.
        """

    def share(self) -> None:
        """Offer the committed tokens to later sequences that begin with them."""

    def close(self, share: bool = True) -> None: ...


class Passes(Protocol):
    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits]:
        """Run one pass, and return each feed's logits as (outputs, vocab)."""


class ModelRunner(Passes, Protocol):
    """Every runner has this. `abilities.py` has what only some can do."""

    vocab_size: int
    max_context: int
    format: str  # of its weights
    setting: str  # what its speed depends on, besides the model, the processor and the threads
    lone_chunk: int  # the prompt tokens to read in one pass, when no other request waits for it
    pool: _core.Pool | None  # threads that may share the sampling too
    compatibility: Compatibility
    on_gpu: bool
    resumes_anywhere: bool  # False if a prefix is reusable only at its resume points

    def pass_limits(self, sequences: int, prefill_rows: int) -> PassLimits:
        """Return limits that begin with these, which the user has set."""

    def capacity(self, at_once: int) -> int:
        """Return the most tokens of one sequence that fit the budget, read so many a pass."""

    def open(
        self,
        tokens: Sequence[int],
        salt: Hashable = None,
        most: int | None = None,
        ends: Ends = ANYWHERE,
    ) -> ModelState:
        """Start a sequence with those of the tokens that are cached under this salt, or `most`.

        It takes them up to one of the `ends`, and leaves snapshots only at those.
        """

    def forget(self) -> None:
        """Empty the prefix cache."""

    def with_head(self, tokens: Sequence[int]) -> "Passes":
        """Return passes with logits for only these tokens, which run on this model's states."""


def in_passes_by_longest(
    feeds: Sequence[Feed], run: Callable[[Sequence[Feed]], Sequence[T]]
) -> list[T]:
    """Run short and long texts in separate passes, as LongRoPE turns their positions differently.

    A state's `longest` tells which kind it is. Other models have one kind, and so one pass.
    """
    limits = [cast(ModelState, feed.state).longest for feed in feeds]
    if len(set(limits)) == 1:
        return list(run(feeds))
    by_feed: dict[int, T] = {}
    for longest in set(limits):
        alike = [number for number, own in enumerate(limits) if own == longest]
        by_feed |= zip(alike, run([feeds[number] for number in alike]), strict=True)
    return [by_feed[number] for number in range(len(feeds))]

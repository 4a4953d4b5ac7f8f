"""What a request, or all of an engine's requests, cost and gained."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


@dataclass
class _Counts:
    def __add__(self, other: Self) -> Self:
        sums = {name: _sum(value, getattr(other, name)) for name, value in vars(self).items()}
        return dataclasses.replace(self, **sums)

    def as_dict(self) -> dict[str, Any]:
        """Return every field and derived figure, ready for JSON."""
        derived = [name for name in dir(type(self)) if type(getattr(type(self), name)) is property]
        return {name: _plain(getattr(self, name)) for name in [*vars(self), *derived]}


def _sum(one: Any, other: Any) -> Any:
    """Add numbers, lists or mappings. The sum shares nothing with either."""
    if one is None or other is None:
        one = other if one is None else one
        other = type(one)()
    if isinstance(one, Mapping):
        return {key: _sum(one.get(key), other.get(key)) for key in {**one, **other}}
    if isinstance(one, list):
        return [a + b for a, b in itertools.zip_longest(one, other, fillvalue=0)]
    return one + other


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return value.as_dict() if isinstance(value, _Counts) else value


@dataclass
class SourceMetrics(_Counts):
    """One part of a drafter, such as a Medusa head or an exit layer."""

    hits: int = 0  # asks at which it gave the drafter's surest guess
    drafted: int = 0  # its guesses that the target checked
    accepted: int = 0  # whoever else made them too

    @property
    def acceptance(self) -> float:
        return _ratio(self.accepted, self.drafted)


@dataclass
class DrafterMetrics(SourceMetrics):
    asks: int = 0
    sources: dict[str, SourceMetrics] = field(default_factory=dict)

    @property
    def hit_rate(self) -> float:
        """The share of asks that it had a guess for: for n-gram drafters, found a match."""
        return _ratio(self.hits, self.asks)

    @property
    def hit_rate_by_source(self) -> dict[str, float]:
        """For early exit, this is the exit rate of each layer."""
        return {name: _ratio(source.hits, self.asks) for name, source in self.sources.items()}


@dataclass
class Metrics(_Counts):
    """Counts and times. "Decoding" is everything after the first token."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    read_ahead_tokens: int = 0  # read before any request asked for them; only in an engine's sums
    used_ahead_tokens: int = 0  # of the cached tokens, those that were read ahead
    output_tokens: int = 0
    decoded_tokens: int = 0  # the output, less each request's first token
    steps: int = 0  # the target's passes after prefill
    drafted: int = 0  # the guesses that the target checked
    accepted: int = 0
    accepted_on_chain: int = 0  # of those, the ones on each tree's likeliest chain
    extra_rows: int = 0  # that were no guesses
    drafted_by_depth: list[int] = field(default_factory=list)  # steps with a guess at depth 1, 2...
    accepted_by_depth: list[int] = field(default_factory=list)
    accepted_by_drafter: dict[str, int] = field(default_factory=dict)  # credited to the surest
    drafters: dict[str, DrafterMetrics] = field(default_factory=dict)
    checkpoints: int = 0  # snapshots of a state that cannot simply be cut back
    checkpoint_bytes: int = 0
    checkpoint_seconds: float = 0.0
    replayed_tokens: int = 0  # read again after a checkpoint was restored
    seconds_to_first_token: float = 0.0
    decode_seconds: float = 0.0
    drafting_seconds: float = 0.0  # of those; requests in one batch each count the whole step
    checking_seconds: float = 0.0
    plain_seconds: float = 0.0  # an estimate of decode_seconds without guesses; 0 if there is none

    @property
    def decode_tokens_per_second(self) -> float:
        return _ratio(self.decoded_tokens, self.decode_seconds)

    @property
    def tokens_per_step(self) -> float:
        return _ratio(self.decoded_tokens, self.steps)

    @property
    def mean_accepted_length(self) -> float:
        return _ratio(self.accepted, self.steps)

    @property
    def acceptance_by_depth(self) -> list[float]:
        """Of the steps that checked a guess at each depth, the share that accepted one there."""
        pairs = itertools.zip_longest(self.accepted_by_depth, self.drafted_by_depth, fillvalue=0)
        return list(itertools.starmap(_ratio, pairs))

    @property
    def share_by_drafter(self) -> dict[str, float]:
        return {name: count / self.accepted for name, count in self.accepted_by_drafter.items()}

    @property
    def tree_gain(self) -> float:
        """Tokens per step, against checking only each tree's likeliest chain."""
        return _ratio(self.steps + self.accepted, self.steps + self.accepted_on_chain)

    @property
    def estimated_speedup(self) -> float | None:
        """The gain over plain decoding, from the planner's timings of plain passes."""
        return _ratio(self.plain_seconds, self.decode_seconds) or None

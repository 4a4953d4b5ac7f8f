"""What a request, or all of an engine's requests, cost and gained."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Metrics:
    """Counts and times. "Decoding" is everything after the first token."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    output_tokens: int = 0
    decoded_tokens: int = 0  # the output, less each request's first token
    steps: int = 0  # the target's passes after prefill
    drafted: int = 0  # the guesses that the target checked
    accepted: int = 0
    accepted_by_drafter: Mapping[str, int] = field(default_factory=dict)
    seconds_to_first_token: float = 0.0
    decode_seconds: float = 0.0
    plain_seconds: float = 0.0  # an estimate of decode_seconds without guesses; 0 if there is none

    @property
    def decode_tokens_per_second(self) -> float:
        return self.decoded_tokens / self.decode_seconds if self.decode_seconds else 0.0

    @property
    def tokens_per_step(self) -> float:
        return self.decoded_tokens / self.steps if self.steps else 0.0

    @property
    def estimated_speedup(self) -> float | None:
        """The gain over plain decoding, from the planner's timings of plain passes."""
        known = self.plain_seconds and self.decode_seconds
        return self.plain_seconds / self.decode_seconds if known else None

    def __add__(self, other: "Metrics") -> "Metrics":
        sums = {
            name: dict(Counter(value) + Counter(getattr(other, name)))
            if isinstance(value, Mapping)
            else value + getattr(other, name)
            for name, value in vars(self).items()
        }
        return dataclasses.replace(self, **sums)  # type: ignore[arg-type]

    def as_dict(self) -> dict[str, object]:
        """Return every field and derived figure, ready for JSON."""
        derived = ("decode_tokens_per_second", "tokens_per_step", "estimated_speedup")
        return dataclasses.asdict(self) | {name: getattr(self, name) for name in derived}

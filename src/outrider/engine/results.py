"""What a request gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from outrider.chat.replies.parts import Part, ToolCall
from outrider.sampling.sampler import Logprob
from outrider.speculation.metrics import Metrics

FinishReason = Literal["stop", "length"]


class Piece(NamedTuple):
    """One token of the output."""

    token: int
    text: str  # what became certain with it, so it may be empty or hold earlier tokens' text
    drafter: str | None  # who foresaw it
    logprob: Logprob | None


class Checked(NamedTuple):
    """A guess that the target checked."""

    token: int
    parent: int  # an earlier guess of the same step, or -1 for the last token before it
    drafter: str
    chance: float  # the planner's estimate that it is right, if its parent is
    accepted: bool


@dataclass(frozen=True)
class Chunk:
    """What one step added to the output."""

    pieces: Sequence[Piece]
    finish_reason: FinishReason | None  # set in the last chunk
    tree: Sequence[Checked] = ()
    parts: Sequence[Part] = ()  # the text, as reasoning, content and calls
    from_memory: Sequence[int] = ()  # the guesses in `tree` that may come from other requests' text
    prompt_logprobs: Sequence[Logprob] = ()  # in the first chunk, if they were asked for

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def tokens(self) -> list[int]:
        return [piece.token for piece in self.pieces]

    @property
    def logprobs(self) -> list[Logprob] | None:
        return [piece.logprob for piece in self.pieces if piece.logprob] or None


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]  # with the end-of-text token that stopped it, which `text` leaves out
    finish_reason: FinishReason
    seed: int
    logprobs: list[Logprob] | None
    metrics: Metrics
    reasoning: str = ""
    content: str = ""  # the text without reasoning and calls
    tool_calls: Sequence[ToolCall] = ()
    reasoning_tokens: int = 0
    stop_string: str | None = None  # that ended it
    prompt_logprobs: list[Logprob] | None = None  # from the prompt's second token on


class Status(NamedTuple):
    running: int  # sequences
    waiting: int
    kv_bytes: int  # of cached keys and values and, on the native backend, the running ones
    cached_kv_bytes: int  # of those, held by the prefix cache alone
    kv_limit: int

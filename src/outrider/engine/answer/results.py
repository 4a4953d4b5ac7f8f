"""What a request gives back."""

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from outrider.chat.replies.parts import Part, ToolCall
from outrider.errors import OutriderError
from outrider.sampling.sampler import Logprob
from outrider.speculation.metrics import Metrics

if TYPE_CHECKING:
    from pydantic import BaseModel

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
    content_logprobs: Sequence[Logprob] = ()  # of the tokens of the content in `parts`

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
    response_class: "type[BaseModel] | None" = field(default=None, repr=False)

    @functools.cached_property
    def parsed(self) -> Any:
        """The answer as an instance of `response_format`, if that is a class, or else as JSON.

        It is None if the model called tools instead.
        """
        if self.tool_calls:
            return None
        kind = self.response_class
        try:
            return kind.model_validate_json(self.content) if kind else json.loads(self.content)
        except ValueError as error:
            if self.finish_reason == "length" and (kind or self.content.startswith(("{", "["))):
                message = (
                    f"The answer was cut off at {len(self.tokens):,} tokens. Raise max_tokens."
                )
            else:
                message = f"The answer is not {f'a valid {kind.__name__}' if kind else 'JSON'}: "
                message += str(error)
            raise OutriderError(message) from error

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the assistant's message, to add to the chat that it answers."""
        calls = [
            {"id": f"call{number:05}", "type": "function", "function": vars(call).copy()}
            for number, call in enumerate(self.tool_calls)
        ]
        further = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {
            name: value for name, value in further.items() if value
        }


@dataclass(frozen=True)
class Score:
    """How likely the model finds a text."""

    logprobs: list[Logprob]  # of each token, given those before it

    @property
    def total(self) -> float:
        """The log-probability of the whole text."""
        return math.fsum(each.logprob for each in self.logprobs)

    @property
    def perplexity(self) -> float:
        return math.exp(-self.total / len(self.logprobs))


class Status(NamedTuple):
    running: int  # sequences
    waiting: int
    kv_bytes: int  # of cached keys and values and, on the native backend, the running ones
    cached_kv_bytes: int  # of those, held by the prefix cache alone
    kv_limit: int

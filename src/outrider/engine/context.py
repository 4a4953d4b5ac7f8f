"""A sequence that the caller steers.

A context is only its tokens. The prefix cache makes going on from them cheap, and as it holds
nothing that a fresh run would not compute, no series of operations can change a continuation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from outrider.engine.active_drafters import Drafters
from outrider.engine.answer.mailbox import Mailbox
from outrider.engine.answer.results import Chunk, Result
from outrider.engine.answer.stream import Stream
from outrider.engine.prompt.encoder import Encoder
from outrider.engine.request import Prompt, Request
from outrider.errors import OutriderError, whole_number
from outrider.sampling.options import Sampling

Start = Callable[[Request], Mailbox]


@dataclass(frozen=True)
class ContextCheckpoint:
    """A context's tokens at one moment. It stays valid whatever the context does afterwards."""

    tokens: tuple[int, ...]
    context: "Context" = field(repr=False)


class Context:
    """Made by `Engine.context`. Use each context from one thread at a time."""

    def __init__(self, encoder: Encoder, start: Start) -> None:
        self._encoder = encoder
        self._start = start
        self._tokens: list[int] = []
        self._answering: Mailbox | None = None

    @property
    def tokens(self) -> list[int]:
        return list(self._tokens)

    def append(self, prompt: Prompt) -> None:
        """Add text, token ids, or chat messages with the opening of the assistant's turn."""
        tokens = self._tokens + self._encoder.encode_after(self._tokens, prompt)
        if tokens:
            self._encoder.check_fits(tokens)
        self._set(tokens)

    def stream(
        self,
        sampling: Sampling | None = None,
        *,
        prediction: str | Sequence[int] | None = None,
        drafters: Drafters | None = None,
    ) -> Stream:
        """Go on from the tokens. Each chunk joins them as it is read.

        Changing the context closes the stream.
        """
        self._set(self._tokens)
        request = Request(self._tokens, sampling, prediction=prediction, drafters=drafters)
        self._answering = self._start(request)
        return Stream(self._answering, self._take)

    def generate(
        self,
        sampling: Sampling | None = None,
        *,
        prediction: str | Sequence[int] | None = None,
        drafters: Drafters | None = None,
    ) -> Result:
        """Go on from the tokens, and add the answer to them."""
        return self.stream(sampling, prediction=prediction, drafters=drafters).result()

    def checkpoint(self) -> ContextCheckpoint:
        return ContextCheckpoint(tuple(self._tokens), self)

    def restore(self, checkpoint: ContextCheckpoint) -> None:
        if not isinstance(checkpoint, ContextCheckpoint) or checkpoint.context is not self:
            raise OutriderError("That checkpoint is not from this context. Restore it in its own.")
        self._set(list(checkpoint.tokens))

    def rewind(self, position: int) -> None:
        """Keep only the first `position` tokens."""
        kept = whole_number("The position to rewind to", position, 0, len(self._tokens))
        self._set(self._tokens[:kept])

    def fork(self) -> "Context":
        """Return an independent context with the same tokens."""
        twin = Context(self._encoder, self._start)
        twin._tokens = self.tokens
        return twin

    def _set(self, tokens: list[int]) -> None:
        if self._answering:
            self._answering.cancel()
        self._tokens, self._answering = tokens, None

    def _take(self, chunk: Chunk) -> None:
        self._tokens += chunk.tokens

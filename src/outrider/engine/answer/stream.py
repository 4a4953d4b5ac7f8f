"""The reader's end of a running request."""

import contextlib
from collections.abc import Callable
from typing import Self

from outrider.engine.answer.mailbox import Mailbox
from outrider.engine.answer.results import Chunk, Result
from outrider.errors import OutriderError
from outrider.speculation.metrics import Metrics


class Stream:
    """Chunks of an answer, for `for` or `async for`. Closing or dropping it ends the request."""

    def __init__(self, mailbox: Mailbox, on_chunk: Callable[[Chunk], None] | None = None) -> None:
        self._mailbox = mailbox
        self._on_chunk = on_chunk

    @property
    def prompt(self) -> list[int]:
        """The tokens that the answer follows."""
        return list(self._mailbox.prompt)

    @property
    def prompt_tokens(self) -> int:
        return self._mailbox.prompt_tokens

    @property
    def prompt_tokens_read(self) -> int:
        """How far the model has come with the prompt. Any thread may ask."""
        return min(self._mailbox.tokens_read, self.prompt_tokens)

    @property
    def metrics(self) -> Metrics:
        """Its counts and times so far, also if it was closed. Read only the plain numbers."""
        return self._mailbox.metrics

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            chunk = None if self._mailbox.cancelled else self._mailbox.take()
        except BaseException:  # such as Ctrl-C
            self._mailbox.cancel()
            raise
        return self._deliver(chunk, StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            chunk = None if self._mailbox.cancelled else await self._mailbox.take_async()
        except BaseException:  # such as the task's cancellation
            self._mailbox.cancel()
            raise
        return self._deliver(chunk, StopAsyncIteration)

    def result(self) -> Result:
        """Wait for the end, and return the whole answer with its metrics."""
        try:
            if not self._mailbox.cancelled:
                self._mailbox.wait()
        except BaseException:
            self._mailbox.cancel()
            raise
        for _ in self:
            pass
        if self._mailbox.result is None:
            raise OutriderError("The stream was closed before it ended, so it has no result.")
        return self._mailbox.result

    def cancel(self) -> None:
        """End the request before the next step, and do not wait for that."""
        self._mailbox.cancel()

    def close(self) -> None:
        """End the request. When this returns, within one step, its pages are free."""
        self._mailbox.cancel()
        self._mailbox.wait()

    async def aclose(self) -> None:
        """As `close`, without blocking the event loop."""
        self._mailbox.cancel()
        with contextlib.suppress(OutriderError):
            while await self._mailbox.take_async():
                pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._mailbox.cancel()

    def _deliver(self, chunk: Chunk | None, end: type[Exception]) -> Chunk:
        if chunk is None:
            raise end
        if self._on_chunk:
            self._on_chunk(chunk)
        return chunk

"""The caller's end of a prompt that is being read ahead."""

from outrider.engine.answer.mailbox import Mailbox


class Prefill:
    """Unlike a stream, it goes on if it is dropped."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox

    @property
    def tokens_read(self) -> int:
        """How much of the prompt is in the cache. Its last token is left for the request."""
        return self._mailbox.tokens_read

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until it has been read, replaced or dropped. Return False if the time ran out."""
        return self._mailbox.ended.wait(timeout)

    def cancel(self) -> None:
        """Read no further. What has been read stays in the cache."""
        self._mailbox.cancel()

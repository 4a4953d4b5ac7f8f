"""How far a prompt with images can be read in one pass."""

from collections.abc import Sequence

from outrider.image_tokens import spans_in

ENCODER_POLL = 0.005  # seconds for which the engine rests, when all that it has waits for an image


class PromptImages:
    def __init__(self, tokens: Sequence[int]) -> None:
        self._spans = list(spans_in(tokens))
        whole = (span.length for _, span in self._spans if span.is_read_whole)
        self.most_added = max(whole, default=0)  # rows, by which `chunk_end` may lengthen a chunk

    def readable(self, read: int, length: int) -> int:
        """Return where the first unread image that is not encoded begins, and start on that one."""
        for start, span in self._spans:
            if start + span.length > read and span.vectors and not span.vectors.are_ready():
                return max(read, start)
        return length

    def chunk_end(self, read: int, end: int) -> int:
        """Move a chunk's end out of a span that has to be read in one step."""
        for start, span in self._spans:
            if span.is_read_whole and max(read, start) < end < start + span.length:
                return start + span.length
        return end

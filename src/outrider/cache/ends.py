"""Where a sequence may take up a cached prefix.

If a prefix is reused to the token, a client can read another's prompt: it tries each next token,
and sees which one was cached. Where reuse stops only at a few ends, it would have to guess all the
text up to the next end at once.
"""

from dataclasses import dataclass

from outrider.cache.kinds import PAGE_SLOTS


@dataclass(frozen=True)
class Ends:
    """A set of lengths: each page's end, those that are `listed`, and all beyond the prompt."""

    prompt_length: int
    listed: frozenset[int] = frozenset()

    def __contains__(self, length: int) -> bool:
        return length > self.prompt_length or length % PAGE_SLOTS == 0 or length in self.listed

    def round_down(self, length: int) -> int:
        while length not in self:
            length -= 1
        return length

    def round_up(self, length: int) -> int:
        while length not in self:
            length += 1
        return length


ANYWHERE = Ends(0)

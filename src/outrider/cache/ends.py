"""Where a sequence may take up a cached prefix.

If a prefix is reused to the token, a client can read another's prompt: it tries each next token,
and sees which one was cached. Where reuse stops only at a few ends, it would have to guess all the
text up to the next end at once.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from outrider.cache.kinds import PAGE_SLOTS


class AnswerEnd(NamedTuple):
    """It counts only while that answer's own page is cached.

    Anyone can end an answer where they like. With their own page gone, a stranger's would serve
    up to that very token.
    """

    length: int
    page: tuple[int, ...]  # the answer's tokens in the page of that length


@dataclass(frozen=True)
class Ends:
    """A set of lengths: each page's end, those that are given, and all beyond the prompt."""

    prompt_length: int
    listed: frozenset[int] = frozenset()
    answers: frozenset[AnswerEnd] = frozenset()

    @cached_property
    def _given(self) -> frozenset[int]:
        return self.listed | {answer.length for answer in self.answers}

    def __contains__(self, length: int) -> bool:
        return length > self.prompt_length or length % PAGE_SLOTS == 0 or length in self._given

    def round_down(self, length: int) -> int:
        while length not in self:
            length -= 1
        return length

    def round_up(self, length: int) -> int:
        while length not in self:
            length += 1
        return length


ANYWHERE = Ends(0)

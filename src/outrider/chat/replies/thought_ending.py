"""Closing a thought for the model: at its budget, or where the reply may not end inside it."""

import codecs
from collections import deque
from collections.abc import Callable, Collection

from outrider.chat.replies.forms import Thinking
from outrider.models.text.tokenizer import Tokenizer

_START = 64  # characters of a text that show whether it opens a thought


class ThoughtEnding:
    """Follows the tokens that a sampler picks, and may ask for the closing mark in their place.

    Args:
        is_open: Whether the prompt has opened a thought.
        budget: The most tokens of thinking, if there is a limit.
        may_end: Tells whether the reply may end with this text, and is told if that is a thought.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        thinking: Thinking,
        is_open: bool,
        end_tokens: Collection[int],
        budget: int | None,
        may_end: Callable[[str, bool], bool],
    ) -> None:
        self._tokenizer, self._thinking, self._is_open = tokenizer, thinking, is_open
        self._end_tokens, self._budget, self._may_end = end_tokens, budget, may_end
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._text = ""  # since the last closing mark
        self._spent = 0  # tokens
        self._closing: deque[int] = deque()  # what is left of a closing mark that we have begun

    def instead_of(self, token: int) -> int:
        is_in_message = self._is_open or bool(self._thinking.answer)
        if is_in_message and not self._closing and self._must_close(token):
            self._closing += self._tokenizer.encode(self._thinking.close)
        return self._closing.popleft() if self._closing else token

    def advance(self, token: int) -> None:
        piece = self._decoder.decode(self._tokenizer.spelt_bytes(token))
        close = self._thinking.close
        self._text += piece
        self._spent += self._is_open
        if close in self._text[-len(piece) - len(close) :]:
            self._text, self._is_open = self._text.rpartition(close)[2], False
        self._is_open |= self._text[:_START].lstrip().startswith(self._thinking.open.lstrip())

    def _must_close(self, token: int) -> bool:
        if token in self._end_tokens:
            return not self._may_end(self._text, self._is_open)
        if self._budget is None or not self._is_open or self._spent < self._budget:
            return False
        close = self._thinking.close
        is_closing = any(self._text.endswith(close[:length]) for length in range(1, len(close)))
        is_mid_character = bool(self._decoder.getstate()[0])
        # It gets a few more tokens to finish either.
        return not (is_closing or is_mid_character) or self._spent >= self._budget + len(close)

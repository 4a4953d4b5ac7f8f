"""From an answer's tokens to its text, and to its reasoning, content and calls."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from outrider.chat.replies.parts import Part, text_of
from outrider.chat.template import THINK, THOUGHT
from outrider.models.text.tokenizer import Tokenizer
from outrider.sampling.options import Sampling
from outrider.sampling.stops import TextStream

if TYPE_CHECKING:
    from outrider.chat.replies.reader import ReplyReader


class Splitting(NamedTuple):
    reader: "ReplyReader"
    marks: Collection[str]  # the special tokens that it looks for
    # What the answer's text is: what the model wrote, only the content, or the content after the
    # reasoning in <think> tags.
    text: Literal["written", "content", "tagged"]


class AnswerText:
    def __init__(
        self, tokenizer: Tokenizer, options: Sampling, is_chat: bool, splitting: Splitting | None
    ) -> None:
        self.parts: list[Part] = []
        self.reasoning_tokens = 0
        self.stream = TextStream(options.stop or (), is_chat and tokenizer.pads_first_word)
        self._tokenizer, self._splitting = tokenizer, splitting
        self._kept = set(options.keep_special or ())
        self._only_for_reader = set(splitting.marks if splitting else ()) - self._kept
        self._in_tags = False

    def add(self, token: int, may_stop: bool) -> str:
        """Return the text that has become certain."""
        spelling = self._tokenizer.spelling(token) if self._tokenizer.is_special(token) else None
        if spelling is None:
            written = self.stream.add(self._tokenizer.bytes_of(token), may_stop)
        elif spelling in self._kept or spelling in self._only_for_reader:
            written = self.stream.add(spelling.encode(), may_stop)
        else:
            written = self.stream.add(b"", may_stop, special=spelling)
        text = self._split(written, last=False)
        self.reasoning_tokens += bool(self._splitting and self._splitting.reader.is_thinking)
        return text

    def flush(self) -> str:
        return self._split(self.stream.flush(), last=True)

    def _split(self, written: str, last: bool) -> str:
        if self._splitting is None:
            self.parts += [Part("content", written)] if written else []
            return written
        parts = self._splitting.reader.add(written, last)
        self.parts += parts
        if self._splitting.text == "written":
            for mark in self._only_for_reader:
                written = written.replace(mark, "")
            return written
        return (
            self._tagged(parts) if self._splitting.text == "tagged" else text_of(parts, "content")
        )

    def _tagged(self, parts: Sequence[Part]) -> str:
        text = ""
        for kind, piece in parts:
            if self._in_tags != (kind == "reasoning"):
                self._in_tags = not self._in_tags
                text += f"{THINK}\n" if self._in_tags else f"\n{THOUGHT}\n\n"
            text += piece
        return text

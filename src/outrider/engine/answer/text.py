"""From an answer's tokens to its text, and to its reasoning, content and calls."""

import bisect
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from outrider.chat.replies.parts import Part, ThinkTags, text_of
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
        self,
        tokenizer: Tokenizer,
        options: Sampling,
        is_chat: bool,
        splitting: Splitting | None,
        skip_special_tokens: bool = True,
    ) -> None:
        self.parts: list[Part] = []
        self.reasoning_tokens = 0
        self.stream = TextStream(options.stop or (), is_chat and tokenizer.pads_first_word)
        self._tokenizer, self._splitting = tokenizer, splitting
        self._kept = set(options.keep_special or ())
        self._only_for_reader = set(splitting.marks if splitting else ()) - self._kept
        self._skips_special, self._tags = skip_special_tokens, ThinkTags()
        self._ends: list[int] = []  # for each token, the characters that were certain after it
        self._spans_seen = self._tokens_seen = 0  # by `take_content_tokens`

    def add(self, token: int, may_stop: bool) -> str:
        """Return the text that has become certain."""
        spelling = self._tokenizer.spelling(token) if self._tokenizer.is_special(token) else None
        if spelling is None:
            written = self.stream.add(self._tokenizer.bytes_of(token), may_stop)
        elif spelling in self._kept or spelling in self._only_for_reader or not self._skips_special:
            written = self.stream.add(spelling.encode(), may_stop)
        else:
            written = self.stream.add(b"", may_stop, special=spelling)
        self._ends.append(len(written) + (self._ends[-1] if self._ends else 0))
        is_mark = spelling in self._only_for_reader and written.endswith(spelling)
        text = self._split(written, mark=spelling if spelling and is_mark else "")
        self.reasoning_tokens += bool(self._splitting and self._splitting.reader.is_thinking)
        return text

    def flush(self, is_cut_off: bool) -> str:
        """It `is_cut_off` unless the model itself has ended it."""
        written = self.stream.flush()
        if self._ends:
            self._ends[-1] += len(written)
        text = self._split(written)
        if self._splitting:
            text += self._text_of(self._splitting.reader.end(is_cut_off))
        return text

    def take_content_tokens(self) -> list[int]:
        """Return the numbers of the tokens that have turned out to be content since the last call.

        Tokens whose text became certain together, as the bytes of one character do, count together.
        """
        ends, numbers = self._ends, list[int]()
        spans = [range(ends[-1] if ends else 0)]
        if self._splitting:
            spans = self._splitting.reader.content_spans[self._spans_seen :]
            self._spans_seen += len(spans)
        for span in filter(None, spans):
            first = bisect.bisect_right(ends, span.start)
            first = (
                bisect.bisect_left(ends, ends[first - 1]) + 1 if first and ends[first - 1] else 0
            )
            stop = bisect.bisect_left(ends, span.stop) + 1
            numbers += range(max(first, self._tokens_seen), stop)
            self._tokens_seen = stop
        return numbers

    def _split(self, written: str, mark: str = "") -> str:
        if self._splitting is None:
            self.parts += [Part("content", written)] if written else []
            return written
        return self._text_of(self._splitting.reader.add(written, mark), written)

    def _text_of(self, parts: Sequence[Part], written: str = "") -> str:
        """Note new parts, and return what they add to the answer's text."""
        assert self._splitting is not None
        self.parts += parts
        if self._splitting.text == "written":
            for mark in self._only_for_reader:
                written = written.replace(mark, "")
            return written
        is_tagged = self._splitting.text == "tagged"
        return self._tags.around(parts) if is_tagged else text_of(parts, "content")

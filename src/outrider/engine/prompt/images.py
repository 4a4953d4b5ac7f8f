"""Putting images' tokens in the places of their marks."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from outrider.chat import images
from outrider.chat.template import Message
from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError
from outrider.files.images import Picture
from outrider.image_tokens import ImageToken, spans_in
from outrider.vision.vision import Vision


@dataclass(frozen=True)
class Pictures:
    """Those of one chat, by the numbers in their marks."""

    listed: Sequence[Picture]
    salt: Hashable


class ChatImages:
    def __init__(self, vision: Vision, tokenizer: ChatTokenizer) -> None:
        self.vision, self._tokenizer = vision, tokenizer

    def read(self, chat: Sequence[Message], salt: Hashable) -> list[Message]:
        read = images.with_pictures(chat, lambda picture: self.vision.layout(picture, salt))
        return list(map(self._arranged, read))

    def shown(self, rendered: str) -> str:
        """Return a rendered chat as the template would have written its images."""
        return images.MARKS.sub(lambda _: self._placeholder[0], self._tightened(rendered))

    def encode(self, rendered: str, pictures: Pictures, opening: bool) -> list[int]:
        first, *rest = images.MARKS.split(self._tightened(rendered))
        tokens, text, encode = list[int](), first, self._tokenizer.encode_guarded
        for number, after in zip(rest[::2], rest[1::2], strict=True):
            own = self.vision.tokens(pictures.listed[int(number)], pictures.salt)
            # Line ends around an image may merge into one token with those of the text beside it.
            start, end = self._blanks(own), len(own) - self._blanks(own[::-1])
            tokens += encode(text + self._text_of(own[:start]), opening=opening and not tokens)
            tokens += own[start:end]
            text = self._text_of(own[end:]) + after
        return tokens + encode(text, opening=opening and not tokens)

    def _tightened(self, rendered: str) -> str:
        """SmolVLM's template writes "User: " before a text, but "User:" before an image."""
        if not self._placeholder[1]:
            return rendered
        return images.AFTER_A_ROLE.sub("", rendered)

    @functools.cached_property
    def _placeholder(self) -> tuple[str, bool]:
        return images.placeholder_in(self._tokenizer.template)

    @functools.cached_property
    def _arranged(self) -> Callable[[Message], Message]:
        return images.arranger_of(self._tokenizer.template)

    def _blanks(self, tokens: list[int]) -> int:
        """Count the first tokens that are only blanks."""

        def is_blank(token: int) -> bool:
            return not isinstance(token, ImageToken) and self._tokenizer.bytes_of(token).isspace()

        return len(list(itertools.takewhile(is_blank, tokens)))

    def _text_of(self, tokens: list[int]) -> str:
        return b"".join(map(self._tokenizer.bytes_of, tokens)).decode()


def check_images_are_whole(tokens: Sequence[int]) -> None:
    """For tokens that a caller has put together, as with a `Context`."""
    rows = [(place, t) for place, t in enumerate(tokens) if isinstance(t, ImageToken)]
    whole = [
        (start + row, ImageToken(tokens[start], span, row))
        for start, span in spans_in(tokens)
        for row in range(span.length)
    ]
    if rows != whole or (rows and rows[-1][0] == len(tokens) - 1):
        raise OutriderError("The tokens have only a part of an image, or nothing after one.")

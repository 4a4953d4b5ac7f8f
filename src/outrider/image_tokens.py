"""An image in a list of tokens.

The model reads an image as rows that start from an encoder's vectors. In a prompt each such row is
an `ImageToken`. As a number it is the model's placeholder, so drafters can take it for any token.
But it equals only the same row of the same image, so no cache mistakes one image for another.
"""

import dataclasses
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray


class Vectors(Protocol):
    """What the encoder makes of one image. That takes seconds, so it is done only when needed."""

    def are_ready(self) -> bool:
        """Begin to encode, if the encoder is free. Raise the error with which that has failed."""

    def row(self, number: int) -> NDArray[np.float32]: ...


@dataclass(frozen=True, eq=False)
class Span:
    """Rows of an image that follow each other. An image that is cut into tiles has several."""

    key: bytes  # a digest of the image and its preprocessing
    first: int  # among the image's vectors
    length: int
    columns: int  # of its grid, if the model gives its rows positions in two dimensions; or else 0
    is_seen_whole: bool  # its rows see each other in both directions
    is_read_whole: bool  # no chunk of a prompt may end inside it
    vectors: Vectors | None

    @property
    def lag(self) -> int:
        """By how much later text's positions fall behind, as a grid counts as its longer side."""
        return self.length - max(self.columns, self.length // self.columns) if self.columns else 0


class ImageToken(int):
    span: Span
    row: int  # in the span

    def __new__(cls, placeholder: int, span: Span, row: int) -> Self:
        token = super().__new__(cls, placeholder)
        token.span, token.row = span, row
        return token

    @property
    def vector(self) -> NDArray[np.float32]:
        assert self.span.vectors is not None
        return self.span.vectors.row(self.span.first + self.row)

    @property
    def following(self) -> int:
        """Count the later rows that it sees."""
        return self.span.length - 1 - self.row if self.span.is_seen_whole else 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and _identity(self) == _identity(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_identity(self))

    def __lt__(self, other: int) -> bool:
        return _identity(self) < _identity(other)

    def __gt__(self, other: int) -> bool:
        return _identity(self) > _identity(other)

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        raise TypeError("The tokens of an image cannot be copied out of their engine.")


def _identity(token: int) -> tuple[int, bytes, int]:
    if isinstance(token, ImageToken):
        return int(token), token.span.key, token.span.first + token.row
    return token, b"", 0


def has_images(tokens: Sequence[int]) -> bool:
    return ImageToken in map(type, tokens)


def spans_in(tokens: Sequence[int]) -> Iterator[tuple[int, Span]]:
    """Yield each span that begins in these tokens, after the place at which it does."""
    for place, token in enumerate(tokens) if has_images(tokens) else ():
        if isinstance(token, ImageToken) and token.row == 0:
            yield place, token.span


def lag_after(tokens: Sequence[int]) -> int:
    return sum(span.lag for start, span in spans_in(tokens) if start + span.length <= len(tokens))


def placed(token: int, lag: int) -> tuple[tuple[int, int, int], int]:
    """Return a row's offsets from its place to its time, height and width, and the lag after it."""
    if not (isinstance(token, ImageToken) and (span := token.span).columns):
        return (-lag, -lag, -lag), lag
    corner, (down, right) = -lag - token.row, divmod(token.row, span.columns)
    is_last = token.row + 1 == span.length
    return (corner, corner + down, corner + right), lag + span.lag * is_last


def without_vectors(tokens: Sequence[int]) -> tuple[int, ...]:
    """Return equal tokens that keep no image in memory, for a cache's keys."""
    spans = {token.span for token in tokens if isinstance(token, ImageToken)}
    bare = {span: dataclasses.replace(span, vectors=None) for span in spans}
    return tuple(
        ImageToken(t, bare[t.span], t.row) if isinstance(t, ImageToken) else t for t in tokens
    )


def as_bytes(tokens: Sequence[int]) -> bytes:
    """Return what a digest of these tokens must cover."""
    return array("i", tokens).tobytes() + b"".join(span.key for _, span in spans_in(tokens))

"""Encoding a long text in overlapping windows.

The `tokenizers` library needs over 200 bytes for each character that it encodes at once. A cut
changes only the tokens near it, so two windows are joined in the middle of their overlap, where
both have found the same tokens.
"""

import bisect
from collections.abc import Iterator
from operator import itemgetter

import tokenizers
from tokenizers.models import BPE

from outrider.errors import OutriderError, PromptTooLong

Span = tuple[int, int, int]  # a token, and where it starts and ends in the text

LONGEST_TOKEN = 100  # characters; text that is longer per token is refused without encoding it
WINDOW = 32_000  # characters
LONGEST_WINDOW = 256_000
_OVERLAP = 2_000
_START = itemgetter(1)
_SLOW_TEXT = 20_000  # characters, which take about 20 ms


def check_characters(name: str, text: str, model_name: str, max_context: int) -> None:
    if len(text) > LONGEST_TOKEN * max_context:
        raise PromptTooLong(
            f"{name} has {len(text):,} characters, far more than the {max_context:,} "
            f"tokens that {model_name} holds. Shorten it.",
            len(text) // LONGEST_TOKEN,
            max_context,
        )


def encoded(
    tokenizer: tokenizers.Tokenizer, text: str, special: bool = False
) -> tokenizers.Encoding:
    """Only `encode_batch` lets other threads run meanwhile. It is slower to start."""
    if len(text) < _SLOW_TEXT:
        return tokenizer.encode(text, add_special_tokens=special)
    return tokenizer.encode_batch([text], add_special_tokens=special)[0]


def spans(tokenizer: tokenizers.Tokenizer, text: str) -> Iterator[Span]:
    """Yield the tokens that encoding the whole text at once would give."""
    start, size, done = 0, WINDOW, 0  # `done` counts the window's tokens that have been yielded
    window = _window(tokenizer, text, start, size)
    while start + size < len(text):
        # Cutting between two tokens keeps a long run of digits in the same groups.
        overlap = window[_first_from(window, start + size - _OVERLAP) :]
        cut = _START(overlap[0]) if overlap else start + size
        following = _window(tokenizer, text, cut, WINDOW)
        first, last = start + size - 3 * _OVERLAP // 4, start + size - _OVERLAP // 4
        ours, theirs = (
            slice(_first_from(each, first), _first_from(each, last)) for each in (window, following)
        )
        agree = window[ours] and window[ours] == following[theirs]
        if agree and not _depends_on_what_follows(tokenizer, text[first:last]):
            yield from window[done : ours.start]
            start, size, done, window = cut, WINDOW, theirs.start, following
        elif size < LONGEST_WINDOW:
            size *= 2
            window = _window(tokenizer, text, start, size)
        else:
            raise OutriderError(
                f"Near character {first:,}, the text is blank or one word for too long to "
                f"be encoded. The limit is about {LONGEST_WINDOW:,} characters."
            )
    yield from window[done:]


def token_list(tokenizer: tokenizers.Tokenizer, text: str, special: bool) -> list[int]:
    """`special` adds the tokens that the tokenizer puts around every text."""
    if len(text) <= WINDOW:
        return list(encoded(tokenizer, text, special).ids)
    sample = encoded(tokenizer, "a", special)
    own = [place for place, added in enumerate(sample.special_tokens_mask) if not added]
    tokens = compact(token for token, _, _ in spans(tokenizer, text))
    tokens[:0] = sample.ids[: own[0]]
    tokens += sample.ids[own[-1] + 1 :]
    return tokens


def compact(tokens: Iterator[int]) -> list[int]:
    """Make a list in which equal tokens are one object, so that each takes 8 bytes and not 40."""
    seen: dict[int, int] = {}
    return [seen.setdefault(token, token) for token in tokens]


def _depends_on_what_follows(tokenizer: tokenizers.Tokenizer, part: str) -> bool:
    """Tell whether text far to the right could change this part's tokens.

    That is so inside a run of blanks. It is also so inside a word, unless the tokenizer is BPE.
    """
    is_in_a_word = " " not in part and "\n" not in part
    return part.isspace() or (is_in_a_word and not isinstance(tokenizer.model, BPE))


def _window(tokenizer: tokenizers.Tokenizer, text: str, start: int, size: int) -> list[Span]:
    encoding = encoded(tokenizer, text[start : start + size])
    found = zip(encoding.ids, encoding.offsets, strict=True)
    return [(token, start + first, start + end) for token, (first, end) in found]


def _first_from(window: list[Span], place: int) -> int:
    return bisect.bisect_left(window, place, key=_START)

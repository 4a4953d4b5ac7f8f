"""Cutting text into tokens as llama.cpp does, for a pre-tokenizer whose patterns we lack.

It takes the place of those patterns in a byte-level tokenizer. Each piece that it cuts is a whole
token, so added tokens, offsets and decoding work as in any other.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tokenizers import NormalizedString, PreTokenizedString

from outrider.errors import OutriderError
from outrider.models.gguf.llama_library import library, load_model, take_error, tokenize


class LlamaSplitter:
    def __init__(self, paths: Callable[[], list[Path]], bytes_of: Callable[[str], bytes]) -> None:
        """`paths` may download the file. `bytes_of` undoes the byte-level spelling."""
        self._paths, self._bytes_of = paths, bytes_of

    def load(self) -> None:
        _ = self._vocab

    def pre_tokenize(self, text: PreTokenizedString) -> None:
        text.split(self._split)

    def _split(self, _: int, text: NormalizedString) -> list[NormalizedString]:
        llama, data = library(), self._bytes_of(text.normalized)
        tokens = tokenize(self._vocab, data)
        # Given no room, it returns the length of a token's text, as a negative number.
        lengths = (-llama.llama_token_to_piece(self._vocab, t, None, 0, 0, True) for t in tokens)
        ends = list(itertools.accumulate(lengths, initial=0))
        if ends[-1] != len(data):
            raise OutriderError(
                "llama.cpp's tokens do not spell the text. Name a tokenizer.json with tokenizer."
            )
        return list(_pieces(text, ends))

    @functools.cached_property
    def _vocab(self) -> Any:
        paths = self._paths()
        if not (model := load_model(paths, [], vocab_only=True)):
            raise OutriderError(
                f"llama.cpp cannot read the tokenizer of {paths[0]}: {take_error()}. "
                "Name the model's tokenizer.json with tokenizer."
            )
        weakref.finalize(self, library().llama_model_free, model)
        return library().llama_model_get_vocab(model)


def _pieces(text: NormalizedString, ends: list[int]) -> Iterator[NormalizedString]:
    """Cut in halves, as a slice takes time in proportion to the whole text."""
    if len(ends) <= 2:
        yield text
        return
    middle = len(ends) // 2
    for part in (ends[: middle + 1], ends[middle:]):
        half = text[part[0] - ends[0] : part[-1] - ends[0]]
        assert half is not None
        yield from _pieces(half, part)

"""Holding an answer to a `response_format`, through llguidance."""

import json
import threading
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from outrider.decoding.rewind import shared_length
from outrider.errors import OutriderError, first_line
from outrider.models.tokenizer import Tokenizer
from outrider.models.vocabulary import Vocabulary

# With one way to space it, all text between two values is forced, and no answer loops on blanks.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPECIAL = b"\xff"  # how llguidance marks a token that is no text


def schema_of(format: Mapping[str, Any]) -> dict[str, Any]:
    return (
        dict(format["json_schema"]["schema"])
        if format["type"] == "json_schema"
        else {"type": "object"}
    )


def spaced(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {**schema, "x-guidance": SPACING}


class Grammars:
    """Compiles formats for one target."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        if not end_tokens:
            raise OutriderError("response_format needs a model with an end-of-text token.")
        self._vocabulary, self._lock = Vocabulary(tokenizer, size), threading.Lock()
        spelling = _Spelling(self._vocabulary, size, end_tokens)
        self._tokenizer = LLTokenizer(TokenizerWrapper(spelling), size, sorted(end_tokens))

    def compile(self, format: Mapping[str, Any]) -> "Matcher":
        if format["type"] == "lark":
            source = LLMatcher.grammar_from_lark(format["grammar"])
        else:
            source = json.dumps({"grammars": [{"json_schema": spaced(schema_of(format))}]})
        limits = LLParserLimits(verbose_errors=False)
        with self._lock:
            matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        if problem := matcher.get_error() or "".join(matcher.get_grammar_warnings()):
            raise OutriderError(f"response_format is not supported: {_reason(problem)}.")
        return Matcher(matcher, self._vocabulary, self._tokenizer.vocab_size)


class _Spelling:
    """A vocabulary, as llguidance wants one."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int]) -> None:
        texts = [b"" if token in end_tokens else vocabulary.piece(token) for token in range(size)]
        self.tokens = [text or _SPECIAL + b"<%d>" % token for token, text in enumerate(texts)]
        self.eos_token_id = min(end_tokens)
        self._vocabulary = vocabulary

    def __call__(self, data: bytes) -> list[int]:
        return self._vocabulary.encode(data)


class Matcher:
    """Guesses are tried on a copy, so that they cannot spend the limits of the answer's own."""

    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary, size: int) -> None:
        self._own, self._scout = matcher, matcher.deep_copy()
        self._vocabulary, self._size = vocabulary, size
        self._scouted: tuple[int, ...] = ()  # how far the copy is ahead
        self._masks: dict[tuple[int, ...], NDArray[np.bool_]] = {}

    def allowed(self, path: tuple[int, ...]) -> NDArray[np.bool_]:
        if path not in self._masks:
            matcher = self._after(path) if path else self._own
            bits = np.frombuffer(matcher.compute_bitmask() if matcher else b"\0", np.uint8)
            if self._own.is_error():
                raise OutriderError(f"response_format failed: {_reason(self._own.get_error())}.")
            self._masks[path] = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
        return self._masks[path]

    def forced(self, path: tuple[int, ...]) -> int | None:
        if (allowed := self.allowed(path)).sum() == 1:
            return int(allowed.argmax())
        matcher = self._after(path)
        return next(
            iter(self._vocabulary.encode(matcher.compute_ff_bytes() if matcher else b"")), None
        )

    def advance(self, token: int) -> None:
        self._own.consume_token(token)
        self._masks = {}
        if self._scout.is_error() or not self._after((token,)):
            self._scout = self._own.deep_copy()
        self._scouted = ()

    def _after(self, path: tuple[int, ...]) -> LLMatcher | None:
        scout, shared = self._scout, shared_length(self._scouted, path)
        if shared < len(self._scouted):
            scout.rollback(len(self._scouted) - shared)
        for token in path[shared:]:
            if scout.is_stopped() or not scout.try_consume_tokens([token]):
                break
            shared += 1
        self._scouted = path[:shared]
        return scout if shared == len(path) and not scout.is_error() else None


def _reason(problem: str) -> str:
    return first_line(ValueError(problem))

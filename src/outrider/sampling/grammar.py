"""Holding an answer to a `response_format`, through llguidance."""

import functools
import json
import logging
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from outrider.errors import OutriderError, first_line
from outrider.sampling.schemas import Schema, for_llguidance
from outrider.tokens import shared_length

log = logging.getLogger("outrider")

_SPECIAL = b"\xff"  # how llguidance marks a token that is no text
_LOOKED_AT = 256  # bytes of forced text, which are enough to tell its first token


class Vocabulary(Protocol):
    def piece(self, token: int) -> bytes:
        """Return what a token adds to the text."""

    def encode(self, data: bytes) -> list[int]: ...


def schema_of(format: Mapping[str, Any]) -> Schema:
    """Return a JSON format's schema, as llguidance takes it."""
    if format["type"] != "json_schema":
        return for_llguidance({"type": "object"}, strict=True)
    given = format["json_schema"]
    try:
        return for_llguidance(given["schema"], strict=bool(given.get("strict")))
    except RecursionError as error:
        raise OutriderError("response_format is nested too deeply.") from error


class Grammars:
    """Compiles formats for one target."""

    def __init__(
        self,
        vocabulary_of: Callable[[frozenset[int]], Vocabulary],
        size: int,
        end_tokens: Collection[int],
    ) -> None:
        """`vocabulary_of` is given the special tokens that count as their spellings."""
        if not end_tokens:
            raise OutriderError("response_format needs a model with an end-of-text token.")
        self._vocabulary_of, self._size, self._end_tokens = vocabulary_of, size, end_tokens
        self._lock = threading.Lock()
        self._vocabulary = functools.lru_cache(4)(self._make_vocabulary)

    def compile(self, format: Mapping[str, Any], kept: Collection[int] = ()) -> "Matcher":
        """The special tokens that are `kept` in the text count as their spellings."""
        if format["type"] == "lark":
            source = LLMatcher.grammar_from_lark(format["grammar"])
        else:
            source = json.dumps({"grammars": [{"json_schema": schema_of(format)}]})
        spelt = frozenset(token for token in kept if token < self._size)
        limits = LLParserLimits(verbose_errors=False)
        with self._lock:
            vocabulary, tokenizer = self._vocabulary(spelt)
            matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits)
        if problem := matcher.get_error():
            raise OutriderError(f"response_format is not supported: {_reason(problem)}.")
        for warning in matcher.get_grammar_warnings()[:1]:
            log.warning(
                "Part of a schema cannot be enforced, and is ignored: %s.", _reason(warning)
            )
        return Matcher(matcher, vocabulary, tokenizer.vocab_size)

    def _make_vocabulary(self, spelt: frozenset[int]) -> tuple[Vocabulary, LLTokenizer]:
        vocabulary = self._vocabulary_of(spelt)
        spelling = TokenizerWrapper(_Spelling(vocabulary, self._size, self._end_tokens))
        return vocabulary, LLTokenizer(spelling, self._size, sorted(self._end_tokens))


class _Spelling:
    """A vocabulary, as llguidance wants one."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int]) -> None:
        texts = [b"" if token in end_tokens else vocabulary.piece(token) for token in range(size)]
        self.tokens = [text or _SPECIAL + b"<%d>" % token for token, text in enumerate(texts)]
        self.eos_token_id = min(end_tokens)
        self._vocabulary = vocabulary

    def __call__(self, data: bytes) -> list[int]:
        """For each mask llguidance encodes all the forced text, but it uses only the start."""
        return self._vocabulary.encode(data[:_LOOKED_AT])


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
        text = matcher.compute_ff_bytes()[:_LOOKED_AT] if matcher else b""
        return next(iter(self._vocabulary.encode(text)), None)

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
    lines = problem.strip().splitlines() or [""]  # a regex's error names its cause last
    return first_line(ValueError(f"{lines[0]} {lines[-1]}" if lines[0].endswith(":") else lines[0]))

"""Holding an answer to a `response_format`, through llguidance."""

import functools
import logging
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from outrider.errors import OutriderError
from outrider.sampling.logits import TokenArray
from outrider.sampling.schemas import MOST_OPTIONAL, Schema, for_llguidance
from outrider.sampling.schemas.compiling import grammar_of, reason
from outrider.sampling.value_ends import MOST_DIGITS, Mask, ValueEnds
from outrider.tokens import shared_length

log = logging.getLogger("outrider")

_SPECIAL = b"\xff"  # how llguidance marks a token that is no text
_LOOKED_AT = 256  # bytes of forced text, which are enough to tell its first token
# The parser keeps four items for each property that may come next. Its defaults hold 500.
_LIMITS = LLParserLimits(
    max_items_in_row=10 * MOST_OPTIONAL, step_max_items=500 * MOST_OPTIONAL, verbose_errors=False
)


class Vocabulary(Protocol):
    def piece(self, token: int) -> bytes:
        """Return what a token adds to the text."""

    def encode(self, data: bytes) -> list[int]: ...


def schema_of(format: Mapping[str, Any]) -> Schema:
    """Return a JSON format's schema, as llguidance takes it."""
    if format["type"] != "json_schema":
        return for_llguidance({"type": "object"}, strict=True)
    given = format["json_schema"]
    return for_llguidance(given["schema"], strict=bool(given.get("strict")))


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
        """The special tokens that are `kept` in the text count as their spellings.

        The type "reply" is a Lark grammar that we wrote for a chat's reply. Unlike a user's own
        grammar, it has its numbers and strings brought to an end, as JSON does.
        """
        if format["type"] in ("lark", "reply"):
            source = LLMatcher.grammar_from_lark(format["grammar"])
        else:
            source = grammar_of(schema_of(format))
        spelt = frozenset(token for token in kept if token < self._size)
        with self._lock:
            vocabulary, tokenizer, ends = self._vocabulary(spelt)
            matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        if problem := matcher.get_error():
            raise OutriderError(f"response_format is not supported: {reason(problem)}.")
        is_users_own = format["type"] == "lark"
        for warning in matcher.get_grammar_warnings()[:1] if is_users_own else ():
            log.warning("Part of a schema cannot be enforced, and is ignored: %s.", reason(warning))
        return Matcher(matcher, vocabulary, tokenizer.vocab_size, None if is_users_own else ends)

    def _make_vocabulary(self, spelt: frozenset[int]) -> tuple[Vocabulary, LLTokenizer, ValueEnds]:
        vocabulary = self._vocabulary_of(spelt)
        spelling = _Spelling(vocabulary, self._size, self._end_tokens)
        tokenizer = LLTokenizer(TokenizerWrapper(spelling), self._size, sorted(self._end_tokens))
        return vocabulary, tokenizer, ValueEnds(spelling.tokens)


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
    """Says which tokens may follow the answer so far, or a `path` of guesses after it.

    llguidance limits the work of each parser. Guesses are tried on a copy, the scout, so that they
    cannot use up the limits of the answer's own parser and so change the answer.
    """

    def __init__(
        self, matcher: LLMatcher, vocabulary: Vocabulary, size: int, ends: ValueEnds | None
    ) -> None:
        self._own, self._scout = matcher, matcher.deep_copy()
        self._vocabulary, self._size, self._value_ends = vocabulary, size, ends
        self._tail = b""  # the last bytes of the answer
        self._scouted: tuple[int, ...] = ()  # the guesses that the scout has consumed
        self._masks: dict[tuple[int, ...], Mask] = {}

    def allowed(self, path: tuple[int, ...]) -> Mask:
        if path not in self._masks:
            matcher = self._after(path) if path else self._own
            mask = self._mask(matcher)
            if self._own.is_error():
                raise OutriderError(f"response_format failed: {_cause(self._own.get_error())}.")
            if matcher and self._value_ends:
                text = self._tail + b"".join(map(self._vocabulary.piece, path))
                after = functools.partial(self._mask_after_text, matcher)
                mask = self._value_ends.narrowed(mask, text[-MOST_DIGITS:], after)
            self._masks[path] = mask
        return self._masks[path]

    def substitutes(self) -> tuple[TokenArray, TokenArray] | None:
        if self._value_ends is None:
            return None
        tokens, substitutes = self._value_ends.substitutes(self.allowed(()))
        return (tokens, substitutes) if len(tokens) else None

    def forced(self, path: tuple[int, ...]) -> int | None:
        if (allowed := self.allowed(path)).sum() == 1:
            return int(allowed.argmax())
        matcher = self._after(path)
        text = matcher.compute_ff_bytes()[:_LOOKED_AT] if matcher else b""
        return next(iter(self._vocabulary.encode(text)), None)

    def advance(self, token: int) -> None:
        self._own.consume_token(token)
        self._tail = (self._tail + self._vocabulary.piece(token))[-MOST_DIGITS:]
        self._masks = {}
        if self._scout.is_error() or not self._after((token,)):
            self._scout = self._own.deep_copy()
        self._scouted = ()

    def accepts(self, text: str) -> bool:
        """Tell whether this text would make the answer whole."""
        scout = self._after(tuple(self._vocabulary.encode(text.encode())))
        return bool(scout and scout.is_accepting())

    def _mask(self, matcher: LLMatcher | None) -> Mask:
        bits = np.frombuffer(matcher.compute_bitmask() if matcher else b"\0", np.uint8)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def _mask_after_text(self, matcher: LLMatcher, text: bytes) -> Mask:
        tokens = self._vocabulary.encode(text)
        if matcher.validate_tokens(tokens) < len(tokens):
            return self._mask(None)
        ahead = matcher.deep_copy()
        ahead.consume_tokens(tokens)
        return self._mask(ahead)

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


def _cause(problem: str) -> str:
    if "Current row has" in problem or "Too many items" in problem:
        return "it allows too many choices at one place. Give it fewer alternatives"
    return reason(problem)

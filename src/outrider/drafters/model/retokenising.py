"""A request's text in the draft model's own tokens."""

from typing import Protocol

from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError
from outrider.image_tokens import ImageToken
from outrider.models.text.vocabulary import VocabularyMap
from outrider.speculation.drafter import Text
from outrider.tokens import shared_length

_LOOK_BEHIND = 4  # draft tokens that are encoded again, as new text may merge with them


class DraftTokens(Protocol):
    tokens: list[int]

    def extend(self, target_tokens: list[int]) -> int:
        """Add committed tokens, and return how many of `tokens` stayed as they were."""

    def tail(self, path: tuple[int, ...]) -> tuple[int, ...]:
        """Return what would stand in place of the last token, if the text went on with `path`."""


class SameTokens:
    """For vocabularies that are nearly the same, or (with no map) the same: token for token."""

    def __init__(self, text: Text, vocab_size: int, mapping: VocabularyMap | None) -> None:
        self._vocab_size = vocab_size
        self._map = mapping
        self.tokens = self._translate(text.tokens[: text.prompt_length])

    def extend(self, target_tokens: list[int]) -> int:
        kept = len(self.tokens)
        self.tokens += self._translate(target_tokens)
        return kept

    def tail(self, path: tuple[int, ...]) -> tuple[int, ...]:
        return (*self.tokens[-1:], *self._translate(list(path)))

    def _translate(self, tokens: list[int]) -> list[int]:
        tokens = [token for token in tokens if not isinstance(token, ImageToken)]
        if (mapping := self._map) is None:
            return [token for token in tokens if token < self._vocab_size]  # padding has no text
        translated: list[int] = []
        for token in tokens:
            same = int(mapping.to_draft[token]) if token < len(mapping.to_draft) else -1
            translated += [same] if same >= 0 else mapping.draft.encode(mapping.target.piece(token))
        return translated


class RetokenisedText:
    """For different vocabularies: the text is encoded anew, and only its end ever again."""

    def __init__(self, text: Text, mapping: VocabularyMap, tokenizer: ChatTokenizer) -> None:
        self._target, self._draft = mapping.target, mapping.draft
        self.tokens = self._in_own_template(text, tokenizer)
        if not self.tokens:
            # The target's special tokens mean nothing to this draft, and are left out.
            data = self._bytes(text.tokens[: text.prompt_length])
            self.tokens = self._draft.tokenizer.opening_tokens + self._draft.encode(data)

    def extend(self, target_tokens: list[int]) -> int:
        tokens, start = self.tokens, len(self.tokens)
        while start > max(0, len(tokens) - _LOOK_BEHIND) and self._draft.piece(tokens[start - 1]):
            start -= 1
        old = tokens[start:]
        new = self._draft.encode(b"".join(map(self._draft.piece, old)) + self._bytes(target_tokens))
        tokens[start:] = new
        return start + shared_length(old, new)

    def tail(self, path: tuple[int, ...]) -> tuple[int, ...]:
        last = self.tokens[-1:]
        if path and last and (piece := self._draft.piece(last[0])):
            return tuple(self._draft.encode(piece + self._bytes(list(path))))
        return (*last, *self._draft.encode(self._bytes(list(path))))

    def _bytes(self, target_tokens: list[int]) -> bytes:
        return b"".join(map(self._target.piece, target_tokens))

    def _in_own_template(self, text: Text, tokenizer: ChatTokenizer) -> list[int]:
        if not text.messages:
            return []
        try:
            tokens = tokenizer.encode_guarded(tokenizer.render_guarded(text.messages))
        except OutriderError:  # it has no template, or one that refuses this conversation
            return []
        return [token for token in tokens if token < len(self._draft.pieces)]

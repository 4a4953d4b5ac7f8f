"""Vocabularies as bytes, so that those of different tokenizers can be compared and translated."""

import enum
import re
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from outrider.models.text.tokenizer import Tokenizer

_NEARLY = 0.97  # the share of each side's ordinary tokens that both must have
_RAW_BYTES = re.compile("([\udc80-\udcff]+)")  # what `surrogateescape` makes of invalid UTF-8


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, spelt: Collection[int] = ()) -> None:
        """`size` is the model's own: a token without a row there is left out.

        The special tokens in `spelt` stand for their spellings, and the others for nothing.
        """
        self.tokenizer = tokenizer
        self.pieces = [tokenizer.bytes_of(token) for token in range(min(size, tokenizer.size))]
        for token in spelt:
            self.pieces[token] = tokenizer.spelling(token).encode()
        # Of two tokens with the same bytes, the one that the tokenizer itself would write wins.
        order = sorted(range(len(self.pieces)), key=lambda t: (not tokenizer.is_fallback(t), -t))
        self.token_of = {self.pieces[token]: token for token in order if self.pieces[token]}
        self._longest = max(map(len, self.token_of), default=0)

    def piece(self, token: int) -> bytes:
        return self.pieces[token] if token < len(self.pieces) else b""

    def encode(self, data: bytes) -> list[int]:
        """Encode bytes from the middle of a text: with nothing added, and nothing normalised.

        They may start or end inside a character. Bytes that no token holds are left out.
        """
        parts = _RAW_BYTES.split(data.decode(errors="surrogateescape"))
        return [token for part in parts if part for token in self._encode_part(part)]

    def _encode_part(self, text: str) -> list[int]:
        data = text.encode(errors="surrogateescape")
        if not _RAW_BYTES.match(text):
            # Some tokenizers put a space before the first word. To avoid that, encode the text
            # after a line feed, and drop the tokens that stand for the line feed.
            for padding in ("", "\n"):
                tokens = self.tokenizer.encode(padding + text)
                pieces = [self.piece(token) for token in tokens]
                for start in range(3 if padding else 1):
                    if all(pieces[start:]) and b"".join(pieces[start:]) == data:
                        return tokens[start:]
        return self._longest_pieces(data)

    def _longest_pieces(self, data: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            end = next((end for end in ends if data[start:end] in self.token_of), None)
            if end is not None:
                tokens.append(self.token_of[data[start:end]])
            start = end or start + 1
        return tokens


class Relation(enum.Enum):
    SAME = "same"  # whatever padding the embeddings have
    NEARLY = "nearly the same"  # added tokens, or moved ids
    DIFFERENT = "different"


class VocabularyMap:
    """The tokens that a target and a draft share: by their bytes or, if special, by their role."""

    def __init__(self, target: Vocabulary, draft: Vocabulary) -> None:
        self.target, self.draft = target, draft
        self.to_draft = _matches(target, draft)  # (target's tokens,), -1 where there is none
        self.to_target = _matches(draft, target)
        self.in_common = len(target.token_of.keys() & draft.token_of.keys())
        self.relation = Relation.DIFFERENT
        if target.tokenizer.has_vocabulary_of(draft.tokenizer):
            self.relation = Relation.SAME
        elif self.in_common >= _NEARLY * max(len(target.token_of), len(draft.token_of)):
            self.relation = Relation.NEARLY
        if self.relation is not Relation.DIFFERENT:
            # In one family, a special token with the same id and spelling has the same role.
            for token in range(min(len(target.pieces), len(draft.pieces))):
                if not target.pieces[token] and len(self._spellings(token)) == 1:
                    self.to_draft[token] = self.to_target[token] = token

    def _spellings(self, token: int) -> set[str]:
        return {side.tokenizer.spelling(token) for side in (self.target, self.draft)}


def _matches(source: Vocabulary, other: Vocabulary) -> NDArray[np.int32]:
    found = np.array([other.token_of.get(piece, -1) for piece in source.pieces], np.int32)
    for role in ("unk_token", "bos_token", "eos_token"):  # if roles share a token, the last wins
        ours, theirs = source.tokenizer.token_for(role), other.tokenizer.token_for(role)
        if ours is None or theirs is None:
            continue
        if ours < len(found) and theirs < len(other.pieces):
            found[ours] = theirs
    return found

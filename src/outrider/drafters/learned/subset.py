"""An output head for only a subset of the vocabulary, which follows the text.

With a large vocabulary the head is most of a draft step. Three quarters of the subset are fixed:
the tokens with the lowest numbers, as a tokenizer learns its most frequent pieces first. The rest
are the most recently used of the context's tokens and of those that the target ranked high. That
part serves Chinese, code and rare names. A token outside the subset is never guessed.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from outrider import _core
from outrider.drafters.learned.draft_head import DraftHead, Numbers, Scores
from outrider.drafters.salted import Salted
from outrider.runners.runtime import Runtime
from outrider.sampling.logits import FloatArray, Row
from outrider.speculation.drafter import Review, Text

LEAST, MOST = 8192, 24576  # tokens in a subset; between those it is an eighth of the vocabulary
# After each token, the target's likeliest next tokens join the subset. Their number is the size of
# the vocabulary divided by this.
_TOP_SHARE = 512


class _Recent:
    """Copies of the head's most recently used rows, each in a slot."""

    def __init__(self, matrices: Sequence[_core.Matrix], slots: int, pool: _core.Pool) -> None:
        q8, self._originals, self._pool = _core.Format.q8, matrices, pool
        self._packed = [
            np.zeros(_core.packed_bytes(q8, slots, matrix.inputs), np.uint8) for matrix in matrices
        ]
        self.copies = [
            _core.Matrix(q8, slots, matrix.inputs, packed)
            for matrix, packed in zip(matrices, self._packed, strict=True)
        ]
        self.rows = np.zeros(0, np.int32)  # by slot, for those that are filled
        self._slot_of = np.full(matrices[0].outputs, -1, np.int32)  # by row
        self._last_use = np.zeros(slots, np.int64)
        self._clock = 0

    def use(self, rows: Numbers) -> None:
        self._clock += 1
        slots = self._slot_of[rows]
        self._last_use[slots[slots >= 0]] = self._clock
        new = np.unique(rows[slots < 0])[: len(self._last_use)]
        if not len(new):
            return
        # The sort is stable, so empty slots are taken in order.
        places = np.sort(np.argsort(self._last_use, kind="stable")[: len(new)]).astype(np.int32)
        filled = len(self.rows)
        self._slot_of[self.rows[places[places < filled]]] = -1
        self.rows = np.pad(self.rows, (0, max(0, int(places[-1]) + 1 - filled)))
        self.rows[places], self._slot_of[new], self._last_use[places] = new, places, self._clock
        for original, packed in zip(self._originals, self._packed, strict=True):
            _core.copy_rows(self._pool, original, new, packed, places)


@dataclass
class _Seen:
    """What is known of one text."""

    length: int = 0  # of the text, when the subset last followed it
    context: Numbers = field(default_factory=lambda: np.zeros(0, np.int32))  # rows, newest last
    outputs: Sequence[Row] = ()  # the target's logits in its last pass, not yet ranked


class SubsetHead(DraftHead):
    """Args:
    matrices: The output head, and any other matrices that have a row for each of its tokens.
    ids: The target's token for each row, if the drafter has a vocabulary of its own.
    """

    def __init__(
        self,
        matrices: Sequence[_core.Matrix],
        ids: Numbers | None,
        vocab_size: int,
        runtime: Runtime,
    ) -> None:
        self._matrices, self._ids, self._runtime = matrices, ids, runtime
        rows = matrices[0].outputs
        self.size = min(max(vocab_size // 8, LEAST), MOST, rows)
        self._is_whole = self.size == rows
        self._fixed = self.size * 3 // 4 // _core.TILE * _core.TILE
        self._slots, self._top = self.size - self._fixed, max(8, vocab_size // _TOP_SHARE)
        self._tokens = np.arange(rows, dtype=np.int32) if ids is None else ids
        self._row_of = np.full(vocab_size, -1, np.int32)
        self._row_of[self._tokens] = np.arange(rows)
        slots, pool = self._slots, runtime.pool
        self._recent = Salted(lambda _: _Recent(matrices, slots, pool))
        self._seen: weakref.WeakKeyDictionary[Text, _Seen] = weakref.WeakKeyDictionary()

    def review(self, text: Text, review: Review) -> None:
        """Keep the logits after the accepted tokens. They are ranked only if guesses are wanted."""
        if not self._is_whole:
            accepted = set(text.tokens[-len(review) - 1 :])
            outputs = [row for token, row in review if token in accepted]
            self._seen.setdefault(text, _Seen()).outputs = outputs

    def follow(self, texts: Sequence[Text]) -> None:
        """Bring the subset up to date. Texts that share one also share its slots."""
        for text in () if self._is_whole else texts:
            seen = self._seen.setdefault(text, _Seen())
            if seen.length == len(text.tokens):
                continue
            context = np.concatenate([seen.context, self._rows(text.tokens[seen.length :])])
            seen.length, seen.context = len(text.tokens), context[-self._slots // 2 :]
            top, share = max(4, self._top // len(texts)), max(1, self._slots // 2 // len(texts))
            ranked = [token for row in seen.outputs for token, _ in row.best(top)]
            seen.outputs = ()
            self._recent[text.salt].use(np.concatenate([self._rows(ranked), context[-share:]]))

    def scores(self, salt: str | None, x: FloatArray, matrix: int = 0) -> list[Scores]:
        parts, ids = [self._matrices[matrix]], self._ids
        if not self._is_whole:
            recent, parts = self._recent[salt], [parts[0].rows(0, self._fixed)]
            if len(recent.rows):
                parts.append(recent.copies[matrix].rows(0, len(recent.rows)))
            ids = np.concatenate([self._tokens[: self._fixed], self._tokens[recent.rows]])
        return [Scores(logits, ids) for logits in self._runtime.multiply(x, *parts)]

    def forget(self) -> None:
        self._recent.clear()

    def _rows(self, tokens: Sequence[int]) -> Numbers:
        """Return the rows of those tokens that the head has, but not in its fixed part."""
        rows = self._row_of[np.array(tokens, np.intp)]
        return rows[rows >= self._fixed]

"""What `Embedder` and `Reranker` need of a library, and how they cut their work into batches."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from outrider.errors import PromptTooLong
from outrider.sampling.logits import FloatArray

Item = str | tuple[str, str]  # a text to embed, or a query and a document

BATCH_TOKENS, BATCH_ITEMS = 512, 32  # a chat may have to wait for one batch


class Encoder(Protocol):
    max_context: int
    weight_bytes: int

    def lengths(self, items: Sequence[Item], role: str | None) -> list[int]:
        """Count each item's tokens. A `role` is "query" or "document", for a model's prompts."""

    def run(self, items: Sequence[Item], role: str | None) -> FloatArray:
        """Return a row for each item. One that is too long loses its end."""


class Job:
    """The work of one call, as batches. A server lets chats run between them."""

    def __init__(
        self, encoder: Encoder, items: Sequence[Item], role: str | None, truncate: bool, name: str
    ) -> None:
        lengths, most = encoder.lengths(items, role) if items else [], encoder.max_context
        for number, length in enumerate(lengths, 1):
            if length > most and not truncate:
                text = f"Text {number} has {length:,} tokens, but {name} reads {most:,}. Split it."
                raise PromptTooLong(text, length, most)
        self._lengths = [min(length, most) for length in lengths]
        self.tokens = sum(self._lengths)
        self._encoder, self._items, self._role = encoder, items, role
        self._rows: dict[int, FloatArray] = {}

    def batches(self) -> Iterator[list[int]]:
        """Yield the items' numbers, with those of like length together, as they are padded."""
        batch: list[int] = []
        for number in sorted(range(len(self._items)), key=self._lengths.__getitem__):
            is_full = (len(batch) + 1) * self._lengths[number] > BATCH_TOKENS
            if batch and (is_full or len(batch) == BATCH_ITEMS):
                yield batch
                batch = []
            batch.append(number)
        if batch:
            yield batch

    def run(self, batch: list[int]) -> None:
        rows = self._encoder.run([self._items[number] for number in batch], self._role)
        self._rows |= zip(batch, rows, strict=True)

    def result(self) -> FloatArray:
        """Run the batches that are left, and return a row for each item."""
        for batch in self.batches():
            if batch[0] not in self._rows:
                self.run(batch)
        rows = [self._rows[number] for number in range(len(self._items))]
        return np.stack(rows) if rows else np.empty((0, 0), np.float32)


def normalised(rows: FloatArray) -> FloatArray:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.maximum(lengths, 1e-12), np.float32)

"""What both kinds of heads learn from, and what the training loop needs of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from outrider.runners.protocol import ModelRunner
from outrider.training.recorder import Example

_DRAFT_VOCABULARY = 8192  # or a sixth of the target's, if that is more


class Lesson(NamedTuple):
    """An example on the training device."""

    tokens: Tensor
    states: Tensor
    final: Tensor
    top: Tensor

    @classmethod
    def of(cls, example: Example, device: torch.device) -> "Lesson":
        tokens, states, final, top = (torch.from_numpy(part).to(device) for part in example)
        floats = (bits.view(torch.bfloat16).float() for bits in (states, final))
        return cls(tokens.long(), next(floats), next(floats), top.long())


@dataclass(frozen=True)
class Teacher:
    """The target's side: the tokens that heads may guess, and its own output head for those."""

    target: ModelRunner
    layers: list[int]
    ids: Tensor  # (draft vocabulary,), ascending
    head: Tensor  # (draft vocabulary, hidden)

    @classmethod
    def of(
        cls, target: ModelRunner, layers: list[int], ids: Tensor, device: torch.device
    ) -> "Teacher":
        whole = target.output_head()
        head = torch.from_numpy(np.stack([whole.row(token) for token in ids.tolist()]))
        return cls(target, layers, ids.to(device), head.to(device))

    def distribution(self, final: Tensor) -> Tensor:
        return (final @ self.head.T).softmax(dim=-1)

    def embeddings(self, tokens: Tensor) -> Tensor:
        rows = np.stack([self.target.embedding(token) for token in tokens.tolist()])
        return torch.from_numpy(rows).to(tokens.device)


def likeliest_tokens(answers: Iterable[NDArray[np.int32]], vocab_size: int) -> Tensor:
    """Choose the draft vocabulary. Tokenizers number common pieces first, which fills the gaps."""
    counts = np.bincount(np.concatenate(list(answers)), minlength=vocab_size)
    size = min(vocab_size, max(_DRAFT_VOCABULARY, vocab_size // 6))
    score = counts + size / (size / 2 + np.arange(vocab_size))
    return torch.from_numpy(np.sort(np.argsort(-score)[:size]))


class Student(nn.Module):
    """Heads in training. The first lessons show it the scale of the target's states."""

    learning_rate: float

    def __init__(self, teacher: Teacher, first_lessons: list[Lesson]) -> None:
        super().__init__()
        self.teacher = teacher

    def loss(self, lesson: Lesson, thorough: bool) -> Tensor:
        """Sum over the answer. Unless `thorough`, only the first guess after a root is trained."""
        raise NotImplementedError

    def first_logits(self, lesson: Lesson) -> Tensor:
        """Return (answer - 1, draft vocabulary): the guess at each answer token but the first."""
        raise NotImplementedError

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the config and the tensors of a published format."""
        raise NotImplementedError


def cross_entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, wanted, reduction="sum")

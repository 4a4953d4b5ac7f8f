"""What all learned drafters learn from, and what the training loop needs of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from outrider import _core
from outrider.drafters.protocol import RunningTarget
from outrider.sampling.logits import FloatArray
from outrider.training.recorder import UNANSWERED, Example

_LONGEST_LESSON = 1024  # tokens; of a longer conversation only the end is learned
_DRAFT_VOCABULARY = 8192  # or a sixth of the target's, if that is more
_FREQUENT, _RANDOM = 1500, 300  # tokens that a loss covers, beside the lesson's own
_STATE_WEIGHT = 25.0  # of the distance from the target's state, beside the cross-entropy
_RIDGE = 3e-3


class Lesson(NamedTuple):
    """An example on the training device. All its tensors have one row for each token."""

    tokens: Tensor
    top: Tensor  # the target's likeliest next token, or UNANSWERED
    states: Mapping[int, Tensor]  # by layer
    first: int  # the rows before it are the same in all examples, so they are not learned

    @classmethod
    def of(cls, example: Example, shared: int, device: torch.device) -> "Lesson":
        start = max(0, len(example.top) - _LONGEST_LESSON)
        tokens, top = (
            torch.from_numpy(part[start:]).to(device).long()
            for part in (example.tokens[:-1], example.top)
        )
        states = {
            layer: torch.from_numpy(bits[start:]).to(device).view(torch.bfloat16).float()
            for layer, bits in example.states.items()
        }
        return cls(tokens, top, states, max(0, min(shared - start, len(top) - 3)))

    @property
    def final(self) -> Tensor:
        return self.states[max(self.states)]

    @property
    def is_answer(self) -> Tensor:
        """For each row from `first` to the last but one: whether decoding would draft from it."""
        answered = self.top[self.first :] != UNANSWERED
        return answered[:-1] & answered[1:]


class Distillation(NamedTuple):
    """What the target made of a lesson's rows, from the one after `first` on."""

    head: Tensor  # (tokens, hidden), for a sample of the vocabulary
    probabilities: Tensor  # (rows, tokens)
    final: Tensor  # (rows, hidden)

    def cross_entropy(self, normed: Tensor, skipped: int = 0) -> Tensor:
        wanted = self.probabilities[skipped:]
        return nn.functional.cross_entropy(normed @ self.head.T, wanted, reduction="sum")

    def loss(self, normed: Tensor, skipped: int = 0) -> Tensor:
        """Add the distance from the target's state, which teaches more than its tokens alone."""
        spread = self.final.std()
        distance = nn.functional.smooth_l1_loss(normed / spread, self.final[skipped:] / spread)
        return self.cross_entropy(normed, skipped) + _STATE_WEIGHT * len(normed) * distance


@dataclass(frozen=True)
class Teacher:
    """The target's side. `ids` and `head` are for drafters with a vocabulary of their own."""

    host: RunningTarget
    output_head: _core.Matrix  # a runner on torch makes it anew for each call
    frequent: Tensor
    ids: Tensor  # (draft vocabulary,), ascending
    head: Tensor  # (draft vocabulary, hidden)

    @classmethod
    def of(
        cls, host: RunningTarget, examples: Iterable[Example], device: torch.device
    ) -> "Teacher":
        """Choose the draft vocabulary: the tokens that are most frequent in the examples.

        Among the others low ids come first, as tokenizers give those to common pieces.
        """
        vocab_size = host.runner.vocab_size
        counts = np.bincount(np.concatenate([e.tokens for e in examples]), minlength=vocab_size)
        size = min(vocab_size, max(_DRAFT_VOCABULARY, vocab_size // 6))
        ranked = np.argsort(-counts - size / (size / 2 + np.arange(vocab_size)))
        frequent = torch.from_numpy(ranked[:_FREQUENT]).to(device)
        ids = torch.from_numpy(np.sort(ranked[:size])).to(device)
        output_head = host.runner_with_states.output_head()
        return cls(host, output_head, frequent, ids, _rows(output_head.row, ids))

    def distillation(self, lesson: Lesson) -> Distillation:
        """Score a sample of the vocabulary, as all of it would take far longer than the layer."""
        drawn = self.ids[torch.randint(len(self.ids), (_RANDOM,))]
        tokens = torch.unique(torch.cat([self.frequent, drawn, lesson.tokens, lesson.top.clamp(0)]))
        head, final = _rows(self.output_head.row, tokens), lesson.final[lesson.first + 1 :]
        return Distillation(head, (final @ head.T).softmax(dim=-1), final)

    def embeddings(self, tokens: Tensor) -> Tensor:
        return _rows(self.host.runner_with_states.embedding, tokens)

    def best_of_draft_vocabulary(self, normed: Tensor) -> Tensor:
        return self.ids[(normed @ self.head.T).argmax(dim=1)]


def _rows(row_of: Callable[[int], FloatArray], tokens: Tensor) -> Tensor:
    rows = np.stack(list(map(row_of, tokens.tolist())))
    return torch.from_numpy(rows).to(tokens.device)


class Student(nn.Module):
    """A drafter in training. Its starting weights are fitted to `first_lessons`."""

    def __init__(self, teacher: Teacher, first_lessons: Sequence[Lesson]) -> None:
        super().__init__()
        self.teacher = teacher

    @staticmethod
    def layers(count: int) -> list[int]:
        """Name the states that it learns from. The last must be the final state, `count`."""
        return [count]

    def parameter_groups(self) -> list[dict[str, Any]]:
        """A step changes each matrix by about a hundredth of its size, whatever that is."""
        sizes = [float(weight.detach().square().mean().sqrt()) for weight in self.parameters()]
        return [
            {"params": [weight], "lr": 1e-2 * max(size, 0.02), "weight_decay": 0.0}
            for weight, size in zip(self.parameters(), sizes, strict=True)
        ]

    def loss(self, lesson: Lesson, thorough: bool) -> Tensor:
        """Sum over the rows. Unless `thorough`, only the first guess after a root is trained."""
        raise NotImplementedError

    def first_guesses(self, lesson: Lesson) -> Tensor:
        """Return a guess at the token two places on, for the rows of `Lesson.is_answer`."""
        raise NotImplementedError

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the config and the tensors of a published format."""
        raise NotImplementedError


def head_size_for(hidden: int) -> int:
    """Choose the size of the attention heads in a layer that is made anew."""
    return next(size for size in (64, 32, 16, 8) if hidden % size == 0)


def column_sizes(states: Iterable[Tensor]) -> Tensor:
    return torch.cat(list(states)).square().mean(dim=0).sqrt() + 1e-6


def unit_rows(x: Tensor) -> Tensor:
    return nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)


def ridge_regression(pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """Return the matrix, (outputs, inputs), that best maps each pair's first to its second.

    It takes seconds, and guesses as well as many minutes of training from random weights.
    """
    squares = products = torch.tensor(0.0)
    for x, y in pairs:
        # A few tokens have states that are a hundred times the usual size, and would rule the fit.
        usual = y.norm(dim=1) <= 3 * y.norm(dim=1).median()
        squares, products = squares + x[usual].T @ x[usual], products + x[usual].T @ y[usual]
    squares.diagonal().add_(_RIDGE * squares.diagonal().mean())
    solution: Tensor = torch.linalg.solve(squares.cpu().double(), products.cpu().double())
    return solution.T.float().contiguous().to(squares.device)

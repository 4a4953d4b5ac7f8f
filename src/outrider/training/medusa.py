"""Medusa heads in training. They are written in vLLM's format, which has a draft vocabulary."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from outrider.training.student import Lesson, Student, Teacher

_HEADS, _BLOCKS = 3, 2
_DECAY = 0.6  # of a head's weight in the loss, against the head before


class _Head(nn.Module):
    """Its output matrix is the target's head times a learned square matrix, `turn`.

    There is too little training text to learn a whole output matrix.
    """

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(_BLOCKS))
        self.turn = nn.Parameter(torch.zeros(hidden, hidden))


class MedusaStudent(Student):
    mean: Tensor
    spread: Tensor

    def __init__(self, teacher: Teacher, first_lessons: Sequence[Lesson]) -> None:
        super().__init__(teacher, first_lessons)
        # Inputs are standardised while training. Export folds that into the weights.
        states = torch.cat([lesson.final[lesson.first :] for lesson in first_lessons])
        self.register_buffer("mean", states.mean(dim=0))
        self.register_buffer("spread", states.std(dim=0).nan_to_num(1) + 1e-3)
        self._heads = [_Head(len(self.mean)) for _ in range(_HEADS)]
        self.heads = nn.ModuleList(self._heads)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters()), "lr": 1e-3, "weight_decay": 0.1}]

    def loss(self, lesson: Lesson, thorough: bool) -> Tensor:
        wanted, final = self.teacher.distillation(lesson), lesson.final[lesson.first :]
        losses = [
            _DECAY**i * wanted.cross_entropy(self._output(head, final[: -1 - i]), i)
            for i, head in enumerate(self._heads[: None if thorough else 1])
        ]
        return torch.stack(losses).sum()

    def first_guesses(self, lesson: Lesson) -> Tensor:
        final = lesson.final[lesson.first : -1][lesson.is_answer]
        return self.teacher.best_of_draft_vocabulary(self._output(self._heads[0], final))

    def _output(self, head: _Head, x: Tensor) -> Tensor:
        for block in head.blocks:
            standard = nn.functional.dropout((x - self.mean) / self.spread, 0.1, self.training)
            x = x + nn.functional.silu(block(standard))
        return x @ self._turn(head).T

    def _turn(self, head: _Head) -> Tensor:
        return head.turn / self.spread + 0.3 * torch.eye(len(self.mean), device=self.mean.device)

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {"token_map": self.teacher.ids}
        for i, head in enumerate(self._heads):
            tensors[f"lm_heads.{i}.weight"] = self.teacher.head @ self._turn(head)
            for j, block in enumerate(head.blocks):
                assert isinstance(block, nn.Linear)
                weight = block.weight / self.spread
                tensors[f"blocks.{i}.layers.{j}.weight"] = weight
                tensors[f"blocks.{i}.layers.{j}.bias"] = block.bias - weight @ self.mean
        config = {
            "architectures": ["MedusaModel"],
            "model_type": "medusa",
            "hidden_size": len(self.mean),
            "vocab_size": self.teacher.host.runner.vocab_size,
            "truncated_vocab_size": len(self.teacher.ids),
            "num_heads": _HEADS,
            "num_hidden_layers": _BLOCKS,
            "medusa_fc_bias": True,
        }
        return config, tensors

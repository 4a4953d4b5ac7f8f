"""An EAGLE-3 layer in training, under the names of the original checkpoint format."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from outrider.architectures.drafters.eagle3 import default_layers
from outrider.runners.transformers.device.program import rotated
from outrider.training.student import (
    Lesson,
    Student,
    Teacher,
    column_sizes,
    head_size_for,
    ridge_regression,
    unit_rows,
)

_DEPTH = 3  # guesses in a row that a thorough lesson trains
_DECAY = 0.7  # of a depth's weight in the loss, against the one before
_THETA, _EPSILON = 10_000.0, 1e-6

Keys = tuple[Tensor, Tensor]  # and values, each (heads, positions, head size)


class EagleStudent(Student):
    scale: Tensor

    def __init__(self, teacher: Teacher, first_lessons: Sequence[Lesson]) -> None:
        super().__init__(teacher, first_lessons)
        hidden = teacher.head.shape[1]
        self._size = head_size_for(hidden)
        self._heads, self._inner = hidden // self._size, 3 * hidden // 16 * 8
        self._layers = default_layers(teacher.host.runner_with_states.layers)
        # The three layers differ in scale by far. Export folds the correction into `fc`.
        sizes = column_sizes(self._states(lesson)[lesson.first :] for lesson in first_lessons[:32])
        self.register_buffer("scale", 1 / sizes)
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(2 * hidden, hidden, bias=False) for _ in range(3)
        )
        self.o_proj = nn.Linear(hidden, hidden, bias=False)
        self.gate_proj, self.up_proj = (
            nn.Linear(hidden, self._inner, bias=False) for _ in range(2)
        )
        self.down_proj = nn.Linear(self._inner, hidden, bias=False)
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm, self.norm = (
            nn.RMSNorm(hidden, _EPSILON) for _ in range(4)
        )
        self._initialise(first_lessons)

    @staticmethod
    def layers(count: int) -> list[int]:
        return [*default_layers(count), count]

    def _states(self, lesson: Lesson) -> Tensor:
        return torch.cat([lesson.states[layer][:-1] for layer in self._layers], dim=1)

    @torch.no_grad()
    def _initialise(self, lessons: Sequence[Lesson]) -> None:
        """Begin as the best linear map from the token and the states to the next final state.

        The newest token reaches the layer only through attention. So each position starts by
        attending to itself, and its value holds the token's share of that map.
        """
        gains, hidden = column_sizes(lesson.final for lesson in lessons), len(self.norm.weight)

        def pair(lesson: Lesson) -> tuple[Tensor, Tensor]:
            embedded = unit_rows(self.teacher.embeddings(lesson.tokens[1:]))
            inputs = torch.cat([embedded, self._states(lesson) * self.scale], dim=1)
            return inputs[lesson.first :], lesson.final[lesson.first + 1 :] / gains

        best_map = ridge_regression(map(pair, lessons))
        of_token, of_states = best_map[:, :hidden], best_map[:, hidden:]
        self.fc.weight.copy_(of_states)
        self.k_proj.weight.normal_(0, hidden**-0.5)
        self.q_proj.weight.copy_(self.k_proj.weight)
        self.v_proj.weight.copy_(torch.cat([of_token, 0 * of_token], dim=1))
        self.o_proj.weight.copy_(torch.eye(hidden))
        self.down_proj.weight.zero_()
        self.norm.weight.copy_(gains)

    def loss(self, lesson: Lesson, thorough: bool) -> Tensor:
        wanted = self.teacher.distillation(lesson)
        losses = [
            _DECAY**depth * wanted.loss(normed, depth)
            for depth, normed in enumerate(self.unroll(lesson, _DEPTH if thorough else 1))
        ]
        return torch.stack(losses).sum()

    def first_guesses(self, lesson: Lesson) -> Tensor:
        return self.teacher.best_of_draft_vocabulary(self.unroll(lesson, 1)[0][lesson.is_answer])

    def unroll(self, lesson: Lesson, depths: int) -> list[Tensor]:
        """Draft from every token at once, as decoding would ("training-time test").

        A draft attends to the text up to its root, and then only to its own earlier steps.
        """
        embedded = self.input_layernorm(self.teacher.embeddings(lesson.tokens[1:]))
        hidden, first = self.fc(self._states(lesson) * self.scale), lesson.first
        positions = torch.arange(len(hidden), device=hidden.device)
        joined = torch.cat([embedded, self.hidden_norm(hidden)], dim=1)
        text, own = self._keys(joined, positions), list[Keys]()
        hidden, joined, roots, outputs = hidden[first:], joined[first:], positions[first:], []
        for depth in range(min(depths, len(roots))):
            if depth:
                hidden, roots = hidden[:-1], roots[:-1]
                joined = torch.cat([embedded[roots + depth], self.hidden_norm(hidden)], dim=1)
                own = [(k[:, :-1], v[:, :-1]) for k, v in own] + [self._keys(joined, roots + depth)]
            queries = self._with_rope(self._split(self.q_proj(joined)), roots + depth)
            hidden = hidden + self.o_proj(_attend(queries, text, positions > roots[:, None], own))
            normed = self.post_attention_layernorm(hidden)
            gated = nn.functional.silu(self.gate_proj(normed)) * self.up_proj(normed)
            hidden = hidden + self.down_proj(gated)
            outputs.append(self.norm(hidden))
        return outputs

    def _keys(self, joined: Tensor, positions: Tensor) -> Keys:
        keys = self._with_rope(self._split(self.k_proj(joined)), positions)
        return keys, self._split(self.v_proj(joined))

    def _split(self, x: Tensor) -> Tensor:
        return x.view(len(x), self._heads, self._size).transpose(0, 1)

    def _with_rope(self, x: Tensor, positions: Tensor) -> Tensor:
        pairs = torch.arange(0, self._size, 2, device=x.device)
        return rotated(x, positions[:, None] * _THETA ** (-pairs / self._size))

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        ids, vocab_size = self.teacher.ids, self.teacher.host.runner.vocab_size
        tensors = {
            "fc.weight": self.fc.weight * self.scale,
            "norm.weight": self.norm.weight,
            "lm_head.weight": self.teacher.head,
            "d2t": ids - torch.arange(len(ids), device=ids.device),
            "t2d": torch.isin(torch.arange(vocab_size, device=ids.device), ids),
        }
        for name, weight in self.named_parameters():
            if name in ("q_proj.weight", "k_proj.weight", "v_proj.weight", "o_proj.weight"):
                tensors[f"midlayer.self_attn.{name}"] = weight
            elif name in ("gate_proj.weight", "up_proj.weight", "down_proj.weight"):
                tensors[f"midlayer.mlp.{name}"] = weight
            elif name not in tensors:
                tensors[f"midlayer.{name}"] = weight
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "hidden_size": len(self.norm.weight),
            "intermediate_size": self._inner,
            "num_hidden_layers": 1,
            "num_attention_heads": self._heads,
            "num_key_value_heads": self._heads,
            "head_dim": self._size,
            "rms_norm_eps": _EPSILON,
            "rope_theta": _THETA,
            "max_position_embeddings": self.teacher.host.runner.max_context,
            "vocab_size": vocab_size,
            "draft_vocab_size": len(ids),
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": self._layers},
        }
        return config, tensors


def _attend(queries: Tensor, text: Keys, unseen: Tensor, own: list[Keys]) -> Tensor:
    queries = queries * queries.shape[-1] ** -0.5
    scores = [(queries @ text[0].mT).masked_fill(unseen, -torch.inf)]
    scores += [(queries * keys).sum(dim=-1, keepdim=True) for keys, _ in own]
    weights, length = torch.cat(scores, dim=-1).softmax(dim=-1), unseen.shape[1]
    attended = weights[..., :length] @ text[1]
    for step, (_, values) in enumerate(own, length):
        attended = attended + weights[..., step, None] * values
    return attended.transpose(0, 1).flatten(1)

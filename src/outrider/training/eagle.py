"""An EAGLE-3 layer in training, under the names of the original checkpoint format."""

from typing import Any

import torch
from torch import Tensor, nn

from outrider.training.student import Lesson, Student, Teacher, cross_entropy

_DEPTH = 3  # guesses in a row that a thorough lesson trains
_DECAY = 0.7  # of a depth's weight in the loss, against the one before
_THETA, _EPSILON = 10_000.0, 1e-6

Keys = tuple[Tensor, Tensor]  # and values, each (heads, positions, head size)


class EagleStudent(Student):
    learning_rate = 1e-3
    scale: Tensor

    def __init__(self, teacher: Teacher, first_lessons: list[Lesson]) -> None:
        super().__init__(teacher, first_lessons)
        hidden = teacher.head.shape[1]
        self._size = next(size for size in (64, 32, 16, 8) if hidden % size == 0)
        self._heads, self._inner = hidden // self._size, 3 * hidden // 16 * 8
        # The three layers differ in scale by far. Export folds the correction into `fc`.
        states = torch.cat([lesson.states[-len(lesson.final) :] for lesson in first_lessons])
        self.register_buffer("scale", 1 / (states.square().mean(dim=0).sqrt() + 1e-6))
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
        self._start_well(first_lessons)

    @torch.no_grad()
    def _start_well(self, lessons: list[Lesson]) -> None:
        """Minutes of training cannot find what a good start gives for nothing.

        The newest token reaches the layer only through attention. So each position starts by
        attending to itself, and passes its embedding on unchanged.
        """
        identity = torch.eye(len(self.norm.weight))
        self.k_proj.weight.normal_(0, (2 * len(identity)) ** -0.5)
        self.q_proj.weight.copy_(self.k_proj.weight)
        self.v_proj.weight.copy_(torch.cat([identity, 0 * identity], dim=1))
        self.o_proj.weight.copy_(identity)
        self.norm.weight.fill_(float(lessons[0].final.abs().median()))

    def loss(self, lesson: Lesson, thorough: bool) -> Tensor:
        wanted = self.teacher.distribution(lesson.final)
        losses = [
            _DECAY**depth * cross_entropy(logits, wanted[1 + depth :])
            for depth, logits in enumerate(self.unroll(lesson, _DEPTH if thorough else 1))
        ]
        return torch.stack(losses).sum()

    def first_logits(self, lesson: Lesson) -> Tensor:
        return self.unroll(lesson, 1)[0]

    def unroll(self, lesson: Lesson, depths: int) -> list[Tensor]:
        """Draft from every answer token at once, as decoding would ("training-time test").

        A draft attends to the text up to its root, and then only to its own earlier steps.
        """
        embedded = self.input_layernorm(self.teacher.embeddings(lesson.tokens[1:-1]))
        states = nn.functional.dropout(lesson.states[:-1] * self.scale, 0.1, self.training)
        hidden, first = self.fc(states), len(lesson.tokens) - 1 - len(lesson.final)
        positions = torch.arange(len(hidden), device=hidden.device)
        joined = torch.cat([embedded, self.hidden_norm(hidden)], dim=1)
        text, own = self._keys(joined, positions), list[Keys]()
        hidden, joined, roots, logits = hidden[first:], joined[first:], positions[first:], []
        for depth in range(min(depths, len(roots))):
            if depth:
                hidden, roots = hidden[:-1], roots[:-1]
                joined = torch.cat([embedded[roots + depth], self.hidden_norm(hidden)], dim=1)
                own = [(k[:, :-1], v[:, :-1]) for k, v in own] + [self._keys(joined, roots + depth)]
            queries = self._turned(self._split(self.q_proj(joined)), roots + depth)
            hidden = hidden + self.o_proj(_attend(queries, text, positions > roots[:, None], own))
            normed = self.post_attention_layernorm(hidden)
            gated = nn.functional.silu(self.gate_proj(normed)) * self.up_proj(normed)
            hidden = hidden + self.down_proj(gated)
            logits.append(self.norm(hidden) @ self.teacher.head.T)
        return logits

    def _keys(self, joined: Tensor, positions: Tensor) -> Keys:
        keys = self._turned(self._split(self.k_proj(joined)), positions)
        return keys, self._split(self.v_proj(joined))

    def _split(self, x: Tensor) -> Tensor:
        return x.view(len(x), self._heads, self._size).transpose(0, 1)

    def _turned(self, x: Tensor, positions: Tensor) -> Tensor:
        pairs = torch.arange(0, self._size, 2, device=x.device)
        angles = positions[:, None] * _THETA ** (-pairs / self._size)
        (a, b), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        ids, vocab_size = self.teacher.ids, self.teacher.target.vocab_size
        tensors = {
            "fc.weight": self.fc.weight * self.scale,
            "norm.weight": self.norm.weight,
            "lm_head.weight": self.teacher.head,
            "d2t": ids - torch.arange(len(ids), device=ids.device),
            "t2d": torch.isin(torch.arange(vocab_size, device=ids.device), ids),
        }
        for name, weight in self.named_parameters():
            if name not in tensors:
                block = "self_attn." if name[1] == "_" else "mlp." if "_proj" in name else ""
                tensors[f"midlayer.{block}{name}"] = weight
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
            "max_position_embeddings": self.teacher.target.max_context,
            "vocab_size": vocab_size,
            "draft_vocab_size": len(ids),
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": self.teacher.layers},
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

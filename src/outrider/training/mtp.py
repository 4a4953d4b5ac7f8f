"""An MTP layer in training. It starts as a copy of the target's last layer of attention."""

import contextlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from outrider import _core
from outrider.architectures import architecture_of
from outrider.architectures.drafters.mtp import MtpLayer
from outrider.architectures.llama import Llama
from outrider.architectures.protocol import Weights
from outrider.architectures.weight import Weight
from outrider.drafters.protocol import RunningTarget
from outrider.errors import OutriderError
from outrider.files.config import Config
from outrider.runners.transformers.device.program import TorchProgram, TorchWeights
from outrider.training.student import (
    Lesson,
    Student,
    Teacher,
    column_sizes,
    head_size_for,
    ridge_regression,
    unit_rows,
)

_OWN_STATES = 0.5  # in a thorough lesson, the share of rows that read the layer's own output


class MtpStudent(Student):
    """Only its matrices are trained. Its norms and biases stay as they begin."""

    def __init__(self, teacher: Teacher, first_lessons: Sequence[Lesson]) -> None:
        super().__init__(teacher, first_lessons)
        host, device = teacher.host, teacher.head.device
        if copied := _copy_of_last_layer(host):
            self._layer, tensors = copied
            # `fc` learns to predict this layer's input in the target, at the next token.
            wanted = [lesson.states[host.runner_with_states.layers - 1] for lesson in first_lessons]
        else:
            self._layer, tensors = _new_llama_layer(host)
            tensors["norm"] = column_sizes(lesson.final for lesson in first_lessons)
            wanted = [lesson.final / tensors["norm"] for lesson in first_lessons]
        model = self._layer.model
        tensors["input_norms"] = torch.full([2 * model.hidden_size], 1.0 - model.NORM_OFFSET)
        tensors["fc"] = ridge_regression(
            (self._normed_inputs(lesson)[lesson.first :], states[lesson.first + 1 :])
            for lesson, states in zip(first_lessons, wanted, strict=True)
        )
        self._tensors = {
            name: nn.Parameter(tensor.to(device)) if tensor.dim() == 2 else tensor
            for name, tensor in tensors.items()
        }
        self.matrices = nn.ParameterList(t for t in self._tensors.values() if t.dim() == 2)
        number = self._layer.number
        self._program = TorchProgram([(model.shape(number), model.rules[number])], device)
        self._ports = self._layer.list_operations(
            cast(_core.Program, self._program), cast(Weights, TorchWeights(self._tensors))
        )

    @staticmethod
    def layers(count: int) -> list[int]:
        return [count - 1, count]

    def loss(self, lesson: Lesson, thorough: bool) -> Tensor:
        states = lesson.final[:-1]
        if thorough:  # past the first guess there is no state of the target's, only its own
            with torch.no_grad():
                own = torch.cat([states[:1], self.outputs(lesson, states)[:-1]])
            states = torch.where(torch.rand_like(states[:, :1]) < _OWN_STATES, own, states)
        return self.teacher.distillation(lesson).loss(self.outputs(lesson, states)[lesson.first :])

    def first_guesses(self, lesson: Lesson) -> Tensor:
        host, outputs = self.teacher.host, self.outputs(lesson, lesson.final[:-1])
        normed = outputs[lesson.first :][lesson.is_answer]
        logits = (
            host.runtime.multiply(rows.cpu().numpy(), self.teacher.output_head)
            for rows in torch.split(normed, _core.MOST_ROWS)
        )
        best = np.concatenate([rows.argmax(axis=1) for rows in logits])
        return torch.from_numpy(best).to(normed.device)

    def outputs(self, lesson: Lesson, states: Tensor) -> Tensor:
        """Pair each state with the token after it, and estimate the state at that token."""
        joined = torch.cat([self.teacher.embeddings(lesson.tokens[1:]), states], dim=1)
        return self._program.run(self._ports.joined, joined)[self._ports.normed]

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors: dict[str, Tensor] = {}
        for name, weight in self._layer.weights().items():
            parts = torch.split(self._tensors[name], list(weight.parts.values()))
            tensors |= dict(zip(weight.parts, parts, strict=True))
        config = {**self._layer.model.config.values, "mtp_num_hidden_layers": 1}
        config.pop("quantization_config", None)
        return config, tensors

    def _normed_inputs(self, lesson: Lesson) -> Tensor:
        halves = self.teacher.embeddings(lesson.tokens[1:]), lesson.final[:-1]
        return torch.cat(list(map(unit_rows, halves)), dim=1)


def _copy_of_last_layer(host: RunningTarget) -> tuple[MtpLayer, dict[str, Tensor]] | None:
    """Return None unless it is a dense layer that can stand alone.

    Experts are left out: each would see too few tokens to learn from.
    """
    with contextlib.suppress(OutriderError):
        layer = MtpLayer(architecture_of(host.checkpoint))
        model, number = layer.model, layer.number
        weights = model.layer_weights_under(f"model.layers.{number}.", number)
        weights["norm"] = model.weights()["norm"]
        if f"{number}.router" not in weights:
            stored = host.checkpoint.tensors()
            return layer, {
                name: torch.cat(
                    [torch.tensor(stored.read(part, w, 0, rows)) for part, rows in w.parts.items()]
                )
                for name, w in weights.items()
            }
    return None


def _new_llama_layer(host: RunningTarget) -> tuple[MtpLayer, dict[str, Tensor]]:
    """It begins by passing its input on unchanged."""
    runner, hidden = host.runner_with_states, host.runner_with_states.hidden_size
    size = head_size_for(hidden)
    values = {
        "model_type": "llama",
        "vocab_size": runner.vocab_size,
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_hidden_layers": runner.layers,
        "num_attention_heads": hidden // size,
        "max_position_embeddings": runner.max_context,
    }
    layer = MtpLayer(Llama(Config(host.checkpoint.config.path, values)))

    def start(name: str, weight: Weight) -> Tensor:
        if weight.inputs is None:
            return torch.ones(weight.outputs)
        spread = 0 if name.endswith((".out", ".down")) else weight.inputs**-0.5
        return torch.randn(weight.outputs, weight.inputs) * spread

    return layer, {name: start(name, weight) for name, weight in layer.weights().items()}

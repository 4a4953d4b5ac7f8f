"""The operations of a dense layer in torch, so that an architecture's own listing can be trained.

`TorchProgram` stands in for the core's `Program`, and `TrainedWeights` for its weights. What is
trained is then what decoding runs, with no second description of any family's layer.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from outrider.architectures.protocol import AttentionShape, Rule


class TrainedMatrix(NamedTuple):
    weight: Tensor  # (outputs, inputs)
    outputs: int


class TrainedWeights(NamedTuple):
    tensors: Mapping[str, Tensor]

    def stack(self, name: str) -> list[TrainedMatrix]:
        return [TrainedMatrix(self.tensors[name], len(self.tensors[name]))]

    def vector(self, name: str) -> list[float]:
        return self.tensors[name].tolist()


class TorchProgram:
    """It runs one text from its start. csrc/executor/program.h describes the operations."""

    def __init__(self, shape: AttentionShape, rule: Rule, device: torch.device) -> None:
        self._shape, self._rule, self._device = shape, rule, device
        self._buffers = itertools.count()
        self._operations: list[tuple[Callable[..., Tensor], Sequence[int], int]] = []

    def run(self, given: int, values: Tensor, wanted: int) -> Tensor:
        buffers = {given: values}
        for function, inputs, out in self._operations:
            buffers[out] = function(*(buffers[each] for each in inputs))
        return buffers[wanted]

    def buffer(self, width: int) -> int:
        return next(self._buffers)

    def keep_output_rows(self, buffers: Sequence[int]) -> None:
        """In training, every row is wanted."""

    def multiply(
        self, x: int, stack: Sequence[TrainedMatrix], out: int, accumulate: bool = False
    ) -> None:
        weight = stack[0].weight
        if accumulate:
            self._list(lambda rows, before: torch.addmm(before, rows, weight.T), [x, out], out)
        else:
            self._list(lambda rows: rows @ weight.T, [x], out)

    def rms_norm(self, x: int, weight: Sequence[float], epsilon: float, out: int) -> None:
        gains = self._tensor(weight)
        self._list(lambda rows: nn.functional.rms_norm(rows, gains.shape, gains, epsilon), [x], out)

    def rms_norm_heads(self, x: int, size: int, weight: Sequence[float], epsilon: float) -> None:
        gains = self._tensor(weight)

        def normalise(rows: Tensor) -> Tensor:
            heads = rows[:, : len(gains)].reshape(len(rows), -1, size)
            normed = nn.functional.rms_norm(heads, [size], eps=epsilon).flatten(1) * gains
            return torch.cat([normed, rows[:, len(gains) :]], dim=1)

        self._list(normalise, [x], x)

    def add(self, x: int, out: int) -> None:
        self._list(torch.add, [x, out], out)

    def add_bias(self, bias: Sequence[float], out: int) -> None:
        self._list(self._tensor(bias).add, [out], out)

    def times_sigmoid(self, gates: int, out: int) -> None:
        def gated(gate: Tensor, rows: Tensor) -> Tensor:  # one gate may serve a whole head
            return rows * gate.sigmoid().repeat_interleave(rows.shape[1] // gate.shape[1], dim=1)

        self._list(gated, [gates, out], out)

    def gather_columns(self, x: int, columns: Sequence[int], out: int) -> None:
        chosen = torch.tensor(columns, device=self._device)
        self._list(lambda rows: rows.index_select(1, chosen), [x], out)

    def swiglu(self, gate_and_up: int, out: int) -> None:
        self._gate(nn.functional.silu, gate_and_up, out)

    def geglu(self, gate_and_up: int, out: int) -> None:
        self._gate(nn.GELU("tanh"), gate_and_up, out)

    def attend(self, qkv: int, layer: int, rule: object, out: int, *rest: object) -> None:
        """The core's rule cannot be read back, so this uses the one that the program was given."""
        self._list(self._attention, [qkv], out)

    def _attention(self, qkv: Tensor) -> Tensor:
        shape, rule = self._shape, self._rule
        heads = qkv.view(len(qkv), -1, shape.head_size).transpose(0, 1)
        queries, keys, values = torch.split(heads, [shape.heads, shape.kv_heads, shape.kv_heads])
        positions = torch.arange(len(qkv), device=self._device)
        angles = positions[:, None] * self._tensor(rule.frequencies)
        queries, keys = (rotated(x, angles, rule.magnitude) for x in (queries, keys))
        scores = torch.unflatten(queries * rule.scale, 0, (shape.kv_heads, -1)) @ keys[:, None].mT
        if rule.cap:
            scores = rule.cap * (scores / rule.cap).tanh()
        back = positions[:, None] - positions
        unseen = (back < 0) | (back >= (rule.window or len(qkv)))
        attended = scores.masked_fill(unseen, -torch.inf).softmax(dim=-1) @ values[:, None]
        return attended.flatten(0, 1).transpose(0, 1).flatten(1)

    def _gate(self, activation: Callable[[Tensor], Tensor], gate_and_up: int, out: int) -> None:
        def gated(rows: Tensor) -> Tensor:
            gate, up = rows.chunk(2, dim=1)
            return activation(gate) * up

        self._list(gated, [gate_and_up], out)

    def _list(self, function: Callable[..., Tensor], inputs: Sequence[int], out: int) -> None:
        self._operations.append((function, inputs, out))

    def _tensor(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._device)


def rotated(heads: Tensor, angles: Tensor, magnitude: float = 1) -> Tensor:
    """Apply RoPE. `angles` is (positions, pairs); a head's further dimensions stay as they are."""
    pairs, cos, sin = angles.shape[1], angles.cos() * magnitude, angles.sin() * magnitude
    a, b, rest = torch.split(heads, [pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)

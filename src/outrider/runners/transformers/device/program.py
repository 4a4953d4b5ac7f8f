"""The operations of a dense layer in torch, so that an architecture's own listing runs there too.

`TorchProgram` stands in for the core's `Program`, and `TorchWeights` for its weights. Training and
a GPU then run what our core runs, with no second description of any family's layer.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from outrider.architectures.protocol import AttentionShape, Rule


class TorchMatrix(NamedTuple):
    weight: Tensor  # (outputs, inputs)
    outputs: int


class TorchWeights(NamedTuple):
    tensors: Mapping[str, Tensor]

    def stack(self, name: str) -> list[TorchMatrix]:
        return [TorchMatrix(self.tensors[name], len(self.tensors[name]))]

    def vector(self, name: str) -> list[float]:
        return self.tensors[name].tolist()


class Context:
    """What a pass's rows attend to. Here they are one text from its start, as in training."""

    def positions(self, rows: Tensor) -> Tensor:
        return torch.arange(len(rows), device=rows.device)

    def visible(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Given the rows' keys and values, as (heads, rows, size), return those of all slots.

        The third tensor, (rows, slots), says how far back a slot is: below 0 if it is hidden.
        """
        positions = self.positions(keys[0])
        return keys, values, positions[:, None] - positions


class TorchProgram:
    """csrc/executor/program.h describes the operations. Buffers are float32."""

    def __init__(self, layers: Sequence[tuple[AttentionShape, Rule]], device: torch.device) -> None:
        """The core's rules cannot be read back, so `layers` says how each layer attends."""
        self._layers, self._device = enumerate(layers), device
        self._buffers = itertools.count()
        self._stages: list[list[tuple[Callable[..., Tensor], Sequence[int], int]]] = [[]]
        self._context = Context()

    def run(
        self, given: int, values: Tensor, stage: int = 0, context: Context | None = None
    ) -> dict[int, Tensor]:
        """Fill the buffer `given`, run one stage, and return all its buffers."""
        buffers, self._context = {given: values}, context or Context()
        try:
            for function, inputs, out in self._stages[stage]:
                buffers[out] = function(*(buffers[each] for each in inputs))
        finally:
            self._context = Context()
        return buffers

    def stage(self) -> None:
        self._stages.append([])

    def buffer(self, width: int) -> int:
        return next(self._buffers)

    def keep_output_rows(self, buffers: Sequence[int]) -> None:
        """Every row is kept."""

    def multiply(
        self, x: int, stack: Sequence[TorchMatrix], out: int, accumulate: bool = False
    ) -> None:
        weight = stack[0].weight

        def product(rows: Tensor) -> Tensor:
            return (rows.to(weight.dtype) @ weight.T).float()

        if accumulate:
            self._list(lambda rows, before: before + product(rows), [x, out], out)
        else:
            self._list(product, [x], out)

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
        number, (shape, own) = next(self._layers)
        frequencies = self._tensor(own.frequencies)
        self._list(functools.partial(self._attention, number, shape, own, frequencies), [qkv], out)

    def _attention(
        self, layer: int, shape: AttentionShape, rule: Rule, frequencies: Tensor, qkv: Tensor
    ) -> Tensor:
        heads = qkv.view(len(qkv), -1, shape.head_size).transpose(0, 1)
        queries, keys, values = torch.split(heads, [shape.heads, shape.kv_heads, shape.kv_heads])
        angles = self._context.positions(qkv)[:, None] * frequencies
        queries, keys = (rotated(x, angles, rule.magnitude) for x in (queries, keys))
        keys, values, back = self._context.visible(layer, keys, values)
        scores = torch.unflatten(queries * rule.scale, 0, (shape.kv_heads, -1)) @ keys[:, None].mT
        if rule.cap:
            scores = rule.cap * (scores / rule.cap).tanh()
        unseen = (back < 0) | (back >= (rule.window or keys.shape[1]))
        attended = scores.masked_fill(unseen, -torch.inf).softmax(dim=-1) @ values[:, None]
        return attended.flatten(0, 1).transpose(0, 1).flatten(1)

    def _gate(self, activation: Callable[[Tensor], Tensor], gate_and_up: int, out: int) -> None:
        def gated(rows: Tensor) -> Tensor:
            gate, up = rows.chunk(2, dim=1)
            return activation(gate) * up

        self._list(gated, [gate_and_up], out)

    def _list(self, function: Callable[..., Tensor], inputs: Sequence[int], out: int) -> None:
        self._stages[-1].append((function, inputs, out))

    def _tensor(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._device)


def rotated(heads: Tensor, angles: Tensor, magnitude: float = 1) -> Tensor:
    """Apply RoPE. `angles` is (positions, pairs); a head's further dimensions stay as they are."""
    pairs, cos, sin = angles.shape[1], angles.cos() * magnitude, angles.sin() * magnitude
    a, b, rest = torch.split(heads, [pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)

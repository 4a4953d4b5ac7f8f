"""The layers of `mtp` or `eagle` on the target's device, where its hidden states already are."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from outrider import _core
from outrider.architectures.drafters.protocol import DraftPorts
from outrider.architectures.llama import Llama
from outrider.architectures.protocol import Weights
from outrider.runners.cpu.weights import MappedWeights
from outrider.runners.device.logits import DeviceRow, Reader
from outrider.runners.device.program import Context, TorchProgram, TorchWeights
from outrider.runners.device.sampling import moved
from outrider.runners.transformers.loading import memory_errors


class Keys(Context):
    """One text's keys and values: those of its committed rows, and after them its guesses'."""

    def __init__(self) -> None:
        self.committed = self.filled = 0  # slots
        self._stores: dict[int, Tensor] = {}  # by layer, each (2, heads, slots, size)

    def place(self, positions: Sequence[int], back: np.ndarray, like: Tensor) -> None:
        """Describe the next pass's rows, which take the next slots."""
        self._positions, self._back = moved(positions, like), moved(back, like)
        self.filled += len(positions)

    def positions(self, rows: Tensor) -> Tensor:
        return self._positions

    def visible(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        new, end = torch.stack([keys, values]), self.filled
        store = self._stores.get(layer, new[:, :, :0])
        if store.shape[2] < end:
            store = self._stores[layer] = torch.nn.functional.pad(store, (0, 0, 0, end))
        store[:, :, end - keys.shape[1] : end] = new
        return store[0, :, :end], store[1, :, :end], self._back


class Output(NamedTuple):
    """What one row gave."""

    fed_back: Tensor  # the state for a step from here
    logits: DeviceRow
    slots: Sequence[int]  # of the guesses from the root down to this row


class DraftLayers:
    def __init__(
        self,
        target: Any,
        model: Llama,
        layers: Sequence[int],
        weights: MappedWeights,
        list_operations: Callable[[_core.Program, Weights], DraftPorts],
    ) -> None:
        """`target` is a `transformers` model, and `layers` are those of `model` that are run."""
        tensors = {name: _tensor(weights, name, target) for name in weights.placements}
        self._embedding = tensors.get("embedding", target.get_input_embeddings().weight).detach()
        self._head = tensors.get("head", target.get_output_embeddings().weight).detach()
        self._program = TorchProgram(
            [(model.shape(n), model.rules[n]) for n in layers], target.device
        )
        self._ports = list_operations(
            cast(_core.Program, self._program), cast(Weights, TorchWeights(tensors))
        )

    def read(self, keys: Keys, tokens: Sequence[int], states: Tensor) -> Output:
        """Commit rows that each pair the target's states with the token after them.

        The guesses' slots are reused. Return the last row's output.
        """
        inputs, first = states.flatten(1).float(), keys.committed
        if self._ports.fusing:
            unfused, fused = self._ports.fusing
            inputs = self._program.run(unfused, inputs)[fused]
        slots, keys.filled = np.arange(first + len(tokens)), first
        keys.place(slots[first:].tolist(), slots[first:, None] - slots, inputs)
        fed_back, normed = self._step(keys, tokens, inputs)
        keys.committed = keys.filled
        return Output(fed_back[-1], self._logits(normed[-1:], [()])[0], ())

    def deepen(
        self, keys: Keys, paths: Sequence[Sequence[int]], parents: Sequence[Output]
    ) -> list[Output]:
        """Take a step from the last token of each path."""
        lines = [[*parent.slots, keys.filled + row] for row, parent in enumerate(parents)]
        positions = [keys.committed - 1 + len(line) for line in lines]
        back = np.full((len(lines), keys.filled + len(lines)), -1)
        back[:, : keys.committed] = np.array(positions)[:, None] - np.arange(keys.committed)
        for row, line in enumerate(lines):
            back[row, line] = range(len(line))[::-1]
        states = torch.stack([parent.fed_back for parent in parents])
        keys.place(positions, back, states)
        fed_back, normed = self._step(keys, [path[-1] for path in paths], states)
        return list(map(Output, fed_back, self._logits(normed, paths), lines))

    def _step(self, keys: Keys, tokens: Sequence[int], states: Tensor) -> tuple[Tensor, Tensor]:
        ports, stage = self._ports.step, int(bool(self._ports.fusing))
        joined = torch.cat([self._embedding[moved(tokens, states)].float(), states], dim=1)
        buffers = self._program.run(ports.joined, joined, stage, keys)
        return buffers[ports.fed_back], buffers[ports.normed]

    def _logits(self, normed: Tensor, paths: Sequence[Sequence[int]]) -> list[DeviceRow]:
        """A GPU reads the whole head quickly enough, so no subset of it is kept."""
        return Reader().rows((normed.to(self._head.dtype) @ self._head.T).float(), paths)


def _tensor(weights: MappedWeights, name: str, target: Any) -> Tensor:
    """A vector stays on the host, for the program to read. A matrix takes the target's type."""
    if weights.placements[name][0].format is None:
        return torch.tensor(weights.vector(name))
    rows = np.stack([each.row(n) for each in weights.stack(name) for n in range(each.outputs)])
    with memory_errors("a drafter's weights"):
        return torch.from_numpy(rows).to(target.device, target.dtype)

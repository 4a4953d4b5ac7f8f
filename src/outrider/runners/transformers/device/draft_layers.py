"""The layers of `mtp` or `eagle` on the target's device, where its hidden states already are."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from outrider import _core
from outrider.architectures.protocol import Weights
from outrider.errors import MayFitNow
from outrider.runners.abilities import DraftNetwork, Path
from outrider.runners.protocol import ModelState
from outrider.runners.runtime import Runtime
from outrider.runners.transformers.device.logits import DeviceRow, Reader
from outrider.runners.transformers.device.program import Context, TorchProgram, TorchWeights
from outrider.runners.transformers.device.sampling import moved
from outrider.runners.transformers.loading import OutOfDeviceMemory, memory_errors
from outrider.runners.transformers.state import TorchState

_CHUNK = 256  # rows in one pass of catching up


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


class DeviceLayers:
    def __init__(self, target: Any, network: DraftNetwork, runtime: Runtime) -> None:
        """`target` is a `transformers` model."""
        model, layers, self.target_layers, wanted, weights, list_operations = network
        self._runtime = runtime
        # A vector stays on the host, for the program to read.
        tensors = {
            name: _matrix(weights, name, target)
            if each.is_packed
            else torch.tensor(weights.vector(name))
            for name, each in wanted.items()
        }
        self._embedding = tensors.get("embedding", target.get_input_embeddings().weight).detach()
        self._head = tensors.get("head", target.get_output_embeddings().weight).detach()
        self._program = TorchProgram(
            [(model.shape(n), model.rules[n]) for n in layers], target.device
        )
        self._ports = list_operations(
            cast(_core.Program, self._program), cast(Weights, TorchWeights(tensors))
        )

    def open(self) -> "DeviceState":
        return DeviceState(self)

    @contextlib.contextmanager
    def evicting_if_full(self) -> Iterator[None]:
        try:
            with memory_errors("a drafter"):
                yield
        except OutOfDeviceMemory as error:
            if self._runtime.evict_prefixes():
                raise MayFitNow(str(error)) from error
            raise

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


class DeviceState:
    def __init__(self, layers: DeviceLayers) -> None:
        self._layers, self._keys = layers, Keys()
        self._outputs: dict[Path, Output] = {}  # since the text last grew

    @property
    def rows_read(self) -> int:
        return self._keys.committed

    def catch_up(self, target: ModelState, tokens: Sequence[int]) -> None:
        with self._layers.evicting_if_full():
            if last := self._follow(target, tokens, leave=1):
                last.logits.best(1)  # waits for the device, so that the planner times its work

    def logits(
        self, target: ModelState, tokens: Sequence[int], paths: Sequence[Path]
    ) -> dict[Path, DeviceRow]:
        with self._layers.evicting_if_full():
            self._follow(target, tokens, leave=0)
            self._deepen(paths)
        return {path: self._outputs[path].logits for path in paths if path in self._outputs}

    def _follow(self, target: ModelState, tokens: Sequence[int], leave: int) -> Output | None:
        """Read what is new, but for the last `leave` rows. The last row is the root's."""
        state, end, last = cast(TorchState, target), len(tokens) - 1, None
        for start in range(self.rows_read, end - leave, _CHUNK):
            stop, self._outputs = min(start + _CHUNK, end - leave), {}
            if (states := state.states_on_device(self._layers.target_layers, start, stop)) is None:
                break
            last = self._layers.read(self._keys, tokens[start + 1 : stop + 1], states)
            self._outputs = {(): last} if stop == end else {}
        return last

    def _deepen(self, paths: Sequence[Path]) -> None:
        """Run one pass for each depth."""
        known = self._outputs
        for depth in sorted({len(path) for path in paths} - {0}):
            new = (p for p in paths if len(p) == depth and p not in known and p[:-1] in known)
            if due := list(dict.fromkeys(new)):
                outputs = self._layers.deepen(self._keys, due, [known[path[:-1]] for path in due])
                known.update(zip(due, outputs, strict=True))


def _matrix(weights: Weights, name: str, target: Any) -> Tensor:
    """Return it on the target's device, in the target's type."""
    rows = np.stack([each.row(n) for each in weights.stack(name) for n in range(each.outputs)])
    with memory_errors("a drafter's weights"):
        return torch.from_numpy(rows).to(target.device, target.dtype)

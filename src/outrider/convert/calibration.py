"""Choosing 4-bit scales by how much each input matters: its mean square on some text."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from outrider import _core
from outrider.runners.cpu.runner import CpuRunner
from outrider.sampling.logits import FloatArray
from outrider.speculation.runner import Feed

MOST_TOKENS = 16_384
_WINDOW, _CHUNK = 256, 64  # tokens in each separate sequence, and in each pass
# The scales that are tried, as the number of steps from 0 to a block's largest weight.
_STRETCHES = np.linspace(6.5, 9.25, 12, dtype=np.float32)


class _Listener:
    """Stands in for both the program and the weights while an architecture lists its operations.

    It ends a stage before each product, so that a pass can hand back the input of every matrix.
    """

    def __init__(self, program: _core.Program, runner: CpuRunner) -> None:
        self.taps: dict[str, tuple[int, int]] = {}
        self.stages = 1
        self._program, self._weights, self._name = program, runner.weights, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program if hasattr(self._program, name) else self._weights, name)

    def stack(self, name: str) -> list[_core.Matrix]:
        self._name = name
        return self._weights.stack(name)

    def stage(self) -> None:
        self.stages = self._program.stage() + 1

    def multiply(self, x: int, *others: Any, **options: Any) -> None:
        self.taps.setdefault(self._name, (self.stages - 1, x))
        self.stage()
        self._program.multiply(x, *others, **options)


def measure_importance(
    runner: CpuRunner, tokens: Sequence[int], show: Callable[[float], None]
) -> dict[str, FloatArray]:
    """Return (inputs,) for each weight of the architecture, but for those of experts."""
    program = runner.new_program()
    listener = _Listener(program, runner)
    runner.architecture.build(cast(Any, listener), cast(Any, listener), runner.architecture.rules)
    sums: list[Any] = [0] * len(listener.taps)
    window = min(_WINDOW, runner.max_context)
    for first in range(0, len(tokens), window):
        state, part = runner.open_apart(), tokens[first : first + window]
        for start in range(0, len(part), _CHUNK):
            chunk = part[start : start + _CHUNK]
            state.reserve(len(chunk))
            segment = state.segment(state.place(Feed.chain(state, chunk)), len(chunk))
            stages, taps = range(listener.stages - 1), list(listener.taps.values())
            inputs = program.run([segment], stages, [], taps)
            sums = [total + (x * x).sum(axis=0) for total, x in zip(sums, inputs, strict=True)]
            state.commit(range(len(chunk)))
            show((first + start) / len(tokens))
    return {name: total / len(tokens) for name, total in zip(listener.taps, sums, strict=True)}


def weighted_q4(values: FloatArray, importance: FloatArray) -> NDArray[np.uint8]:
    """Return rows of Q4_0. Each block takes the scale with the least weighted squared error."""
    x = values.reshape(len(values), -1, 32)
    # The root tempers what a short text says, and the floor keeps any input from being ignored.
    weights = np.sqrt(importance + 1e-3 * np.median(importance) + 1e-20).reshape(-1, 32)
    weighted = x * weights
    extreme = np.take_along_axis(x, np.abs(x).argmax(axis=-1)[..., None], axis=-1)
    unit = x / np.where(extreme == 0, 1, -extreme)
    scales, best = np.zeros(x.shape[:2], np.float32), np.zeros(x.shape[:2], np.float32)
    for stretch in _STRETCHES:
        steps = np.clip(np.rint(unit * stretch), -8, 7)
        along = np.einsum("rbi,rbi->rb", weighted, steps)
        fitted = along / (np.einsum("rbi,bi->rb", steps * steps, weights) + 1e-30)
        scales = np.where(fitted * along > best, fitted, scales)
        best = np.maximum(fitted * along, best)
    stored = scales.astype(np.float16)[..., None]
    nibbles = (np.clip(np.rint(x / np.where(stored == 0, 1, stored)), -8, 7) + 8).astype(np.uint8)
    blocks = [stored.view(np.uint8), nibbles[..., :16] | nibbles[..., 16:] << 4]
    return np.concatenate(blocks, axis=-1).reshape(len(values), -1)

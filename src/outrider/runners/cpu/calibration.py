"""Measuring how much each input of a matrix matters: its mean square on some text."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

from outrider import _core
from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.progress import progress_bar
from outrider.runners.cpu.runner import CpuRunner
from outrider.runners.runtime import Runtime
from outrider.sampling.logits import FloatArray
from outrider.speculation.runner import Feed

_MOST_TOKENS = 16_384
_WINDOW, _CHUNK = 256, 64  # tokens in each separate sequence, and in each pass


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


def importance_on(
    text: str, threads: int | None, model: Model, checkpoint: Checkpoint, tokenizer: ChatTokenizer
) -> dict[str, FloatArray]:
    tokens = tokenizer.encode(text[: 20 * _MOST_TOKENS], opening=True)[:_MOST_TOKENS]
    if len(tokens) < 64:
        raise OutriderError(f"The text to calibrate on has {len(tokens)} tokens. Give 64 or more.")
    runtime = Runtime(threads, cache=model.cache)
    runner = CpuRunner(checkpoint, dataclasses.replace(model, weights="q8"), runtime)
    with progress_bar("Calibrating") as show:
        return _measure(runner, tokens, show)


def _measure(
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

"""Helpers with which an architecture lists the operations of a program."""

from collections.abc import Collection, Iterable, Sequence

from outrider import _core
from outrider.architectures.caches import Caches
from outrider.architectures.protocol import Rule, Weights


class Listing:
    """A program that is being listed, with all that its layers share."""

    def __init__(
        self,
        program: _core.Program,
        weights: Weights,
        hidden_size: int,
        biased: Collection[str],
        rules: Sequence[Rule],
        caches: Caches,
    ) -> None:
        self.program, self.weights, self.rules, self.caches = program, weights, rules, caches
        self.residual, self.normed = program.buffer(hidden_size), program.buffer(hidden_size)
        self.carried = [self.residual]  # the buffers that pass from one layer to the next
        self._biased = biased
        self._buffers: dict[tuple[str, int], int] = {}

    def buffer(self, name: str, width: int) -> int:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = self.program.buffer(width)
        return self._buffers[name, width]

    def linear(self, x: int, name: str, out: int | None = None) -> int:
        """Put the product in `out`, or in a new buffer. If `out` is the residual, add to it."""
        stack, role = self.weights.stack(name), name.rpartition(".")[2]
        if out is None:
            out = self.buffer(role, sum(matrix.outputs for matrix in stack))
        self.program.multiply(x, stack, out, accumulate=out == self.residual)
        if role in self._biased:
            self.program.add_bias(self.weights.vector(f"{name}.bias"), out)
        return out

    def columns(self, x: int, columns: Iterable[int], name: str) -> int:
        """Copy some columns of `x` into a buffer of their own."""
        chosen = list(columns)
        self.program.gather_columns(x, chosen, out := self.buffer(name, len(chosen)))
        return out

    def convolve(self, x: int, name: str, layer: int, taps: int) -> int:
        by_channel = self.weights.vector(name)
        by_tap = [weight for tap in range(taps) for weight in by_channel[tap::taps]]
        out = self.buffer("convolved", len(by_channel) // taps)
        self.program.convolve(x, self.caches.places[layer][1], by_tap, out)
        return out

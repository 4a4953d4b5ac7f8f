"""A program while an architecture lists its operations, with the buffers that all layers share."""

from collections.abc import Collection

from outrider import _core
from outrider.architectures.protocol import AttentionShape, Weights


class Listing:
    def __init__(
        self,
        program: _core.Program,
        weights: Weights,
        shape: AttentionShape,
        hidden_size: int,
        biased: Collection[str],
    ) -> None:
        self.program, self.weights = program, weights
        self.residual, self.normed = program.buffer(hidden_size), program.buffer(hidden_size)
        self.qkv = program.buffer((shape.heads + 2 * shape.kv_heads) * shape.head_size)
        self.attended = program.buffer(shape.heads * shape.head_size)
        self._biased = biased
        self._buffers: dict[str, int] = {}

    def buffer(self, name: str, width: int) -> int:
        if name not in self._buffers:
            self._buffers[name] = self.program.buffer(width)
        return self._buffers[name]

    def linear(self, x: int, name: str, out: int) -> None:
        """Replace `out` with the product, or add to it if it is the residual."""
        self.program.multiply(x, self.weights.stack(name), out, accumulate=out == self.residual)
        if name.partition(".")[2] in self._biased:
            self.program.add_bias(self.weights.vector(f"{name}.bias"), out)

"""What an architecture file provides, and what it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from outrider import _core


@dataclass(frozen=True)
class AttentionShape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    frequencies: Sequence[float]  # RoPE's, one per pair of a head's dimensions; 0 turns none


@dataclass(frozen=True)
class Weight:
    """Tensors of the checkpoint, stacked by rows so that one product computes them all."""

    parts: Mapping[str, int]  # each tensor's name and rows
    inputs: int | None = None  # None for a vector, which stays in float32
    sensitive: bool = False  # keeps 8 bits at q4
    transposed: bool = False  # the checkpoint has it as (inputs, outputs)

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())


class Weights(Protocol):
    """The loaded weights, under the names that `Architecture.weights` gave them."""

    def matrix(self, name: str) -> _core.Matrix: ...

    def head(self, name: str) -> _core.Matrix:
        """Return the matrix that makes logits, which may have been cut to some of the tokens."""

    def vector(self, name: str) -> list[float]: ...


class Architecture(Protocol):
    vocab_size: int
    max_context: int
    attention: AttentionShape

    def weights(self) -> dict[str, Weight]: ...

    def build(self, program: _core.Program, weights: Weights) -> int:
        """List the operations of a pass, and return the buffer that holds the logits."""

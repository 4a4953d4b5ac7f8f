"""How an architecture describes the tensors that it needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple


class Slice(NamedTuple):
    """Where a tensor lies in a checkpoint that has fused it with others."""

    fused: str  # that tensor's whole name
    shape: tuple[int, ...]  # its experts, if it has any, and then (outputs, inputs) or (outputs,)
    rows: Sequence[int]
    expert: int | None = None
    transposed: bool = False  # it is stored as (inputs, outputs)


@dataclass(frozen=True)
class Weight:
    """Tensors of the checkpoint, stacked by rows so that one product computes them all."""

    parts: Mapping[str, int]  # each tensor's name and rows
    inputs: int | None = None  # None for a vector
    sensitive: bool = False  # keeps 8 bits at q4
    exact: bool = False  # always has 16 bits
    remainder: bool = False  # a second matrix holds the error of rounding it to 16 bits
    transposed: bool = False  # the checkpoint has it as (inputs, outputs)
    floats: bool = False  # stays in float32 and is read as a list, as every vector is
    own_format: str | None = None  # the checkpoint has it quantised, in this format of ours
    suffix: str = ".weight"  # what `under` puts after each name
    slices: Mapping[str, Slice] = field(default_factory=dict)  # where to find a part if it is fused

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())

    @property
    def is_packed(self) -> bool:
        """Whether it becomes a matrix of the core."""
        return self.inputs is not None and not self.floats

    def shape(self, part: str) -> tuple[int, ...]:
        return (self.parts[part],) if self.inputs is None else (self.parts[part], self.inputs)

    def under(self, prefix: str) -> "Weight":
        """Complete each part's name with a prefix, such as "model.layers.0.", and the suffix."""
        names = {part: f"{prefix}{part}{self.suffix}" for part in self.parts}
        return replace(
            self,
            parts={names[part]: rows for part, rows in self.parts.items()},
            slices={names[p]: s._replace(fused=prefix + s.fused) for p, s in self.slices.items()},
        )


def parameter(name: str, size: int) -> Weight:
    """Describe a vector whose name does not end in `.weight`."""
    return Weight({name: size}, suffix="")


def same_shape(one: Sequence[int], other: Sequence[int]) -> bool:
    """Axes of length 1 do not count, as a convolution has one in safetensors and none in GGUF."""
    return [n for n in one if n != 1] == [n for n in other if n != 1]


FormatOf = Callable[[Weight, str], str]  # given a matrix and the name of one of its parts


def uniform(format: str) -> FormatOf:
    def format_of(weight: Weight, part: str) -> str:
        if weight.exact:
            return "bf16"
        if weight.own_format and format in ("q8", "q5", "q4"):  # larger, or less exact
            return weight.own_format
        return "q8" if weight.sensitive and format == "q4" else format

    return format_of

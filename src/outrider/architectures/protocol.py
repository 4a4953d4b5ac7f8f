"""What an architecture provides, and what it is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from outrider import _core
from outrider.architectures.caches import Caches
from outrider.architectures.gguf_family import GgufFamily
from outrider.architectures.weight import Weight
from outrider.files.config import Config


@dataclass(frozen=True)
class AttentionShape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int

    @property
    def page(self) -> _core.PageShape:
        return _core.PageShape(self.layers, self.kv_heads, self.head_size)


class Rule(NamedTuple):
    """How one layer attends."""

    frequencies: Sequence[float]  # one for each pair of a head's dimensions that RoPE rotates
    magnitude: float  # multiplies the rotated queries and keys
    scale: float  # multiplies the attention scores
    window: int = 0  # the positions that a row sees, with its own; 0 is all
    cap: float = 0.0  # the soft cap on scores; 0 is none
    # Scores grow by a factor of 1 + growth * ln(1 + position // growth_period).
    growth: float = 0.0
    growth_period: int = 1
    causal: bool = True  # if not, a row also sees the rows after it in its pass
    shift: int = 0  # added to a row's position before RoPE
    whole_images: bool = False  # whether a row of an image also sees that image's later rows
    axes: Sequence[int] = ()  # for each frequency: if it turns with time (0), height or width (2)


class Weights(Protocol):
    """The loaded weights, under the names that `Architecture.weights` gave them."""

    def matrix(self, name: str) -> _core.Matrix: ...

    def stack(self, name: str) -> list[_core.Matrix]:
        """Return a weight's parts. Those of one format are joined."""

    def head(self, name: str) -> _core.Matrix:
        """Return the matrix that makes logits, which may have been cut to some of the tokens."""

    def head_remainder(self, name: str) -> _core.Matrix | None:
        """Return the rounding error of a head with a `remainder`, unless the head has been cut."""

    def vector(self, name: str) -> list[float]: ...


class Ports(NamedTuple):
    """The buffers that are read or filled from outside a program."""

    residual: int
    normed: int  # after the last layer or the head, the final state: what the head reads
    logits: int


class Architecture(Protocol):
    GGUF: ClassVar[GgufFamily]
    vocab_size: int
    hidden_size: int
    inner: int  # of a feed-forward block
    epsilon: float
    embedding: str  # the names of two weights, which may be the same
    head: str
    max_context: int
    attention: AttentionShape  # of the usual layer
    rules: list[Rule]  # by layer; a recurrent layer ignores its own
    caches: Caches
    sees_images_whole: bool  # in both directions, in the layers whose rule has `whole_images`

    def __init__(self, config: Config, max_context: int | None = None) -> None: ...

    def for_short_texts(self) -> tuple[int, list[Rule]] | None:
        """With LongRoPE, return the original context and the rules for texts that fit in it."""

    def weights(self) -> dict[str, Weight]: ...

    def build(self, program: _core.Program, weights: Weights, rules: Sequence[Rule]) -> Ports:
        """List the operations of a pass in stages: the embedding, each layer, and the head."""

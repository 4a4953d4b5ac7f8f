"""The native core. A shape or an index that is out of range raises ValueError."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

ARITHMETIC: int  # a version, which changes whenever the bits of any result do
TILE: int  # outputs that are stored side by side
PAGE_SLOTS: int
MOST_ROWS: int
MOST_TAPS: int
GGUF_FORMATS: dict[str, str]  # for each of GGUF's tensor types that we keep, our format's name

def kernel_sets() -> list[str]:
    """Name the kernel sets that this processor can run, the default first."""

class Format(enum.Enum):
    q8 = 0
    q4 = 1
    q4k = 2
    q5k = 3
    q6k = 4
    bf16 = 5
    q5 = 6
    q4_1 = 7
    q5_1 = 8
    q2k = 9
    q3k = 10
    iq4nl = 11
    iq4xs = 12
    mxfp4 = 13

def packed_bytes(format: Format, outputs: int, inputs: int, /) -> int: ...
def pack(format: Format, values: NDArray[np.float32], /) -> NDArray[np.uint8]:
    """Quantise (outputs, inputs). Parts whose outputs are multiples of TILE can be joined."""

def repack(format: Format, inputs: int, rows: NDArray[np.uint8], /) -> NDArray[np.uint8] | None:
    """Rearrange GGUF's blocks, given as (outputs, bytes). Return None if a value would change."""

class Matrix:
    def __init__(
        self, format: Format, outputs: int, inputs: int, packed: NDArray[np.uint8], /
    ) -> None: ...
    @property
    def outputs(self) -> int: ...
    @property
    def inputs(self) -> int: ...
    def row(self, output: int, /) -> NDArray[np.float32]: ...
    def rows(self, first: int, end: int, /) -> Matrix:
        """Return some outputs, without a copy. `first` is a multiple of TILE."""

def copy_rows(
    pool: Pool,
    matrix: Matrix,
    rows: NDArray[np.int32],
    packed: NDArray[np.uint8],
    places: NDArray[np.int32],
) -> None:
    """Write a matrix's rows into the bytes of a q8 matrix, at these outputs, which ascend."""

class PageShape:
    def __init__(self, layers: int, kv_heads: int, head_size: int, bits: int = 16) -> None: ...
    @property
    def bytes(self) -> int: ...

class Page:
    def __init__(self, shape: PageShape, /) -> None: ...
    def copy_from(self, other: Page, /) -> None: ...
    def bytes(self) -> NDArray[np.uint8]:
        """Return its own memory."""

def gather_slots(
    pages: Sequence[Page | None], path: Sequence[int], first: int, pool: Pool, /
) -> None: ...

class RecurrentShape:
    def __init__(
        self,
        layers: int,
        channels: int,
        taps: int,
        key_heads: int,
        value_heads: int,
        key_size: int,
        value_size: int,
        tiled: bool,
        /,
    ) -> None: ...
    @property
    def bytes(self) -> int: ...
    @property
    def record_bytes(self) -> int:
        """What each node of a tree takes until it is committed or dropped."""

class RecurrentState:
    def __init__(self, shape: RecurrentShape, /) -> None: ...
    def copy_from(self, other: RecurrentState, /) -> None: ...
    def bytes(self) -> NDArray[np.uint8]:
        """Return its own memory, without the records."""
    def free_records(self) -> None: ...
    def commit(self, records: Sequence[int], kernels: str, pool: Pool, /) -> None:
        """Apply these nodes, which are counted from the first that is not settled."""

class MemoryNode:
    def __init__(self, number: int, cpus: Sequence[int], /) -> None: ...

class Recording:
    """One parallel operation whose tasks ran in turn, on the clock of `time.monotonic`."""

    @property
    def start(self) -> float: ...
    @property
    def ends(self) -> list[float]: ...

class Pool:
    def __init__(self, threads: int, nodes: Sequence[MemoryNode] = ()) -> None: ...
    def record(self) -> None:
        """From now on, run every task on the caller's thread, and time it."""
    def take_recordings(self) -> list[Recording]: ...
    def stop(self) -> None: ...

def multiply_in_registers(kernels: str, pool: Pool, /) -> int: ...
def read_through(pool: Pool, data: NDArray[np.uint8], /) -> int:
    """Fetch every cache line as fast as the threads can, for benchmarks to compare a pass with."""

class PageList:
    def __init__(self, pages: Sequence[Page | None], /) -> None: ...

class Segment:
    offsets: Sequence[tuple[int, int, int]]
    def add_image_row(self, row: int, following: int, vector: NDArray[np.float32], /) -> None: ...
    def __init__(
        self,
        tables: Sequence[PageList | Sequence[Page | None]],
        committed: int,
        parents: Sequence[int],
        nodes: Sequence[int],
        tokens: Sequence[int],
        outputs: int,
        recurrent: RecurrentState | None = None,
        settled: int = 0,
    ) -> None: ...

class AttentionRule:
    def __init__(
        self,
        frequencies: Sequence[float],
        magnitude: float,
        scale: float,
        window: int,
        cap: float,
        growth: float = 0,
        growth_period: int = 1,
        causal: bool = True,
        shift: int = 0,
        whole_images: bool = False,
        axes: Sequence[int] = (),
    ) -> None: ...

class DecayRule:
    def __init__(self, log_rates: Sequence[float], biases: Sequence[float], /) -> None: ...

class Expert:
    def __init__(
        self,
        gate_and_up: Sequence[Matrix],
        down: Sequence[Matrix],
        gate_and_up_bias: Sequence[float],
        down_bias: Sequence[float],
        scale: float,
        /,
    ) -> None: ...

class Routing:
    def __init__(
        self, chosen: int, normalise: bool, sigmoid: bool, preferences: Sequence[float], /
    ) -> None: ...

class Activation:
    def __init__(self, gelu: bool, alpha: float, limit: float, /) -> None: ...

class Mixture:
    def __init__(
        self, experts: Sequence[Expert], routing: Routing, activation: Activation, /
    ) -> None: ...

class Program:
    """csrc/executor/program.h describes the operations."""

    def __init__(
        self,
        kernels: str,
        pool: Pool,
        tables: Sequence[PageShape],
        heads: int,
        recurrent: RecurrentShape | None = None,
    ) -> None: ...
    def end_prologue(self) -> None: ...
    def buffer(self, width: int, /) -> int: ...
    def stage(self) -> int: ...
    def embed(self, table: Matrix, out: int, /) -> None: ...
    def place_images(self, factor: float, out: int, /) -> None: ...
    def add_positions(self, table: Matrix, out: int, /) -> None: ...
    def layer_norm(self, x: int, weight: Sequence[float], epsilon: float, out: int, /) -> None: ...
    def gelu(self, x: int, /) -> None: ...
    def rms_norm(self, x: int, weight: Sequence[float], epsilon: float, out: int, /) -> None: ...
    def multiply(
        self, x: int, matrices: Sequence[Matrix], out: int, accumulate: bool = False
    ) -> None: ...
    def mix(
        self, x: int, router_logits: int, mixture: Mixture, out: int, accumulate: bool, /
    ) -> None: ...
    def add(self, x: int, out: int, /) -> None: ...
    def scale(self, x: int, factor: float, /) -> None: ...
    def soft_cap(self, x: int, cap: float, /) -> None: ...
    def rms_norm_heads(
        self, x: int, head_size: int, weight: Sequence[float], epsilon: float, /
    ) -> None: ...
    def geglu(self, gate_and_up: int, out: int, /) -> None: ...
    def add_bias(self, bias: Sequence[float], out: int, /) -> None: ...
    def attend(
        self,
        qkv: int,
        layer: int,
        rule: AttentionRule,
        out: int,
        table: int = 0,
        sinks: Sequence[float] = (),
    ) -> None: ...
    def store_keys(self, kv: int, layer: int, rule: AttentionRule, table: int, /) -> None: ...
    def convolve_rows(self, x: int, deltas: int, base: Sequence[float], out: int, /) -> None: ...
    def convolve(self, x: int, layer: int, weights: Sequence[float], out: int, /) -> None: ...
    def delta_rule(
        self, qkv: int, gates: int, layer: int, rule: DecayRule, out: int, /
    ) -> None: ...
    def times(self, x: int, out: int, /) -> None: ...
    def times_sigmoid(self, gates: int, out: int, /) -> None: ...
    def gather_columns(self, x: int, columns: Sequence[int], out: int, /) -> None: ...
    def silu(self, x: int, /) -> None: ...
    def swiglu(self, gate_and_up: int, out: int, /) -> None: ...
    def keep_output_rows(self, buffers: Sequence[int], /) -> None: ...
    def run(
        self,
        segments: Sequence[Segment],
        stages: Sequence[int],
        given: Sequence[tuple[int, NDArray[np.float32]]],
        wanted: Sequence[tuple[int, int]],
        /,
    ) -> list[NDArray[np.float32]]:
        """Fill the given buffers, run the stages, and return each wanted (stage, buffer)."""

def multiply(
    kernels: str, pool: Pool, x: NDArray[np.float32], matrices: Sequence[Matrix], /
) -> NDArray[np.float32]:
    """Return (rows, inputs) times the matrices, as (rows, all their outputs)."""

def rank(
    logits: NDArray[np.float32],
    count: int,
    temperature: float = 0.0,
    seed: int = 0,
    position: int = 0,
    noise_ids: NDArray[np.int32] | None = None,
    pool: Pool | None = None,
) -> list[tuple[int, float]]:
    """Return the best (token, logit + temperature * noise), with ties to the lowest token."""

def truncate(
    logits: NDArray[np.float32],
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    pool: Pool | None = None,
) -> NDArray[np.float32]:
    """Return the logits, with -inf for the tokens that these options rule out."""

def exponentiate(logits: NDArray[np.float32], scale: float, /) -> tuple[NDArray[np.float32], float]:
    """Return exp((logits - largest) * scale), and log(sum(exp(logits * scale)))."""

"""GGUF's tensor types, and their values as floats.

The `gguf` package reads most of them. Those that its releases cannot read yet are defined here.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import gguf
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

_VALUES_IN_A_ROW = 4096


@dataclass(frozen=True)
class TensorType:
    name: str
    block_values: int
    block_bytes: int
    decode: Callable[[Bytes], Floats]  # (blocks, block_bytes) to (blocks, block_values)

    @property
    def bits(self) -> float:
        return 8 * self.block_bytes / self.block_values

    def floats(self, rows: Bytes) -> Floats:
        with np.errstate(all="ignore"):  # what is not a number is refused later
            values = self.decode(rows.reshape(-1, self.block_bytes))
        return np.ascontiguousarray(values, np.float32).reshape(len(rows), -1)


def _by_package(kind: gguf.GGMLQuantizationType, blocks: Bytes) -> Floats:
    """The package decodes 16 rows at a time, which is very slow if a row is only one block."""
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    in_a_row = math.gcd(len(blocks), _VALUES_IN_A_ROW // block_values)
    values = gguf.dequantize(blocks.reshape(-1, in_a_row * block_bytes), kind)
    return np.asarray(values, np.float32).reshape(-1, block_values)


def _leading_scale(blocks: Bytes) -> Floats:
    return blocks[:, :2].view(np.float16).astype(np.float32)


def _q1_0(blocks: Bytes) -> Floats:
    """After the scale, each bit is a sign: 0 for minus. The lowest bit comes first."""
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    return _leading_scale(blocks) * np.array([-1, 1], np.float32)[bits]


def _q2_0(blocks: Bytes) -> Floats:
    """After the scale, each pair of bits counts up from -1. The lowest pair comes first."""
    pairs = np.stack([blocks[:, 2:] >> shift & 3 for shift in (0, 2, 4, 6)], axis=-1)
    return _leading_scale(blocks) * (pairs.reshape(len(blocks), -1).astype(np.float32) - 1)


def _f8_e4m3(blocks: Bytes) -> Floats:
    import ml_dtypes  # slow to import

    return np.asarray(blocks.view(ml_dtypes.float8_e4m3fn), np.float32)


# Types that hold no weights: whole numbers, doubles, and what llama.cpp rounds activations to.
_NOT_WEIGHTS = ("I8", "I16", "I32", "I64", "F64", "Q8_1", "Q8_K")

TENSOR_TYPES = {  # by their number in a file
    int(kind): TensorType(kind.name, *sizes, functools.partial(_by_package, kind))
    for kind, sizes in gguf.GGML_QUANT_SIZES.items()
    if kind.name not in _NOT_WEIGHTS
} | {
    41: TensorType("Q1_0", 128, 18, _q1_0),
    42: TensorType("Q2_0", 64, 18, _q2_0),
    43: TensorType("F8_E4M3", 1, 1, _f8_e4m3),
}


def unknown_type(number: int) -> TensorType:
    """Stand in for a type that only a newer llama.cpp may know. Its tensors count as empty."""
    return TensorType(f"the unknown tensor type {number}", 1, 0, _leading_scale)

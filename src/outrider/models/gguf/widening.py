"""Rewriting a tensor's blocks as those of a wider type, with the same values.

Quantising the values again would choose new scales, and so round them: Q4_0 takes a scale of an
eighth of the largest weight, and has no code for +8. But in many types, every weight of a block is
a small whole number times one step. A wider type can keep that step and those numbers.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.models.gguf.tensor_types import Bytes, TensorType

Numbers = NDArray[np.int16]
Steps = NDArray[np.float16]


class _Source(NamedTuple):
    formats: tuple[str, ...]  # those of ours that can hold it, the smallest first
    scale_at: int | None = 0  # where a block's 16-bit scale begins; None if it is scattered
    steps_per_scale: int = 1  # a step below 2^-14 loses its last bits, as 16-bit floats end there


_SOURCES = {
    "TQ1_0": _Source(("q2k", "q4", "q8"), scale_at=52),
    "TQ2_0": _Source(("q2k", "q4", "q8"), scale_at=64),
    "Q1_0": _Source(("q4", "q8")),
    "Q2_0": _Source(("q4", "q8")),
    "IQ1_S": _Source(("q5k",), steps_per_scale=8),
    "IQ1_M": _Source(("q6k",), scale_at=None, steps_per_scale=8),
    "IQ3_XXS": _Source(("q6k",), steps_per_scale=2),
    "IQ3_S": _Source(("q5k",)),
    "Q4_0": _Source(("q8",)),
    "Q5_0": _Source(("q8",)),
    "IQ4_NL": _Source(("q8",)),
}
_ONE = 0x3C00  # as a 16-bit float
_LARGEST_STEP = 4000  # Q5_K stores 16 times the step, in 16 bits


def wider_formats(kind: TensorType) -> tuple[str, ...]:
    """Name the formats that `widened` can make of this type, the smallest first."""
    return _SOURCES[kind.name].formats if kind.name in _SOURCES else ()


def widened(kind: TensorType, rows: Bytes, format: str) -> Bytes | None:
    """Return the rows as GGUF stores `format`, or None if a scale is huge or not a number."""
    source, blocks = _SOURCES[kind.name], rows.reshape(-1, kind.block_bytes).copy()
    scales = _replace_scales_by_one(blocks, source.scale_at)
    if not (np.abs(scales) < _LARGEST_STEP).all():
        return None
    size, encode = _TARGETS[format]
    numbers = (kind.floats(blocks) * source.steps_per_scale).astype(np.int16).reshape(-1, size)
    steps = (scales / np.float16(source.steps_per_scale)).repeat(kind.block_values // size)
    fields = encode(steps[:, None], numbers)
    return np.hstack([field.view(np.uint8) for field in fields]).reshape(len(rows), -1)


def _replace_scales_by_one(blocks: Bytes, at: int | None) -> Steps:
    """Return the scales that the blocks had."""
    if at is not None:
        field = blocks[:, at : at + 2].view(np.float16)
        scales = field[:, 0].copy()
        field[:] = 1
        return scales
    # IQ1_M has 4 bits of its scale at the top of each of its last four words.
    words, shifts = blocks[:, -8:].view(np.uint16), np.array([0, 4, 8, 12], np.uint16)
    bits = (words >> 12 << shifts).sum(axis=1, dtype=np.uint16)
    words[:] = words & 0x0FFF | (_ONE >> shifts & 15) << 12
    return np.asarray(bits).view(np.float16)


def _packed(codes: Numbers, bits: int, run: int) -> Bytes:
    """Keep the low `bits` of each code. Codes that are `run` apart share a byte, lowest first."""
    fields = (codes.astype(np.uint8) & 2**bits - 1).reshape(len(codes), -1, 8 // bits, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray((fields << shifts).sum(axis=2, dtype=np.uint8)).reshape(len(codes), -1)


def _factored(numbers: Numbers, group: int, most: int) -> tuple[Numbers, Numbers]:
    """Divide each group by the largest factor, up to `most`, that it shares. Return both parts."""
    groups = numbers.reshape(len(numbers), -1, group)
    factors = _largest_divisors(most)[np.gcd.reduce(groups, axis=2)]
    return factors, (groups // factors[..., None]).reshape(numbers.shape)


@functools.cache
def _largest_divisors(most: int) -> Numbers:
    divisors = np.arange(1, most + 1, dtype=np.int16)
    divides = np.arange(1024)[:, None] % divisors == 0  # no source has a larger number
    return np.asarray((divides * divisors).max(axis=1))


# Each of these returns the fields of its blocks, in their order in a file.
_Fields = list[NDArray[np.generic]]


def _q4_0(steps: Steps, numbers: Numbers) -> _Fields:
    return [steps, _packed(numbers + 8, 4, 16)]


def _q8_0(steps: Steps, numbers: Numbers) -> _Fields:
    return [steps, numbers.astype(np.int8)]


def _q2_k(steps: Steps, numbers: Numbers) -> _Fields:
    """With every multiplier and minimum at 1, a weight is `step * code - step`."""
    return [np.full((len(steps), 16), 0x11, np.uint8), _packed(numbers + 1, 2, 32), steps, steps]


def _q5_k(steps: Steps, numbers: Numbers) -> _Fields:
    """With the minimum equal to the multiplier, a weight is `step * multiplier * (code - 16)`."""
    multipliers, rest = _factored(numbers, 32, most=63)
    first, second = np.hsplit(multipliers.astype(np.uint8), 2)
    heads, tails = first | second >> 4 << 6, second & 15
    fifth_bits, nibbles = _packed((rest + 16) >> 4, 1, 32), _packed(rest + 16, 4, 32)
    return [steps, steps * np.float16(16), heads, heads, tails | tails << 4, fifth_bits, nibbles]


def _q6_k(steps: Steps, numbers: Numbers) -> _Fields:
    multipliers, rest = _factored(numbers, 16, most=127)
    nibbles, top_bits = _packed(rest + 32, 4, 64), _packed((rest + 32) >> 4, 2, 32)
    return [nibbles, top_bits, multipliers.astype(np.int8), steps]


_TARGETS: dict[str, tuple[int, Callable[[Steps, Numbers], _Fields]]] = {  # with a block's weights
    "q4": (32, _q4_0),
    "q8": (32, _q8_0),
    "q2k": (256, _q2_k),
    "q5k": (256, _q5_k),
    "q6k": (256, _q6_k),
}

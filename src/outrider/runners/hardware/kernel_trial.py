"""A brief trial of kernel sets: whether each gives the portable set's bits, and how fast it is.

It is run as a program, with the sets' names for arguments, so that an instruction which the
processor refuses ends only this process. It prints lines of a word and a set's name: `trying`
before a set runs, `differs` after one that is wrong, and at the end `fastest`.
"""

import math
import sys
import time
from collections.abc import Sequence

import gguf
import numpy as np

from outrider import _core

_OUTPUTS, _INPUTS = 109, 512
_THREADS = (1, 2, 8)  # which cut those outputs into panels of every width
_ROWS = (1, 3, 8, 17, 70)  # kernels have ways of their own for few rows and for many
_TIMED_WIDTH, _ROUNDS = 2048, 5
_TIMED_ROWS = {4: 8, 64: 1}  # a tree and a piece of a prompt, each with its number of matrices
_CLEAR_GAIN = 1.03  # over a set that is named earlier; less may be noise


def product_bits(kernels: str) -> dict[str, bytes]:
    """Return the results of products in each weight format."""
    random, found = np.random.default_rng(0), dict[str, bytes]()
    pools = [_core.Pool(threads) for threads in _THREADS]
    for pool in pools:
        pool.stop()  # so one thread does the work, divided as for many
    for name in _core.GGUF_FORMATS:
        matrix = _random_matrix(name, random)
        inputs = (random.standard_normal((rows, _INPUTS), np.float32) for rows in _ROWS)
        results = (_core.multiply(kernels, pool, x, [matrix]) for x in inputs for pool in pools)
        found[name] = b"".join(result.tobytes() for result in results)
    return found


def _layer_bits(kernels: str) -> bytes:
    """Return the result of a norm, attention and a gate."""
    rows, heads, size = 20, 4, 64
    shape, width = _core.PageShape(1, 1, size), (heads + 2) * size
    program = _core.Program(kernels, _core.Pool(1), [shape], heads)
    qkv, attended, gated = map(program.buffer, (width, heads * size, heads * size // 2))
    program.rms_norm(qkv, [1.0] * width, 1e-6, qkv)
    program.attend(qkv, 0, _core.AttentionRule([0.1] * (size // 2), 1, 0.125, 0, 0), attended)
    program.swiglu(attended, gated)
    chain = _core.Segment(
        [[_core.Page(shape)]], 0, range(-1, rows - 1), range(rows), [0] * rows, rows
    )
    x = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    return program.run([chain], [0], [(qkv, x)], [(0, gated)])[0].tobytes()


def _random_matrix(name: str, random: np.random.Generator) -> _core.Matrix:
    format = _core.Format[_core.GGUF_FORMATS[name]]
    if name == "BF16":
        values = random.standard_normal((_OUTPUTS, _INPUTS), np.float32)
        return _core.Matrix(format, _OUTPUTS, _INPUTS, _core.pack(format, values))
    count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = random.integers(0, 256, (_OUTPUTS, _INPUTS // count, size), np.uint8)
    # Every scale must be finite. Its exponent is in an odd byte of its block, or in the first.
    blocks[..., 1::2] &= 0xBF
    blocks[..., 0] &= 0x7F
    blocks[blocks == 0x80] = 0x81  # no quantiser writes -128
    packed = _core.repack(format, _INPUTS, blocks.reshape(_OUTPUTS, -1))
    assert packed is not None
    return _core.Matrix(format, _OUTPUTS, _INPUTS, packed)


def _typical_seconds(sets: Sequence[str]) -> dict[str, float]:
    """Time the sets in turn. Return the geometric mean, over the cases, of each one's best time."""
    pool, width, best = _core.Pool(1), _TIMED_WIDTH, {name: list[float]() for name in sets}
    for format in (_core.Format.q4k, _core.Format.q8):
        for rows, count in _TIMED_ROWS.items():
            packed = np.full((count, _core.packed_bytes(format, width, width)), 0x11, np.uint8)
            matrices = [_core.Matrix(format, width, width, each) for each in packed]
            x, least = np.ones((rows, width), np.float32), dict.fromkeys(sets, math.inf)
            for name in list(sets) * _ROUNDS:
                print("trying", name, flush=True)
                start = time.perf_counter()
                _core.multiply(name, pool, x, matrices)
                least[name] = min(least[name], time.perf_counter() - start)
            for name in sets:
                best[name].append(least[name])
    return {name: math.prod(seconds) ** (1 / len(seconds)) for name, seconds in best.items()}


def main(sets: Sequence[str]) -> None:
    expected, right = (product_bits("portable"), _layer_bits("portable")), []
    for name in sets:
        print("trying", name, flush=True)
        if (product_bits(name), _layer_bits(name)) == expected:
            right.append(name)
        else:
            print("differs", name, flush=True)
    fastest, seconds = right[0] if right else "portable", _typical_seconds(right)
    for name in right:
        if _CLEAR_GAIN * seconds[name] < seconds[fastest]:
            fastest = name
    print("fastest", fastest)


if __name__ == "__main__":
    main(sys.argv[1:])

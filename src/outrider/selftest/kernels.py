"""Each kernel set against the portable one, which defines the bits.

Each runs in a process of its own, so an instruction that the processor refuses is only a finding.
"""

import hashlib
import multiprocessing
import os
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import gguf
import numpy as np

from outrider import _core
from outrider.models.model import Model
from outrider.selftest.guessing import plain_answers
from outrider.selftest.report import Report

_OUTPUTS, _INPUTS = 77, 512
_ROWS = (1, 3, 8, 17, 70)  # kernels have ways of their own for few rows and for many


def check_kernels(report: Report, models: dict[str, Model]) -> None:
    expected = _digests_apart("portable", models)
    report.check(expected is not None, "portable runs")
    for name in _core.kernel_sets():
        if name == "portable" or expected is None:
            continue
        if (found := _digests_apart(name, models)) is None:
            report.check(False, f"{name} crashed")
        elif differing := [case for case in expected if found[case] != expected[case]]:
            report.check(False, f"{name} differs in {', '.join(differing)}")
        else:
            formats = len(expected) - len(models)
            report.check(
                True, f"{name} gives its bits, in {formats} formats and {len(models)} models"
            )


def _digests_apart(kernels: str, models: dict[str, Model]) -> dict[str, bytes] | None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_digests, kernels, models).result()
        except BrokenExecutor:
            return None


def _digests(kernels: str, models: dict[str, Model]) -> dict[str, bytes]:
    os.environ["OUTRIDER_ISA"] = kernels
    random, pool, found = np.random.default_rng(0), _core.Pool(2), dict[str, bytes]()
    for name in _core.GGUF_FORMATS:
        matrix = _random_matrix(name, random)
        inputs = (random.standard_normal((rows, _INPUTS), np.float32) for rows in _ROWS)
        found[name] = b"".join(_core.multiply(kernels, pool, x, [matrix]).tobytes() for x in inputs)
    for name, model in models.items():
        found[name] = repr([result.logprobs for result in plain_answers(model)]).encode()
    return {name: hashlib.sha256(data).digest() for name, data in found.items()}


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

"""Each kernel set against the portable one, which defines the bits.

Each runs in a process of its own, so an instruction that the processor refuses is only a finding.
"""

import hashlib
import multiprocessing
import os
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from outrider import _core
from outrider.models.model import Model
from outrider.runners.hardware.kernel_trial import product_bits
from outrider.selftest.guessing import plain_answers
from outrider.selftest.report import Report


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
    found = product_bits(kernels)
    for name, model in models.items():
        found[name] = repr([result.logprobs for result in plain_answers(model)]).encode()
    return {name: hashlib.sha256(data).digest() for name, data in found.items()}

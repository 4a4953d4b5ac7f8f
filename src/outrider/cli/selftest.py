"""`outrider selftest`."""

import contextlib
import functools
import logging
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from outrider import _core, stored
from outrider.cli import flags
from outrider.errors import OutriderError, first_line, needs_extra
from outrider.models.gguf import llama_library
from outrider.models.model import Model, cache_folder
from outrider.runners.hardware import machine
from outrider.runners.hardware.kernel_choice import kernel_set
from outrider.runners.hardware.threads import default_threads
from outrider.selftest.report import Report


def selftest(
    *,
    device: Annotated[
        str | None, Option(help="Test the torch backend instead, on cuda, cuda:N, mps or cpu.")
    ] = None,
    compiles: Annotated[
        bool, Option("--compile", help="On CUDA: torch.compile both sides. Takes minutes.")
    ] = False,
    timings: Annotated[bool, Option(help="Time passes too, and not only check them.")] = True,
    cache_dir: flags.CacheDir = None,
) -> None:
    """Check and time Outrider on this machine, offline, and print a report to pass on."""
    from importlib.metadata import version

    if compiles and not (device or "").startswith("cuda"):
        raise OutriderError("Steps are compiled only on CUDA. Give --device cuda with --compile.")
    if device:
        with needs_extra("torch", "--device"):
            from outrider.runners.transformers.loading import checked_device
        chosen = checked_device(str(Model("selftest", device=device).device))
    logging.getLogger("outrider.progress").setLevel(logging.WARNING)
    report, libraries = Report(functools.partial(print, flush=True)), ["numpy"]
    libraries += ["torch", "transformers"] * bool(device)
    with _scratch(cache_folder(cache_dir)) as scratch:
        report.show(f"# Outrider {version('outrider')} selftest\n")
        report.show(f"- {machine.description()}")
        report.show(f"- {platform.platform()}, Python {platform.python_version()}")
        report.show(f"- {', '.join(f'{name} {version(name)}' for name in libraries)}")
        if device:
            from outrider.selftest.device import check_tokens, time_steps

            with report.section(f"The torch backend on {device}"):
                check_tokens(report, Path(scratch), chosen)
            if timings:
                with report.section("Its speed"):
                    time_steps(report, Path(scratch), chosen, compiles)
        else:
            _test_gguf(report, Path(scratch), timings)
    verdict = f"{report.failures} failed" if report.failures else "All passed"
    report.show(f"\n{verdict}, in {report.seconds:.0f} s.")
    if report.failures:
        raise OutriderError("A check failed. Please report it, with all that is printed above.")


def _test_gguf(report: Report, folder: Path, timings: bool) -> None:
    from outrider.selftest.guessing import check_guessing, small_models  # slow to import
    from outrider.selftest.kernels import check_kernels
    from outrider.selftest.passes import time_passes

    threads, models = default_threads(), small_models(folder)
    report.show(f"- Kernels {kernel_set()}, of {', '.join(_core.kernel_sets())}")
    report.show(f"- {threads} threads, on {machine.usable_cores()} usable cores")
    with report.section("Kernel sets, against the portable one"):
        check_kernels(report, models)
    with report.section("Guessing in a batch on all threads, against plain decoding on one"):
        check_guessing(report, models, threads)
    if timings:
        with report.section("The cost of a pass"):
            time_passes(report, folder, threads)
    if llama_library.is_installed():
        from outrider.selftest import llama_cpp

        with report.section("The llama.cpp backend"):
            llama_cpp.describe(report)
            llama_cpp.check_tokens(report, models)
        if timings:
            with report.section("The cost of a pass on llama.cpp"):
                llama_cpp.time_passes(report, folder)


@contextlib.contextmanager
def _scratch(cache: Path) -> Iterator[str]:
    """It is in the cache, so that weights are mapped from the same disk as a real model's."""
    try:
        (folder := cache / stored.SELFTEST.folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            yield scratch
    except BrokenPipeError:  # of the report
        raise
    except OSError as error:
        message = f"Cannot use the cache {cache}: {first_line(error)}. Set OUTRIDER_CACHE."
        raise OutriderError(message) from error

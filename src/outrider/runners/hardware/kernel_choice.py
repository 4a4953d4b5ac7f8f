"""The kernel set to run: the one that was named, or the fastest here that gives the right bits."""

import functools
import logging
import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path

from outrider import _core
from outrider.errors import OutriderError
from outrider.models.model import cache_folder
from outrider.runners.hardware.remembered import remembered

log = logging.getLogger("outrider")

_TRIAL = ["-m", "outrider.runners.hardware.kernel_trial"]
_MOST_SECONDS = 60  # it usually takes two
# A signal from outside, such as a user's kill, says nothing about the kernels.
_CRASHES = (
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGABRT,
    signal.SIGTRAP,
)


def kernel_set(cache: Path | None = None) -> str:
    usable = _core.kernel_sets()  # the widest first, and `portable` last
    if not (named := os.environ.get("OUTRIDER_ISA", "").strip().lower()):
        return _chosen(tuple(usable), cache_folder(cache)) if len(usable) > 2 else usable[0]
    if named not in usable:
        raise OutriderError(
            f"OUTRIDER_ISA is {named!r}, but this processor runs only {', '.join(usable)}."
        )
    return named


@functools.cache  # also where the cache cannot be written
def _chosen(usable: tuple[str, ...], cache: Path) -> str:
    by_number = {zlib.crc32(name.encode()): name for name in usable}  # so damage is noticed

    def trial() -> int:
        winner = _winner(list(usable[:-1]))
        return zlib.crc32(winner.encode()) if winner else 0

    build = zlib.crc32(Path(_core.__file__).read_bytes())  # another build has other kernels
    return by_number.get(remembered(cache, "kernels", (usable, build), trial, by_number), usable[0])


def _winner(candidates: list[str]) -> str | None:
    """Return None if the trial could not be held, and so has shown nothing."""
    said, status = _trial(candidates)
    last, wrong = dict(said), [name for word, name in said if word == "differs"]
    crashed = last.get("trying") if -status in _CRASHES else None
    if crashed:
        log.warning("The %s kernels crashed in their trial, and are left out.", crashed)
    for name in wrong:
        log.warning("The %s kernels gave wrong results in their trial, and are left out.", name)
    others = [name for name in candidates if name not in (crashed, *wrong)]
    winner = _winner(others) if crashed else last.get("fastest")
    return winner or ([*others, "portable"][0] if crashed or wrong else None)


def _trial(candidates: list[str]) -> tuple[list[tuple[str, str]], int]:
    """Return the lines of kernel_trial.py, each as a word and a set's name, and its exit status."""
    if not sys.executable or getattr(sys, "frozen", False):  # it would start the user's program
        return [], 1
    same_modules = os.pathsep.join(str(folder) for folder in sys.path if folder)
    try:
        trial = subprocess.run(
            [sys.executable, "-P", *_TRIAL, *candidates],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | {"PYTHONPATH": same_modules},
            timeout=_MOST_SECONDS,
        )
        output, status = trial.stdout, trial.returncode
    except subprocess.TimeoutExpired as error:
        output, status = error.stdout or b"", 1
    except OSError:
        return [], 1
    said = [line.partition(" ")[::2] for line in output.decode(errors="replace").splitlines()]
    return [line for line in said if line[1] in (*candidates, "portable")], status

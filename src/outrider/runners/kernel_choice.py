"""The kernel set to run: the one that was named, or the fastest here that gives the right bits."""

import functools
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

from outrider import _core
from outrider.errors import OutriderError
from outrider.models.model import cache_folder
from outrider.runners.remembered import remembered

log = logging.getLogger("outrider")

_TRIAL = ["-m", "outrider.runners.kernel_trial"]
_MOST_SECONDS = 60  # it usually takes two
_CRASHES = (signal.SIGILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE)  # and not a user's kill


def kernel_set() -> str:
    usable = _core.kernel_sets()  # the widest first, and `portable` last
    if not (named := os.environ.get("OUTRIDER_ISA", "").strip().lower()):
        return _chosen(tuple(usable), cache_folder(None)) if len(usable) > 2 else usable[0]
    if named not in usable:
        raise OutriderError(
            f"OUTRIDER_ISA is {named!r}, but this processor runs only {', '.join(usable)}."
        )
    return named


@functools.cache  # also where the cache cannot be written
def _chosen(usable: tuple[str, ...], cache: Path) -> str:
    def trial() -> int:
        winner = _winner(list(usable[:-1]))
        return usable.index(winner) + 1 if winner else 0

    build = os.path.getsize(_core.__file__)  # another build has other kernels
    place = remembered(cache, "kernels", (usable, build), trial)
    return usable[place - 1] if 1 <= place <= len(usable) else usable[0]


def _winner(candidates: list[str]) -> str | None:
    """Return None if the trial could not be held, and so has shown nothing."""
    said, status = _trial(candidates)
    last = dict(said)
    if -status in _CRASHES and (crashed := last.get("trying")):
        log.warning("The %s kernels crashed in their trial, and are left out.", crashed)
        others = [name for name in candidates if name != crashed]
        return _winner(others) or [*others, "portable"][0]
    wrong = [name for word, name in said if word == "differs"]
    for name in wrong:
        log.warning("The %s kernels gave wrong results in their trial, and are left out.", name)
    if wrong and "fastest" not in last:
        return next(name for name in [*candidates, "portable"] if name not in wrong)
    return last.get("fastest")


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
            text=True,
            env=os.environ | {"PYTHONPATH": same_modules},
            timeout=_MOST_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return [], 1
    said = [line.partition(" ")[::2] for line in trial.stdout.splitlines()]
    return [line for line in said if line[1] in (*candidates, "portable")], trial.returncode

"""The kernel set to run: the one that was named, or the fastest here that gives the right bits."""

import functools
import logging
import os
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
    """Return None if the trial cannot be held at all."""
    command = [sys.executable, "-P", *_TRIAL, *candidates]
    same_modules = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        trial = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=same_modules,
            timeout=_MOST_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    said = [line.partition(" ")[::2] for line in trial.stdout.splitlines()]
    said = [(word, name) for word, name in said if name in (*candidates, "portable")]
    last = dict(said)
    if trial.returncode < 0 and "trying" in last:  # a signal ended it
        log.warning("The %s kernels crashed in their trial, and are left out.", last["trying"])
        return _winner([name for name in candidates if name != last["trying"]])
    for name in (name for word, name in said if word == "differs"):
        log.warning("The %s kernels gave wrong results in their trial, and are left out.", name)
    return last.get("fastest")

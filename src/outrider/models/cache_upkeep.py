"""Putting right what other releases and killed processes left in our cache."""

import contextlib
import shutil
from pathlib import Path

from outrider.files.writing import make_private, remove_abandoned

PROMPTS = "prompts-v2"  # with a folder for each release

# A folder may be a link to a place that holds others' files too, so these match only our names.
_HEX = "[0-9a-f]"
_LABELLED = f"*-{_HEX * 16}-*"
_PROMPT_FILE = f"{_HEX * 40}*"
_RETIRED = {"training-v1": _LABELLED, "prompts-v1": _PROMPT_FILE}  # which we can no longer use
_FROM_USERS_TEXT = (f"training-v[0-9]/{_LABELLED}", f"heads/{_LABELLED}")
_WRITTEN_TO = ("*-v[0-9]", "tokenizers-v1/*", "pairs", "skips", "heads", *_FROM_USERS_TEXT)
_IDLE_SECONDS = 3600  # a writer of an earlier release, or on another machine, may show no lock


def prompts_folder(cache: Path) -> Path:
    """Another release may compute other keys and values from the same text."""
    from importlib.metadata import version  # slow to import

    return cache / PROMPTS / version("outrider")


def tidy(cache: Path) -> None:
    """Remove what will never be read again, and close users' text to all but its owner."""
    with contextlib.suppress(OSError):  # whoever needs the cache will say what is wrong with it
        for name, pattern in _RETIRED.items():
            _remove(cache / name, pattern)
        for folder in _folders(cache, f"{PROMPTS}/[0-9]*"):
            if folder != prompts_folder(cache):
                _remove(folder, _PROMPT_FILE)
        for folder in _folders(cache, *_FROM_USERS_TEXT):
            if folder.stat().st_mode & 0o077:
                # The folder comes last, so that its mode tells that its files are done.
                for path in (*folder.glob("*"), folder):
                    make_private(path)
        for folder in _folders(cache, *_WRITTEN_TO):
            remove_abandoned(folder, idle_seconds=_IDLE_SECONDS)


def _remove(folder: Path, pattern: str) -> None:
    """Remove the entries that match, and then the folder if it is empty."""
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError):  # it may be another user's
            (shutil.rmtree if path.is_dir() else Path.unlink)(path)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _folders(cache: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in cache.glob(pattern) if path.is_dir()]

"""Where the target's answers are cached. A new layout takes a new folder."""

import contextlib
import hashlib
from collections.abc import Sequence
from pathlib import Path

from outrider.models.checkpoint import Checkpoint

FOLDER = "training-v2"


def answers_folder(cache: Path, target: Checkpoint, prompts: Sequence[list[int]] | None) -> Path:
    """Name the folder for these weights and prompts, and take over an earlier release's."""

    def name(version: str) -> str:
        key = hashlib.sha256(ascii((version, prompts)).encode()).hexdigest()
        return f"{target.label}-{key[:12]}"

    folder = cache / FOLDER / name(target.version())
    for former in target.former_versions():
        with contextlib.suppress(OSError):  # mostly, there is none
            folder.with_name(name(former)).rename(folder)
    return folder

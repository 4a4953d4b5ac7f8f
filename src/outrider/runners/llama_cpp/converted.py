"""The GGUF file that is made once from a checkpoint of any other kind."""

import dataclasses
import logging
from pathlib import Path

import filelock

from outrider import stored
from outrider.convert.job import write_gguf
from outrider.errors import OutriderError, Unsupported, first_line
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf.file import GgufFile
from outrider.models.model import Model

log = logging.getLogger("outrider.progress")

_SOURCE = "outrider.converted_from"
_WRITER = 1  # changes whenever the same checkpoint would give other weights


def converted(model: Model, checkpoint: Checkpoint, threads: int, offline: bool) -> GgufFile:
    path = stored.WEIGHTS.path(model.cache, f"{checkpoint.label}.{model.weights or 'q8'}-llama")
    stamp = f"{checkpoint.version()} {_WRITER}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{path}.lock"):
            if file := _if_current(path, stamp):
                return file
            log.info("Converting %s to GGUF, once.", checkpoint.short_name)
            plain = dataclasses.replace(model, chat_template=None)
            write_gguf(plain, path, threads=threads, offline=offline, notes={_SOURCE: stamp})
    except (OSError, OutriderError) as error:
        cause = f"{first_line(error)}." if isinstance(error, OSError) else error
        raise Unsupported(f"{checkpoint.short_name} cannot be made GGUF. {cause}") from error
    if checkpoint.has_changed():
        path.unlink(missing_ok=True)
        raise OutriderError(
            f"The files of {checkpoint.short_name} changed while they were read. Try again."
        )
    return GgufFile([path])


def _if_current(path: Path, stamp: str) -> GgufFile | None:
    try:
        file = GgufFile([path])
    except (OSError, OutriderError):
        return None
    return file if file.metadata.get(_SOURCE) == stamp else None

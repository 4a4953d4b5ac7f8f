"""Quantising a checkpoint into the file that weights.py describes."""

import contextlib
import glob
import itertools
import logging
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np
import xxhash

from outrider import _core, stored
from outrider.errors import OutriderError, size_text
from outrider.files.failures import MOVE_THE_CACHE, check_disk_space, trying_to
from outrider.files.writing import remove_abandoned
from outrider.models.checkpoint import Checkpoint
from outrider.models.weights.tensors import Tensors, check_shapes, finite
from outrider.progress import progress_bar
from outrider.runners.cpu.weights import SPAN, Layout, MappedWeights, Placement

log = logging.getLogger("outrider.progress")

_VALUES_AT_ONCE = 1 << 21
_CACHED_NAME = re.compile(r".*-[0-9a-f]{16}\.(q8|q4|bf16|gguf)(\.lock|\..*\.partial)?")
_MOST_THREADS = 8  # each holds some 15 MB


def convert(checkpoint: Checkpoint, layout: Layout, path: Path, threads: int) -> MappedWeights:
    version = checkpoint.version()
    with _locked(path):
        # Another process may have done the work while we waited.
        if weights := MappedWeights.open(path, layout, version, threads):
            return weights
        remove_abandoned(path.parent, glob.escape(path.name))  # before the free space is measured
        if path.exists():
            log.info("The cached weights of %s are stale or damaged.", checkpoint.short_name)
            path.unlink()
        for name in stored.WEIGHTS.retired:
            _remove_retired(path.parent.with_name(name))
        check_disk_space(checkpoint.short_name, layout.size, path.parent, "set OUTRIDER_CACHE")
        tensors = checkpoint.tensors()
        check_shapes(tensors, (place.weight for place in layout))
        what = "the MTP layer of " * bool(checkpoint.prefix) + checkpoint.short_name
        log.info("Converting %s, once (%s).", what, size_text(layout.size))
        with stored.WEIGHTS.writing(path) as file:
            _write(tensors, layout, file, min(threads, _MOST_THREADS))
            file.write(layout.stamp(version))
        if weights := MappedWeights.open(path, layout, version, threads):
            return weights
    raise OutriderError(f"{path} did not read back as it was written. Check the disk.")


def _remove_retired(folder: Path) -> None:
    """Remove the files of an earlier layout. The folder may be a link, and may hold others' too."""
    for path in folder.glob("*"):
        if found := _CACHED_NAME.fullmatch(path.name):
            lock = folder / f"{path.name.removesuffix(found[2] or '')}.lock"
            # An earlier release may be converting it now, or another user may own it.
            with contextlib.suppress(OSError), filelock.FileLock(lock, timeout=0):
                path.unlink(missing_ok=True)
                lock.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with trying_to("use the cache", path.parent, MOVE_THE_CACHE):
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{path}.lock"):
            yield


def _write(tensors: Tensors, layout: Layout, file: BinaryIO, threads: int) -> None:
    """Write a whole span at a time, and then the checksums of the spans.

    Large aligned writes also let Linux cache the file in huge pages, which passes then read faster.
    """
    pending, checksums = bytearray(), list[bytes]()

    def write_span() -> None:
        with memoryview(pending)[:SPAN] as span:
            checksums.append(xxhash.xxh3_64(span).digest())
            file.write(span)
        del pending[:SPAN]

    with progress_bar("Converting", quiet=True) as show, ThreadPoolExecutor(threads) as pool:
        for place in layout:
            for piece in itertools.chain(_pieces(tensors, place, pool), [bytes(-place.size % 64)]):
                pending.extend(piece)
                while len(pending) >= SPAN:
                    write_span()
                show((len(checksums) * SPAN + len(pending)) / layout.size)
    if pending:
        write_span()
    file.write(b"".join(checksums))


def _pieces(tensors: Tensors, place: Placement, pool: ThreadPoolExecutor) -> Iterator[bytes]:
    def pack(name: str, start: int, stop: int) -> bytes:
        if place.is_remainder and place.format:
            from ml_dtypes import bfloat16  # slow to import

            values = tensors.read(name, place.weight, start, stop).astype(np.float32)
            return _core.pack(place.format, values - values.astype(bfloat16)).tobytes()
        if place.format:
            blocks = tensors.exact_blocks(name, place.weight, place.format.name, start, stop)
            inputs = place.weight.inputs or 0
            moved = None if blocks is None else _core.repack(place.format, inputs, blocks)
            if moved is not None:
                return moved.tobytes()
        values = finite(name, tensors.read(name, place.weight, start, stop))
        packed = (
            values.astype(np.float32) if place.format is None else _core.pack(place.format, values)
        )
        return packed.tobytes()

    step = max(1, _VALUES_AT_ONCE // (place.weight.inputs or 1) // _core.TILE) * _core.TILE
    jobs = [
        (name, start, min(start + step, rows))
        for name, rows in place.weight.parts.items()
        for start in range(0, rows, step)
    ]
    return pool.map(lambda job: pack(*job), jobs)

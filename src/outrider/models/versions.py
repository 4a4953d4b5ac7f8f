"""The version of a model's files: a hash of all their bytes, which is remembered between runs.

Sizes and times cannot tell models apart, as archives and images give every file the same time. But
hashing gigabytes would slow every start. So, as Git does, we hash a file again only when its
*signature* is new: what the system knows of it, and a sample of its bytes.

A model's record is JSON, with `version`, the `hashes` by signature, and `first`: the stamp and the
version that its files had when the record was made. Without the record, a start only takes longer.
"""

import hashlib
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from outrider import stored
from outrider.errors import size_text
from outrider.files.failures import trying_to

log = logging.getLogger("outrider.progress")

_MOST_HASHES = 1024  # in a record; machines that share a cache each have their own signatures
_SAMPLES, _SAMPLE_BYTES = 128, 1024
_CLOCK_STEP = 2  # seconds; the coarsest that a file system keeps times in


@dataclass(frozen=True)
class Version:
    name: str
    stamps: tuple[str, ...] = ()  # what release 0.1 called the same weights
    signatures: dict[Path, str] = field(default_factory=dict)

    def is_outdated(self) -> bool:
        """Whether a file has been touched since it was hashed."""
        return any(_signature(path) != known for path, known in self.signatures.items())


def version_of(paths: Sequence[Path], record: Path, is_whole_model: bool = True) -> Version:
    hashes, first = known = stored.FILE_HASHES.read(record, _parse) or ({}, {})
    signatures, contents, hashes = {}, [], dict(hashes)
    for path in dict.fromkeys(paths):
        signature = signatures[path] = _signature(path)
        # A second change within one step of the clock would leave the signature as it is.
        is_settled = abs(time.time() - path.stat().st_ctime) > _CLOCK_STEP
        content = hashes.get(signature) or _hash(path)
        contents.append((path.name, content))
        if is_settled:
            hashes[signature] = content
    name, stamp = short_digest(contents), short_digest(_sizes_and_times(paths))
    if is_whole_model and not first:
        first = {stamp: name}
    if (hashes, first) != known:
        latest = dict(list(hashes.items())[-_MOST_HASHES:])
        stored.FILE_HASHES.try_write(record, {"hashes": latest, "first": first})
    # Other weights may have the same sizes and times. So a stamp counts as a former name only of
    # the weights that we first saw with it.
    meanings = {stamp: name} | first
    return Version(name, tuple(each for each in meanings if meanings[each] == name), signatures)


def _sizes_and_times(paths: Sequence[Path]) -> list[tuple[str, int, int]]:
    """Return the facts that release 0.1 knew files by. Their digest is called a stamp."""
    stats = [(path.name, path.stat()) for path in paths]
    return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]


def short_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _signature(path: Path) -> str:
    """Return a digest that changes with any write, and is far quicker than hashing the file.

    No program can set a file's inode or ctime. A sample of the bytes covers the file systems that
    make both up, such as SquashFS.
    """
    with trying_to("read", path), path.open("rb", buffering=0) as file:
        stat = os.fstat(file.fileno())
        facts = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino
        signature = xxhash.xxh3_128(ascii(facts).encode())
        for start in range(0, stat.st_size, max(_SAMPLE_BYTES, stat.st_size // _SAMPLES)):
            signature.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return signature.hexdigest()


def _hash(path: Path) -> str:
    with trying_to("read", path), path.open("rb") as file:
        if (size := path.stat().st_size) > 1e9:
            log.info("Hashing %s, once (%s).", path.name, size_text(size))
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _parse(record: stored.Record) -> tuple[dict[str, str], dict[str, str]]:
    return dict(record["hashes"]), dict(record["first"])

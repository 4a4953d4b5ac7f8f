"""The prompt cache on the disk: a file for each block of the prefix tree.

A file's name is a hash of the model, the salt, the kind of cache and all tokens up to the block's
end. It holds `MAGIC`, the XXH3-128 of its name and its data, and then the block's bytes. The time
of its last change is that of its last use.
"""

import contextlib
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from outrider import stored
from outrider.cache.budget import Block, Budget
from outrider.cache.ends import ANYWHERE, Ends
from outrider.cache.kinds import PAGE_SLOTS, CacheKind, Snapshot, StoredKind, pages_for
from outrider.cache.prefix_tree import Blocks, Match, PrefixTree, release
from outrider.errors import OutriderError, first_line
from outrider.files.failures import trying_to
from outrider.image_tokens import as_bytes

log = logging.getLogger("outrider")

MAGIC = b"outrider prompt cache 1\n"
SHORTEST = 256  # tokens; a shorter text is quickly read again
_HEADER = len(MAGIC) + 16
# A page is of no use without those before it. So each is dated this many nanoseconds earlier than
# the one before, and a text is removed from its end.
_PAGE_AGE = 1000

Bytes = NDArray[np.uint8]


class PromptFiles:
    """Processes may share the folder. A file that cannot be read or written costs only time."""

    def __init__(self, folder: Path, limit: int, model: str, share_of_disk: float = 1) -> None:
        """The files take at most `limit` bytes, and this share of the space that they could."""
        self.model, self._folder, self._limit = model, folder, limit
        self._share_of_disk, self._has_warned = share_of_disk, False

    def prepare(self) -> None:
        """Bring the folder within its limit now, or say why it cannot be used."""
        with trying_to("keep prompts in", self._folder):
            self._make_folder()
            self._make_room(0, time.time_ns())

    def names(self) -> set[str]:
        try:
            return set(os.listdir(self._folder))
        except OSError:
            return set()

    def read(self, name: str, data: Bytes) -> bool:
        """Fill `data`. Return False if the file is damaged, or not the one that its name says."""
        with contextlib.suppress(OSError), (self._folder / name).open("rb") as file:
            header, size = file.read(_HEADER), file.readinto(data.data)
            return size == len(data) and header == _header(name, data)
        return False

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()

    def keep(self, blocks: dict[str, tuple[int, Bytes]]) -> None:
        """Write the new blocks, and mark the others as used. A name maps to a page and its data."""
        now, new = time.time_ns(), {}
        for name, (page, data) in blocks.items():
            try:
                os.utime(self._folder / name, ns=(now - page * _PAGE_AGE,) * 2)
            except OSError:
                new[name] = page, data
        try:
            self._write(new, now)
        except (OSError, OutriderError) as error:
            self.warn_once(error)

    def warn_once(self, error: Exception) -> None:
        if not self._has_warned:
            log.warning("A prompt could not be kept on the disk: %s.", first_line(error))
        self._has_warned = True

    def _write(self, blocks: dict[str, tuple[int, Bytes]], now: int) -> None:
        if not blocks:
            return
        self._make_folder()
        last_page = max(page for page, _ in blocks.values())
        size = sum(_HEADER + len(data) for _, data in blocks.values())
        room = self._make_room(size, now - (last_page + 1) * _PAGE_AGE)
        for name, (page, data) in blocks.items():
            if (room := room - _HEADER - len(data)) < 0:
                break
            with stored.PROMPTS.writing(self._folder / name) as file:
                file.write(_header(name, data))
                file.write(data.data)
            os.utime(self._folder / name, ns=(now - page * _PAGE_AGE,) * 2)

    def _make_folder(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)

    def _make_room(self, size: int, used_before: int) -> int:
        """Remove the least recently used files until `size` bytes fit, and return the room."""
        files = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        taken = sum(own for _, own, _ in files)
        on_disk = (shutil.disk_usage(self._folder).free + taken) * self._share_of_disk
        room = min(self._limit, int(on_disk)) - taken
        for used, own, path in sorted(files):
            if room >= size or used >= used_before:
                break
            Path(path).unlink(missing_ok=True)
            room += own
        return room


def _header(name: str, data: Bytes) -> bytes:
    checksum = xxhash.xxh3_128(name.encode())
    checksum.update(data.data)
    return MAGIC + checksum.digest()


class _Names:
    """The names of one text's files."""

    def __init__(self, model: str, salt: Hashable, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._before = [hashlib.sha256(ascii((model, salt)).encode()).digest()]  # by page
        for start in range(0, len(tokens), PAGE_SLOTS):
            page = as_bytes(tokens[start : start + PAGE_SLOTS])
            self._before.append(hashlib.sha256(self._before[-1] + page).digest())

    def of(self, kind: StoredKind, page: int, length: int) -> str:
        """Name a page of the text's first `length` tokens."""
        own = as_bytes(self._tokens[page * PAGE_SLOTS : min(length, (page + 1) * PAGE_SLOTS)])
        return hashlib.sha256(self._before[page] + kind.label.encode() + own).hexdigest()[:40]


class DiskBackedTree(PrefixTree):
    """Writes what is cached to files, and reads from them what memory lacks.

    Unless it `writes_all`, it writes only what it is told to `keep`, which is whole pages.
    """

    def __init__(self, budget: Budget, files: PromptFiles, writes_all: bool) -> None:
        super().__init__(budget)
        self._files, self._writes_all = files, writes_all
        # A recurrent layer's state is saved as a snapshot at one exact length. So with such layers
        # a stored text may end in the middle of a page, while without them only full pages count.
        self._has_snapshots = False

    def match(
        self,
        tokens: Sequence[int],
        salt: Hashable,
        kinds: Iterable[CacheKind],
        ends: Ends = ANYWHERE,
    ) -> Match:
        storable = [kind for kind in kinds if isinstance(kind, StoredKind)]
        self._has_snapshots = any(isinstance(kind, Snapshot) for kind in storable)
        found = super().match(tokens, salt, storable, ends)
        if len(tokens) < SHORTEST or len(tokens) - found.length < PAGE_SLOTS:
            return found
        names, held = _Names(self._files.model, salt, tokens), list(found.blocks.values())
        try:
            length = self._longest_stored(names, storable, found.length, len(tokens))
            for kind in storable if length else ():
                first, load = _pages(kind, length).start, self._loader(names, kind, length)
                held.append(super().insert(tokens[:length], salt, kind, first, load))
            return super().match(tokens, salt, storable, ends)
        finally:
            for blocks in held:
                release(blocks)

    def insert(
        self,
        tokens: Sequence[int],
        salt: Hashable,
        kind: CacheKind,
        first_page: int,
        block_for: Callable[[int], Block | None],
    ) -> Blocks:
        blocks = super().insert(tokens, salt, kind, first_page, block_for)
        if self._writes_all:
            self._write(tokens, salt, kind, blocks)
        return blocks

    def keep(self, tokens: Sequence[int], salt: Hashable, kinds: Iterable[CacheKind]) -> None:
        """Write as many of these tokens' pages as memory has."""
        found = super().match(tokens, salt, kinds, Ends(len(tokens)))
        try:
            for kind, blocks in found.blocks.items() if found.length % PAGE_SLOTS == 0 else ():
                self._write(tokens[: found.length], salt, kind, blocks)
        finally:
            for blocks in found.blocks.values():
                release(blocks)

    def _write(
        self, tokens: Sequence[int], salt: Hashable, kind: CacheKind, blocks: Blocks
    ) -> None:
        if len(tokens) >= SHORTEST and isinstance(kind, StoredKind):
            names = _Names(self._files.model, salt, tokens)
            kept = blocks if self._has_snapshots else blocks[: len(tokens) // PAGE_SLOTS]
            self._files.keep(
                {
                    names.of(kind, page, len(tokens)): (page, kind.bytes_of(block.value))
                    for page, block in enumerate(kept)
                    if block
                }
            )

    def _longest_stored(
        self, names: _Names, kinds: Sequence[StoredKind], shortest: int, longest: int
    ) -> int:
        """Return the longest length above `shortest` whose files are all there, or 0."""
        files = self._files.names()
        step = 1 if self._has_snapshots and self._writes_all else PAGE_SLOTS
        for length in range(longest // step * step, shortest, -step):
            needed = ((kind, page) for kind in kinds for page in reversed(_pages(kind, length)))
            if all(names.of(kind, page, length) in files for kind, page in needed):
                return length
        return 0

    def _loader(
        self, names: _Names, kind: StoredKind, length: int
    ) -> Callable[[int], Block | None]:
        def load(page: int) -> Block | None:
            if not self.budget.make_room(kind.block_bytes):
                return None
            value = kind.new_block()
            if self._files.read(names.of(kind, page, length), kind.bytes_of(value)):
                return Block(value, kind.block_bytes, self.budget)
            # The file is damaged. The model computes the rest again, and it is then written anew.
            self._files.remove(names.of(kind, n, length) for n in range(page, pages_for(length)))
            return None

        return load


def _pages(kind: StoredKind, length: int) -> range:
    """Return the pages that a text needs to go on after `length` tokens."""
    return range(min(kind.first_page(length), pages_for(length) - 1), pages_for(length))

"""Loading and saving lookup's memory, where several processes share one file.

A save keeps what others have saved. It adds only what this process has learned since it last read
or wrote the file, so a text that another has forgotten does not come back.
"""

import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from outrider.drafters.lookup.memory import EVERYONE, UNSALTED, Memory, Remembered, newest
from outrider.drafters.protocol import Target
from outrider.files.failures import trying_to

OnEnginesThread = Callable[[Callable[[], Any]], Any]


class MemoryFiles:
    """Texts are known by their hashes here, so that nothing of a forgotten one is kept."""

    def __init__(self, memory: Memory, target: Target, call: OnEnginesThread) -> None:
        self._memory, self._target, self._call = memory, target, call
        # By path: the texts that we took from it or gave it.
        self._in_file: dict[str, set[int]] = {}
        self._forgotten: set[int] = set()
        self._lock = threading.Lock()

    def load(self, path: Path) -> None:
        from outrider.drafters.lookup.memory_file import read_memory  # slow to import

        with self._lock:
            texts = read_memory(path, self._target).texts
            self._call(lambda: self._memory.add(texts, self._target.vocab_size))
            self._in_file.setdefault(os.path.realpath(path), set()).update(_hashes(texts))
            self._forgotten -= _hashes(texts)

    def forget(self) -> None:
        """Empty the memory. The next save also takes its texts out of the file."""
        with self._lock:
            self._forgotten.update(_hashes(self._held()), *self._in_file.values())
            self._in_file.clear()
            self._call(self._memory.clear)

    def save(self, path: Path) -> None:
        import filelock

        real = os.path.realpath(path)
        with trying_to("write", path), self._lock, filelock.FileLock(f"{real}.lock"):
            self._merge_into(path, self._in_file.setdefault(real, set()))

    def _merge_into(self, path: Path, in_file: set[int]) -> None:
        from outrider.drafters.lookup.memory_file import Saved, read_memory, write_memory

        held, saved = self._held(), Saved([], 0)
        if path.is_file() and path.stat().st_size:
            saved = read_memory(path, self._target)
        else:
            in_file.clear()
        self._forgotten -= _hashes(held)  # it has learned these again
        kept = [text for text in saved.texts if hash(text) not in self._forgotten]
        new = [text for text in held if hash(text) not in in_file]
        once_each = [*dict.fromkeys(reversed(kept + new))][::-1]
        # A process with a small memory must not cut down the file of one with a large one.
        capacity = max(self._memory.capacity, saved.capacity)
        write_memory(path, Saved(newest(once_each, capacity), capacity), self._target)
        in_file.update(_hashes(held))

    def _held(self) -> list[Remembered]:
        """Observed text is saved as unsalted, as the next server may not be meant to share it."""
        texts: list[Remembered] = self._call(lambda: list(self._memory.texts))
        return [Remembered(UNSALTED if owner == EVERYONE else owner, data) for owner, data in texts]


def _hashes(texts: Iterable[Remembered]) -> set[int]:
    return set(map(hash, texts))

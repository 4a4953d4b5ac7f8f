"""The header of a GGUF file.

The `gguf` package's reader trusts every count, and takes seconds over a vocabulary. This one checks
each count against the bytes that are left before it allocates anything.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from outrider.errors import OutriderError
from outrider.files.config import damaged
from outrider.models.gguf.tensor_types import TENSOR_TYPES, TensorType, unknown_type

LONGEST_HEADER = 256 << 20  # bytes
MOST_ENTRIES = 1 << 16  # keys, or tensors
LONGEST_ARRAY = 1 << 22

_FIRST_READ = 1 << 16  # bytes. Each later read is four times what is held.
_STRING, _ARRAY = 8, 9
_CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # for `struct`, by value type


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies."""

    path: Path
    start: int
    shape: tuple[int, ...]  # outermost first, as NumPy has it
    type: TensorType

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block_values * self.type.block_bytes

    @property
    def bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Stored]
    digest: str  # of the metadata


Read = Callable[[int, int], bytes]  # from a start and a size; shorter at the file's end


def read_header(path: Path, size: int, read: Read) -> Header:
    """`size` is the whole file's."""
    return _Reader(path, size, read).header()


class _Reader:
    def __init__(self, path: Path, size: int, read: Read) -> None:
        self._path, self._size, self._read = path, size, read
        self._data, self._at = read(0, _FIRST_READ), 4

    def header(self) -> Header:
        if not self._data.startswith(b"GGUF"):
            raise OutriderError(
                f"{self._path} is not a GGUF file. Name one, or the folder that holds config.json."
            )
        if (version := self._number("I")) not in (2, 3):
            raise OutriderError(
                f"{self._path} has GGUF version {version}. Only 2 and 3, little-endian, are read."
            )
        tensors, keys = self._count("tensors", MOST_ENTRIES), self._count("keys", MOST_ENTRIES)
        metadata = {self._string(): self._value(self._number("I")) for _ in range(keys)}
        digest = xxhash.xxh3_64_hexdigest(self._data[: self._at])
        entries = [self._entry() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
            raise damaged(self._path, "general.alignment is no power of two")
        first, stored = self._at + -self._at % alignment, {}
        for name, shape, kind, offset in entries:
            if shape == (0,):  # how Ollama writes RoPE's factors for a Phi-3 that has none
                continue
            tensor = stored[name] = Stored(self._path, first + offset, shape, kind)
            if not all(shape) or shape[-1] % kind.block_values or offset % alignment:
                raise damaged(self._path, f"{name[:80]} has an impossible shape or offset")
            if tensor.start + tensor.bytes > self._size:
                raise damaged(self._path, f"{name[:80]} lies past its end")
        return Header(metadata, stored, digest)

    def _entry(self) -> tuple[str, tuple[int, ...], TensorType, int]:
        name, dimensions = self._string(), self._number("I")
        if not 1 <= dimensions <= 4:
            raise damaged(self._path, f"{name[:80]} has {dimensions} dimensions")
        shape, kind = self._numbers("Q", dimensions)[::-1], self._number("I")
        return name, shape, TENSOR_TYPES.get(kind) or unknown_type(kind), self._number("Q")

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self._number("I"), self._count("items in an array", LONGEST_ARRAY))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _CODES:
            raise damaged(self._path, f"it has a value of type {kind}")
        return list(self._numbers(_CODES[kind], count))

    def _count(self, what: str, most: int) -> int:
        if (count := self._number("Q")) > most:
            raise damaged(self._path, f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> int:
        return int.from_bytes(self._take(4 if code == "I" else 8), "little")

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(f"<{code}")))

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            self._read_on()
        return self._data[start : self._at]

    def _read_on(self) -> None:
        held, end = len(self._data), min(self._size, LONGEST_HEADER)
        if self._at <= end:
            self._data += self._read(held, min(end, max(self._at, 4 * held)) - held)
        if self._at > len(self._data):
            raise damaged(self._path, "its header runs past its end")

"""The file of converted weights: its layout, and opening it.

The file holds the architecture's weights in order, each starting on a multiple of 64 bytes, and
then a trailer: an XXH3-64 checksum of each span of 64 MiB, and a stamp of 32 bytes. The stamp is a
digest of the layout and the checkpoint's version, so a stale file fails as a damaged one does.
Every kernel set reads this layout, so machines can share a file.
"""

import contextlib
import hashlib
import itertools
import mmap
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from outrider import _core
from outrider.architectures.weight import FormatOf, Weight
from outrider.errors import OutriderError, first_line

SPAN = 64 << 20


@dataclass(frozen=True)
class Placement:
    weight: Weight  # its parts, or a run of them that have one format
    format: _core.Format | None  # None for floats
    start: int
    size: int
    is_remainder: bool = False  # it holds the weight minus its value in bf16


def _runs(weight: Weight, format_of: FormatOf) -> list[tuple[str | None, list[str]]]:
    """Join neighbouring parts of one format into one matrix, wherever they meet between tiles."""
    runs: list[tuple[str | None, list[str]]] = []
    for part in weight.parts:
        format = format_of(weight, part) if weight.is_packed else None
        format = "bf16" if weight.remainder else format
        if (
            runs
            and runs[-1][0] == format
            and not (format and weight.parts[runs[-1][1][-1]] % _core.TILE)
        ):
            runs[-1][1].append(part)
        else:
            runs.append((format, [part]))
    return runs


class Layout:
    def __init__(
        self, weights: Mapping[str, Weight], format_of: FormatOf, reader_version: int | None = None
    ) -> None:
        """A `reader_version` joins the stamp, so that what an earlier reader converted is stale."""
        self._reader = () if reader_version is None else (reader_version,)
        self.placements: dict[str, list[Placement]] = {name: [] for name in weights}
        self.size = 0
        for name, weight in weights.items():
            for format, parts in _runs(weight, format_of):
                run = replace(weight, parts={part: weight.parts[part] for part in parts})
                self.placements[name].append(self._place(run, format))
            if weight.remainder:
                self.placements[f"{name}.remainder"] = [self._place(weight, "q4", True)]

    def _place(self, weight: Weight, format: str | None, is_remainder: bool = False) -> Placement:
        kind, start, size = None, self.size, 4 * weight.outputs * (weight.inputs or 1)
        if format and weight.inputs:
            kind = _core.Format[format]
            size = _core.packed_bytes(kind, weight.outputs, weight.inputs)
        self.size += -(-size // 64) * 64
        return Placement(weight, kind, start, size, is_remainder)

    def __iter__(self) -> Iterator[Placement]:
        return iter(sorted(itertools.chain(*self.placements.values()), key=lambda p: p.start))

    def stamp(self, version: str) -> bytes:
        places = [(dict(p.weight.parts), p.weight.inputs, p.start, p.size) for p in self]
        return hashlib.sha256(ascii((version, places, *self._reader)).encode()).digest()


class MappedWeights:
    """Weights that are used where the page cache has them, so processes share one copy."""

    def __init__(self, mapping: mmap.mmap, layout: Layout) -> None:
        self.bytes = np.frombuffer(mapping, np.uint8)
        self.placements = layout.placements

    @classmethod
    def open(cls, path: Path, layout: Layout, version: str, threads: int) -> "MappedWeights | None":
        """Return None if the file is missing, stale or damaged."""
        starts, stamp = range(0, layout.size, SPAN), layout.stamp(version)
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_size != layout.size + 8 * len(starts) + len(stamp):
                    return None
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise OutriderError(f"Cannot load {path}: {first_line(error)}.") from error
        with contextlib.suppress(AttributeError, OSError):  # only Linux has it
            mapping.madvise(mmap.MADV_HUGEPAGE)
        if mapping[-len(stamp) :] != stamp:
            return None
        # Checking also maps every page, which the first pass would otherwise wait for.
        body = memoryview(mapping)[: layout.size]
        with ThreadPoolExecutor(threads) as pool:
            sums = b"".join(
                pool.map(lambda at: xxhash.xxh3_64(body[at : at + SPAN]).digest(), starts)
            )
        return cls(mapping, layout) if mapping[layout.size :] == sums + stamp else None

    def matrix(self, name: str) -> _core.Matrix:
        (only,) = self.stack(name)
        return only

    def stack(self, name: str) -> list[_core.Matrix]:
        return list(map(self._matrix, self.placements[name]))

    def _matrix(self, place: Placement) -> _core.Matrix:
        assert place.format is not None and place.weight.inputs is not None
        packed = self.bytes[place.start : place.start + place.size]
        return _core.Matrix(place.format, place.weight.outputs, place.weight.inputs, packed)

    def head(self, name: str) -> _core.Matrix:
        return self.matrix(name)

    def head_remainder(self, name: str) -> _core.Matrix | None:
        return self.matrix(f"{name}.remainder")

    def vector(self, name: str) -> list[float]:
        (place,) = self.placements[name]
        values: list[float] = (
            self.bytes[place.start : place.start + place.size].view("<f4").tolist()
        )
        return values

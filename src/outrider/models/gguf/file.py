"""A GGUF file, or the parts of a split one, read by the names of the original checkpoint."""

import functools
import json
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from outrider import _core
from outrider.errors import OutriderError, first_line
from outrider.files.writing import write_whole
from outrider.models.config import Config, damaged
from outrider.models.gguf import generation, settings, vocabulary
from outrider.models.gguf.header import Stored, read_header
from outrider.models.gguf.names import Naming
from outrider.models.hub_cache import HubCommit

_TOKENIZER_VERSION = 2  # changes whenever `vocabulary` would write other files
_VISION = ("v.", "mm.")  # tensors of an image encoder, which Ollama keeps in the same file


class GgufFile:
    """With `hub`, parts that are not downloaded yet are read from the hub, piece by piece."""

    def __init__(self, paths: Sequence[Path], hub: HubCommit | None = None) -> None:
        self.paths, self._hub = list(paths), hub
        headers = [read_header(p, self._size(p), functools.partial(self._read, p)) for p in paths]
        self._stored = {name: t for header in headers for name, t in header.tensors.items()}
        self._metadata = Config(paths[0], headers[0].metadata)
        self.tokenizer_key = f"{headers[0].digest}-{_TOKENIZER_VERSION}"
        if (parts := self._metadata.get("split.count", 1)) not in (0, len(paths)):
            raise OutriderError(
                f"{paths[0]} is one of {parts} parts. Keep their names, as in -00001-of-00002.gguf."
            )
        self.config = settings.config_of(self._metadata, self._stored, self._vector)
        self.generation = generation.config_of(self._metadata)
        _, family = settings.family_of(self._metadata)
        layers = self._metadata.count(f"{family.name}.block_count", most=1024)
        self._naming = Naming(family, layers, self.config.get("head_dim"))

    def write_tokenizer(self, folder: Path) -> None:
        for name, content in vocabulary.tokenizer_files(self._metadata).items():
            with write_whole(folder / name) as file:
                file.write(json.dumps(content).encode())

    def check_all_read(self, names: Collection[str]) -> None:
        """A tensor that nothing reads would have changed the arithmetic."""
        read = {self._naming.place(name)[0] for name in names}
        others = self._stored.keys() - read - set(settings.ROPE_TENSORS)
        if unread := sorted(name for name in others if not name.startswith(_VISION)):
            raise OutriderError(f"{self.paths[0]} has the tensor {unread[0]}, which is not run.")

    def check(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> None:
        tensor, expert = self._find(name)
        found = tensor.shape if expert is None or expert >= tensor.shape[0] else tensor.shape[1:]
        if found != shape:
            raise OutriderError(
                f"{self._naming.place(name)[0]} in {tensor.path} has the shape {tensor.shape}, "
                f"but its settings imply {shape}."
            )

    def type_of(self, name: str) -> str:
        return self._find(name)[0].type.name

    def format_of(self, name: str) -> str | None:
        """Name the native format that holds a tensor's own values, if there is one."""
        return _core.GGUF_FORMATS.get(self.type_of(name))

    def blocks(self, name: str, start: int, stop: int) -> NDArray[np.uint8]:
        """Return rows of a matrix as they are stored: (rows, bytes)."""
        (tensor, expert), rows = self._find(name), self._naming.rows(name, start, stop)
        first = int(rows.min())
        span = self._rows(
            tensor, (expert or 0) * tensor.shape[-2] + first, int(rows.max()) + 1 - first
        )
        return span[rows - first]

    def read(
        self, name: str, start: int, stop: int, transposed: bool = False
    ) -> NDArray[np.float32]:
        tensor = self._find(name)[0]
        if len(tensor.shape) > 1:
            return _floats(tensor, self.blocks(name, start, stop))
        values = _floats(tensor, self._rows(tensor, 0, 1))[0, self._naming.rows(name, start, stop)]
        return np.asarray(values - self._naming.offset(name), np.float32)

    def _vector(self, name: str) -> list[float]:
        tensor = self._stored[name]
        if len(tensor.shape) != 1 or tensor.shape[0] > 1024:
            raise damaged(tensor.path, f"{name} has the shape {tensor.shape}")
        return list(map(float, _floats(tensor, self._rows(tensor, 0, 1))[0]))

    def _find(self, name: str) -> tuple[Stored, int | None]:
        stored, expert = self._naming.place(name)
        if stored not in self._stored:
            raise OutriderError(f"{self.paths[0]} lacks the tensor {stored}. Fetch it again.")
        return self._stored[stored], expert

    def _rows(self, tensor: Stored, first: int, count: int) -> NDArray[np.uint8]:
        size = count * tensor.row_bytes
        data = self._read(tensor.path, tensor.start + first * tensor.row_bytes, size)
        if len(data) < size:
            raise damaged(tensor.path, "a tensor lies past its end")
        return np.frombuffer(data, np.uint8).reshape(count, -1)

    def _read(self, path: Path, start: int, size: int) -> bytes:
        if self._hub and not path.exists():
            return self._hub.read(self._hub.gguf[self.paths.index(path)], start, size)
        try:
            with path.open("rb") as file:
                return os.pread(file.fileno(), size, start)
        except OSError as error:
            raise OutriderError(f"Cannot read {path}: {first_line(error)}.") from error

    def _size(self, path: Path) -> int:
        if self._hub and not path.exists():
            part = self._hub.gguf[self.paths.index(path)]
            return self._hub.download_size([part]) or sys.maxsize  # if the hub does not say
        return path.stat().st_size


def _floats(tensor: Stored, blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
    try:
        with np.errstate(all="ignore"):  # what is not a number is refused later
            return np.ascontiguousarray(gguf.dequantize(blocks, tensor.type), np.float32)
    except NotImplementedError as error:
        raise OutriderError(
            f"{tensor.path} has the tensor type {tensor.type.name}, which cannot be read. "
            "Use a file in Q4_K_M, Q4_0 or Q8_0."
        ) from error

"""A checkpoint's tensors, a few rows at a time."""

import pickle
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from outrider.errors import OutriderError, first_line, needs_extra
from outrider.models.config import damaged


class Tensors(Protocol):
    """`transposed` says that safetensors would have a matrix as (inputs, outputs)."""

    def check(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> None: ...

    def read(
        self, name: str, start: int, stop: int, transposed: bool = False
    ) -> NDArray[np.float32]: ...


def finite(name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
    # A block's scale has 16 bits, which bounds the values. NaN fails the comparison too.
    if not -5e5 < values.min() <= values.max() < 5e5:
        raise OutriderError(f"The checkpoint is damaged: {name} holds NaN or huge values.")
    return values


class Shards:
    """Weights in safetensors files."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self._folder = shards[0].parent
        self._found = {
            name: (shard, shape, dtype)
            for shard in shards
            for name, shape, dtype in self._list(shard)
        }

    def _list(self, shard: Path) -> Iterator[tuple[str, tuple[int, ...], str]]:
        import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

        try:
            with safe_open(shard, "np") as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    tensor = file.get_slice(name)
                    yield name, tuple(tensor.get_shape()), tensor.get_dtype()
        except (SafetensorError, OSError) as error:
            raise damaged(shard, first_line(error)) from error

    def check(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> None:
        shape = shape[::-1] if transposed else shape
        shard, found, dtype = self._found[self._stored_name(name)]
        if dtype not in ("BF16", "F16", "F32"):
            raise OutriderError(
                f"{name} in {shard} is {dtype}. Use a checkpoint in bf16, f16 or f32."
            )
        if found != shape:
            raise OutriderError(
                f"{name} in {shard} has the shape {found}, but config.json implies {shape}."
            )

    def read(
        self, name: str, start: int, stop: int, transposed: bool = False
    ) -> NDArray[np.float32]:
        name = self._stored_name(name)
        # Opening the shard anew unmaps what was read before, so memory stays flat.
        with safe_open(self._found[name][0], "np") as file:
            tensor = file.get_slice(name)
            rows = tensor[:, start:stop].T if transposed else tensor[start:stop]
            return np.ascontiguousarray(rows, dtype=np.float32)

    def _stored_name(self, name: str) -> str:
        """A model may have been saved without its head, or inside one that also sees images."""
        rest = name.partition(".")[2]
        for candidate in (name, rest, f"language_model.{name}", f"model.language_model.{rest}"):
            if candidate in self._found:
                return candidate
        raise OutriderError(f"The weights in {self._folder} lack {name}. Fetch them again.")


class PickledShards(Shards):
    """Weights in pytorch_model.bin, or in its shards."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self._tensors = {shard: load_pickle(shard) for shard in shards}
        super().__init__(shards)

    def _list(self, shard: Path) -> Iterator[tuple[str, tuple[int, ...], str]]:
        for name, tensor in self._tensors[shard].items():
            dtype = str(tensor.dtype).removeprefix("torch.").replace("float", "f").upper()
            yield name, tuple(tensor.shape), dtype

    def read(
        self, name: str, start: int, stop: int, transposed: bool = False
    ) -> NDArray[np.float32]:
        name = self._stored_name(name)
        tensor = self._tensors[self._found[name][0]][name]
        rows = tensor[:, start:stop].T if transposed else tensor[start:stop]
        return np.array(rows.float().numpy(), np.float32, order="C")


def load_pickle(path: Path) -> dict[str, Any]:
    """Read torch's tensors by name, without running any code that the file holds."""
    with needs_extra("torch", f"Reading {path.name}"):
        import torch
    try:
        # Only the zip format, which torch has written since 1.6, can be mapped.
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {str(name): tensor.detach() for name, tensor in loaded.items()}
    except pickle.UnpicklingError as error:
        raise OutriderError(
            f"{path} is a pickle that holds code or is damaged, and was not run. Use safetensors."
        ) from error
    except Exception as error:  # torch raises many kinds for a damaged file
        raise damaged(path, first_line(error)) from error

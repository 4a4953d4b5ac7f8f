"""A checkpoint's tensors, a few rows at a time."""

import json
import pickle
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from outrider.architectures.weight import Slice, Weight, same_shape
from outrider.errors import OutriderError, first_line, needs_extra
from outrider.files.config import damaged

_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_FP8, _BYTES = "F8_E4M3", "U8"
_INTEGERS = {"I32": "int32", "I64": "int64"}
_NUMPY_TYPES = _FLOATS | _INTEGERS | {_FP8: "float8_e4m3fn", _BYTES: "uint8"}


class Tensors(Protocol):
    """A reader of tensors. `name` is a tensor's, and `weight` is the stack that it belongs to."""

    def has(self, name: str) -> bool: ...

    def check(self, name: str, weight: Weight) -> None: ...

    def read(self, name: str, weight: Weight, start: int, stop: int) -> NDArray[np.float32]: ...

    def exact_blocks(
        self, name: str, weight: Weight, format: str, start: int, stop: int
    ) -> NDArray[np.uint8] | None:
        """Return rows of a matrix as GGUF stores `format`: (rows, bytes).

        Return None unless that can be done without rounding them again.
        """


def finite(name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
    # A block's scale has 16 bits, which bounds the values. NaN fails the comparison too.
    if not -5e5 < values.min() <= values.max() < 5e5:
        raise OutriderError(f"The checkpoint is damaged: {name} holds NaN or huge values.")
    return values


class _Stored(NamedTuple):
    shard: Path
    shape: tuple[int, ...]
    dtype: str
    start: int = 0


class Shards:
    """Weights in safetensors files: as floats, as FP8 with scales, or as MXFP4."""

    def __init__(self, shards: Sequence[Path], block: Sequence[int] = ()) -> None:
        """`block` is the rows and columns that share a scale in FP8."""
        self._folder = shards[0].parent
        self._block = block if len(block) == 2 and all(block) else (128, 128)
        self._found = {name: stored for shard in shards for name, stored in self._list(shard)}

    def _list(self, shard: Path) -> Iterator[tuple[str, _Stored]]:
        """The library checks the header. Its NumPy reader lacks FP8, so we map the data."""
        try:
            with safe_open(shard, "np") as checked, shard.open("rb") as file:
                names = checked.keys()
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                data = file.tell()
        except (SafetensorError, OSError) as error:
            raise damaged(shard, first_line(error)) from error
        for name in names:
            entry = header[name]
            if entry["dtype"].startswith(("BF16", "F8")):
                import ml_dtypes  # noqa: F401  (teaches NumPy these types, and is slow to import)
            start = data + entry["data_offsets"][0]
            yield name, _Stored(shard, tuple(entry["shape"]), entry["dtype"], start)

    def _array(self, name: str) -> NDArray[Any]:
        """Each read maps the tensor anew, and unmaps it after, so memory stays flat."""
        shard, shape, dtype, start = self._found[name]
        return np.memmap(shard, _NUMPY_TYPES[dtype], "r", start, shape or (1,))

    def has(self, name: str) -> bool:
        return self._spelling(name) is not None

    def integers(self, name: str, length: int) -> NDArray[np.int64]:
        shard, shape, dtype, _ = self._found[self._stored_name(name)]
        if shape != (length,) or dtype not in _INTEGERS:
            raise OutriderError(f"{name} in {shard} must be {length:,} whole numbers.")
        return np.array(self._array(self._stored_name(name)), np.int64)

    def check(self, name: str, weight: Weight) -> None:
        place = self._place(name, weight)
        *outer, last = place.shape
        if weight.own_format:
            self._check(f"{place.fused}_blocks", (*outer, last // 32, 16), [_BYTES])
            self._check(f"{place.fused}_scales", (*outer, last // 32), [_BYTES])
            return
        shape = (*outer[:-1], last, outer[-1]) if place.transposed else place.shape
        self._check(place.fused, shape, [*_FLOATS, _FP8] if weight.inputs else [*_FLOATS])
        if self._found[place.fused].dtype == _FP8:
            self._check_scales(place.fused, shape)

    def _check(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str]) -> None:
        shard, found, dtype, _ = self._found[self._stored_name(name)]
        if dtype not in dtypes:
            raise OutriderError(
                f"{name} in {shard} is {dtype}. Use a checkpoint in bf16, f16 or f32."
            )
        if not same_shape(found, shape):
            raise OutriderError(
                f"{name} in {shard} has the shape {found}, but config.json implies {shape}."
            )

    def _check_scales(self, name: str, shape: tuple[int, ...]) -> None:
        """FP8 has one scale for the whole matrix, or one for each block. The last may be short."""
        scales = self._scales_name(name)
        blocks = [-(-n // side) for n, side in zip(shape[-2:], self._block, strict=True)]
        is_single = same_shape(self._found[scales].shape, ())
        self._check(scales, (1,) if is_single else (*shape[:-2], *blocks), [*_FLOATS])

    def _scales_name(self, name: str) -> str:
        """Checkpoints call them `_scale` or `_scale_inv`. Both multiply the weights."""
        return self._spelling(f"{name}_scale") or self._stored_name(f"{name}_scale_inv")

    def exact_blocks(
        self, name: str, weight: Weight, format: str, start: int, stop: int
    ) -> NDArray[np.uint8] | None:
        return self._blocks(name, weight, start, stop) if format == weight.own_format else None

    def _blocks(self, name: str, weight: Weight, start: int, stop: int) -> NDArray[np.uint8]:
        """Repack MXFP4 for GGUF, where byte j has weights j and j + 16, not 2j and 2j + 1."""
        place = self._place(name, weight)
        pairs, scales = (
            self._array(place.fused + part)[place.expert][place.rows[start:stop]]
            for part in ("_blocks", "_scales")
        )
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(stop - start, -1, 32)
        blocks = [scales.reshape(stop - start, -1, 1), codes[..., :16] | codes[..., 16:] << 4]
        return np.concatenate(blocks, axis=-1).reshape(stop - start, -1)

    def read(self, name: str, weight: Weight, start: int, stop: int) -> NDArray[np.float32]:
        if weight.own_format:
            import gguf  # slow to import

            with np.errstate(all="ignore"):  # what is not a number is refused later
                return gguf.dequantize(
                    self._blocks(name, weight, start, stop), gguf.GGMLQuantizationType.MXFP4
                )
        place = self._place(name, weight)
        rows, stored = np.asarray(place.rows[start:stop]), self._array(place.fused)
        own_shape = place.shape[place.expert is not None :]
        shape = own_shape[::-1] if place.transposed else own_shape
        own = stored.reshape(-1, *shape)[place.expert or 0]
        values = np.array((own.T if place.transposed else own)[rows], np.float32, order="C")
        if self._found[place.fused].dtype == _FP8:
            values *= self._scales(place, rows)
        return values

    def _scales(self, place: Slice, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        grid = self._array(self._scales_name(place.fused)).astype(np.float32)
        if grid.size == 1:
            return grid.reshape(1, 1)
        order = -1 if place.transposed else 1
        (height, width), (outputs, inputs) = self._block[::order], place.shape[-2:]
        shape = (-(-outputs // height), -(-inputs // width))
        own = grid.reshape(-1, *shape[::order])[place.expert or 0]
        by_row = (own.T if place.transposed else own)[rows // height]
        return np.asarray(by_row[:, np.arange(inputs) // width])

    def _place(self, name: str, weight: Weight) -> Slice:
        """Find a part under its own name, or else in the tensor that it may be fused into."""
        place = weight.slices.get(name)
        if place is None or (self._spelling(name) and not weight.own_format):
            whole = range(weight.parts[name])
            return Slice(
                self._stored_name(name), weight.shape(name), whole, None, weight.transposed
            )
        ending = "_blocks" if weight.own_format else ""
        if not (fused := self._spelling(place.fused + ending)):
            raise self._lacks(place.fused + ending if weight.own_format else name)
        return place._replace(fused=fused.removesuffix(ending))

    def _stored_name(self, name: str) -> str:
        if spelling := self._spelling(name):
            return spelling
        raise self._lacks(name)

    def _spelling(self, name: str) -> str | None:
        """Return the stored name. Its prefix differs in a bare model and in a multimodal one."""
        rest = name.partition(".")[2] if name.startswith(("model.", "transformer.")) else name
        candidates = [name, rest, f"language_model.{name}"]
        candidates += [f"model.{part}.{rest}" for part in ("language_model", "text_model")]
        return next((each for each in candidates if each in self._found), None)

    def _lacks(self, name: str) -> OutriderError:
        return OutriderError(f"The weights in {self._folder} lack {name}. Fetch them again.")


class PickledShards(Shards):
    """Weights in pytorch_model.bin, or in its shards."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self._tensors = {shard: load_pickle(shard) for shard in shards}
        super().__init__(shards)

    def _list(self, shard: Path) -> Iterator[tuple[str, _Stored]]:
        for name, tensor in self._tensors[shard].items():
            dtype = tensor.dtype.name.replace("float", "f").replace("int", "i").upper()
            yield name, _Stored(shard, tensor.shape, dtype)

    def _array(self, name: str) -> NDArray[Any]:
        return self._tensors[self._found[name].shard][name]


def load_safetensors(path: Path) -> dict[str, NDArray[Any]]:
    """Read a small file whole."""
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, and can take a second)

    try:
        return load_file(path)
    except (SafetensorError, OSError, TypeError, KeyError, AttributeError) as error:
        raise damaged(path, first_line(error)) from error


def load_pickle(path: Path) -> dict[str, NDArray[Any]]:
    """Read torch's tensors by name, without running any code that the file holds."""
    with needs_extra("torch", f"Reading {path.name}"):
        import torch
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and FP8)

    def as_array(tensor: Any) -> Any:
        """Torch hands NumPy no bfloat16 or FP8, so types of that size go by way of integers."""
        if whole := {1: torch.int8, 2: torch.int16}.get(tensor.itemsize):
            return tensor.view(whole).numpy().view(str(tensor.dtype).removeprefix("torch."))
        return tensor.numpy()

    try:
        # Only the zip format, which torch has written since 1.6, can be mapped.
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {str(name): as_array(tensor.detach()) for name, tensor in loaded.items()}
    except pickle.UnpicklingError as error:
        raise OutriderError(
            f"{path} is a pickle that holds code or is damaged, and was not run. Use safetensors."
        ) from error
    except Exception as error:  # torch raises many kinds for a damaged file
        raise damaged(path, first_line(error)) from error


def check_shapes(tensors: Tensors, weights: Iterable[Weight]) -> None:
    for weight in weights:
        for name in weight.parts:
            tensors.check(name, weight)

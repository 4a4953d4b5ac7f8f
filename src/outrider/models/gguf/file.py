"""A GGUF file, or the parts of a split one, read by the names of the original checkpoint."""

import functools
import json
import os
import re
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from outrider import _core, stored
from outrider.architectures.gguf_family import GgufFamily
from outrider.architectures.weight import Weight, same_shape
from outrider.errors import OutriderError, Unsupported
from outrider.files.config import Config, damaged
from outrider.files.failures import trying_to
from outrider.models.gguf import generation, ollama, settings, vocabulary
from outrider.models.gguf.header import Stored, read_header
from outrider.models.gguf.names import Naming
from outrider.models.gguf.tensor_types import TensorType
from outrider.models.gguf.widening import widened, wider_formats
from outrider.models.hub.client import Repository
from outrider.models.purpose import Purpose

_TOKENIZER_VERSION = 3  # changes whenever the same file would give another tokenizer
_RANK_POOLING = 4
_MTP = "mtp."  # tensors that a file has under this prefix keep the checkpoint's names and values
_ENCODERS = ("v.", "a.", "mm.", "vision_tower.", "model.vision_tower.")  # in Ollama's files
_SMALL_FLOATS = ("F8_E4M3", "NVFP4")  # every value of these is also one of bfloat16
# Two tensors may be stored as one. Each maps to the joined name, and whether its rows come second.
_JOINED = {
    "attn_qkv": ("attn_qkv_gate", False),
    "attn_gate": ("attn_qkv_gate", True),
    "ssm_beta": ("ssm_beta_alpha", False),
    "ssm_alpha": ("ssm_beta_alpha", True),
    "ffn_gate_exps": ("ffn_gate_up_exps", False),
    "ffn_up_exps": ("ffn_gate_up_exps", True),
}
# Other ways to join tensors, which we cannot read. They are known only so that the error says so.
_FUSED_OTHERWISE = {"attn_q": "attn_qkv", "attn_qkv": "ssm_in"}


class _Place(NamedTuple):
    name: str  # the file's
    tensor: Stored
    expert: int | None
    second: bool | None = None  # which of two it is, if the tensor is a joined one


class GgufFile:
    """With `hub`, parts that are not downloaded yet are read from the hub, piece by piece."""

    WEIGHTS_VERSION = 2  # changes whenever the same file would give other converted weights

    def __init__(self, paths: Sequence[Path], hub: Repository | None = None) -> None:
        self.paths, self._hub = list(paths), hub
        headers = [read_header(p, self._size(p), functools.partial(self._read, p)) for p in paths]
        tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
        self._as_written = Config(paths[0], headers[0].metadata), tensors
        self.metadata, self._stored, further_settings = ollama.translated(*self._as_written)
        self.architecture = str(self.metadata.get("general.architecture"))
        self.tokenizer_key = f"{headers[0].digest}-{_TOKENIZER_VERSION}"
        if (parts := self.metadata.get("split.count", 1)) not in (0, len(paths)):
            raise OutriderError(
                f"{paths[0]} is one of {parts} parts. Keep their names, as in -00001-of-00002.gguf."
            )
        try:
            self._check_types()
            config = settings.config_of(self.metadata, self._stored, self._vector)
        except Unsupported as why:
            config = settings.outline_of(self.metadata, why)
        self.config = Config(config.path, config.values | further_settings)
        self.generation = generation.config_of(self.metadata)

    @functools.cached_property
    def tensor_sizes(self) -> dict[str, int]:
        return {name: tensor.bytes for name, tensor in self._stored.items()}

    @property
    def purpose(self) -> Purpose:
        pooling = self.setting("pooling_type")
        if pooling == _RANK_POOLING or self._stored.keys() & {"cls.output.weight", "cls.weight"}:
            return "rerank"
        return "embedding" if pooling or self.setting("attention.causal") is False else "completion"

    @property
    def tensor_headers(self) -> Mapping[str, Stored]:
        return self._stored

    @property
    def type_name(self) -> str:
        """Name its mix of types, such as Q4_K_M."""
        names = {int(kind): kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
        number = self.metadata.get("general.file_type")
        return names.get(number, "") if isinstance(number, int) else ""

    @property
    def is_float32(self) -> bool:
        return all(tensor.type.name == "F32" for tensor in self._stored.values())

    @property
    def has_mtp_layer(self) -> bool:
        """Whether it has one under llama.cpp's names."""
        return any(".nextn.eh_proj." in name for name in self._stored)

    @property
    def is_in_ollamas_dialect(self) -> bool:
        return ollama.changes_model(self._as_written, (self.metadata, self._stored))

    def setting(self, key: str) -> object:
        """Return one of the architecture's own keys, such as "block_count"."""
        return self.metadata.get(f"{self.architecture}.{key}")

    @property
    def origins(self) -> list[str]:
        """The names that the file gives its model and those that it was made from."""
        keys = ("general.name", "general.base_model.0.repo_url", "general.base_model.0.name")
        names = [str(name) for key in keys if (name := self.metadata.get(key))]
        return [name.removeprefix("https://huggingface.co/") for name in names]

    def has(self, name: str) -> bool:
        return self._place(name)[0] in self._stored

    def write_tokenizer(self, folder: Path) -> None:
        for name, content in vocabulary.tokenizer_files(self.metadata).items():
            stored.TOKENIZERS.write(folder / name, json.dumps(content).encode())
        # Remove other releases'. Each folder is named DIGEST-VERSION, but version 1 wrote DIGEST.
        for other in folder.parent.glob("*"):
            found = re.fullmatch(r"[0-9a-f]{16,}(-\d+)?", other.name)
            if found and found[1] != f"-{_TOKENIZER_VERSION}":
                shutil.rmtree(other, ignore_errors=True)

    def check_all_read(self, weights: Collection[Weight]) -> None:
        """Refuse a tensor that we would ignore, as the model would be wrong without it."""
        read = {self._find(part).name for weight in weights for part in weight.parts}
        for matrix in [name.removesuffix(".weight") for name in read]:
            # An input_scale only rounds activations, so it is safe to ignore.
            read |= {f"{matrix}.scale", f"{matrix}.input_scale"}
        for name in sorted(self._stored.keys() - read - set(settings.ROPE_TENSORS)):
            is_another_models = name.startswith((*_ENCODERS, _MTP))
            if not is_another_models and not self._family.unused(self.config, name):
                raise Unsupported(
                    f"{self.paths[0]} has the tensor {name}, which the native backend does not run."
                )

    def check(self, name: str, weight: Weight) -> None:
        place, shape = self._find(name), weight.shape(name)
        found = place.tensor.shape
        if place.expert is not None:
            found = found[1:] if place.expert < found[0] else ()
        if place.second is not None and len(found) == 2 and found[0] > shape[0]:
            found = (shape[0], found[1])
        if not same_shape(found, shape) or found[-1:] != shape[-1:]:
            raise OutriderError(
                f"{place.name} in {place.tensor.path} has the shape {place.tensor.shape}, "
                f"but its settings imply {shape}."
            )
        scales = self._scales_name(place)
        count = 1 if place.expert is None else place.tensor.shape[0]
        if scales and self._stored[scales].shape != (count,):
            raise Unsupported(
                f"{scales} in {place.tensor.path} has the shape {self._stored[scales].shape}. "
                "The native backend runs only one scale for each matrix."
            )

    def type_of(self, name: str) -> TensorType:
        return self._find(name).tensor.type

    def own_format(self, name: str) -> str | None:
        """Name the format of ours that is the tensor's own type, if one is."""
        place = self._find(name)
        return None if self._scales_name(place) else _core.GGUF_FORMATS.get(place.tensor.type.name)

    def nearest_format(self, name: str) -> str:
        """Name the smallest format that holds the tensor's values.

        If none does, name the smallest whose error is well below the tensor's own.
        """
        kind = self.type_of(name)
        exact = ("bf16",) if kind.name in _SMALL_FLOATS else wider_formats(kind)
        if exact and not self._scales_name(self._find(name)):
            return exact[0]
        return "q4" if kind.bits < 3 else "q5" if kind.bits < 5 else "q8"

    def exact_blocks(
        self, name: str, weight: Weight, format: str, start: int, stop: int
    ) -> NDArray[np.uint8] | None:
        if format == self.own_format(name):
            return self._blocks(name, weight, start, stop)
        place = self._find(name)
        if format not in wider_formats(place.tensor.type) or self._scales_name(place):
            return None
        blocks = widened(place.tensor.type, self._blocks(name, weight, start, stop), format)
        if blocks is None:
            raise damaged(place.tensor.path, f"{place.name} holds NaN or huge values")
        return blocks

    def read(self, name: str, weight: Weight, start: int, stop: int) -> NDArray[np.float32]:
        place = self._find(name)
        if weight.inputs:
            values = place.tensor.type.floats(self._blocks(name, weight, start, stop))
            if scales := self._scales_name(place):
                values = values * np.float32(self._vector(scales)[place.expert or 0])
            return values
        (values,) = place.tensor.type.floats(self._rows(place.tensor, place.expert or 0, 1))
        values = values[self._naming.rows(name, start, stop)]
        return values if place.name.startswith(_MTP) else self._naming.from_file(name, values)

    @functools.cached_property
    def _family(self) -> GgufFamily:
        return settings.family_of(self.metadata)[1]

    @functools.cached_property
    def _naming(self) -> Naming:
        blocks = self.metadata.count(f"{self._family.name}.block_count", most=1024)
        layers = self.config.count("num_hidden_layers", blocks)  # which leaves an MTP layer out
        return Naming(self._family, layers, self.config.get("head_dim"))

    def _check_types(self) -> None:
        for name, tensor in self._stored.items():
            if not tensor.type.block_bytes:
                raise Unsupported(f"{name[:80]} in {tensor.path} has {tensor.type.name}.")

    def _scales_name(self, place: _Place) -> str | None:
        """Name the tensor that multiplies a whole matrix, or each expert's, as FP8 files have."""
        name = f"{place.name.removesuffix('.weight')}.scale"
        if name not in self._stored:
            return None
        # Gemma 4's experts and router have scales of such names, which its layers apply.
        is_read_by_its_family = name.split(".", 2)[-1] in self._family.names.values()
        return None if is_read_by_its_family else name

    def _blocks(self, name: str, weight: Weight, start: int, stop: int) -> NDArray[np.uint8]:
        place, rows = self._find(name), self._naming.rows(name, start, stop)
        height = place.tensor.shape[-2] if len(place.tensor.shape) > 1 else 1
        before = (place.expert or 0) * height + (height - weight.parts[name] if place.second else 0)
        first = int(rows.min())
        return self._rows(place.tensor, before + first, int(rows.max()) + 1 - first)[rows - first]

    def _vector(self, name: str) -> list[float]:
        tensor = self._stored[name]
        if len(tensor.shape) != 1 or tensor.shape[0] > 1024:
            raise damaged(tensor.path, f"{name} has the shape {tensor.shape}")
        return list(map(float, tensor.type.floats(self._rows(tensor, 0, 1))[0]))

    def _place(self, name: str) -> tuple[str, int | None]:
        kept = name.startswith(_MTP) and name in self._stored
        return (name, None) if kept else self._naming.place(name)

    def _find(self, name: str) -> _Place:
        wanted, expert = self._place(name)
        if wanted in self._stored:
            return _Place(wanted, self._stored[wanted], expert)
        for own, (joined, second) in _JOINED.items():
            if (other := wanted.replace(f".{own}.weight", f".{joined}.weight")) in self._stored:
                return _Place(other, self._stored[other], expert, second)
        layer, _, role = wanted.removesuffix(".weight").rpartition(".")
        fused = f"{layer}.{_FUSED_OTHERWISE.get(role)}.weight"
        if role in _FUSED_OTHERWISE and fused in self._stored:
            raise Unsupported(
                f"{self.paths[0]} has the fused tensor {fused}, where the native backend needs "
                f"{wanted}."
            )
        raise OutriderError(f"{self.paths[0]} lacks the tensor {wanted}. Fetch it again.")

    def _rows(self, tensor: Stored, first: int, count: int) -> NDArray[np.uint8]:
        size = count * tensor.row_bytes
        data = self._read(tensor.path, tensor.start + first * tensor.row_bytes, size)
        if len(data) < size:
            raise damaged(tensor.path, "a tensor lies past its end")
        return np.frombuffer(data, np.uint8).reshape(count, -1)

    def _read(self, path: Path, start: int, size: int) -> bytes:
        if self._hub and not path.exists():
            return self._hub.read(path.relative_to(self._hub.folder).as_posix(), start, size)
        with trying_to("read", path), path.open("rb") as file:
            return os.pread(file.fileno(), size, start)

    def _size(self, path: Path) -> int:
        if self._hub and not path.exists():
            part = path.relative_to(self._hub.folder).as_posix()
            return self._hub.download_size([part]) or sys.maxsize  # if the hub does not say
        return path.stat().st_size

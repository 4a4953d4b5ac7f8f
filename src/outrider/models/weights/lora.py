"""LoRA adapters, as PEFT or llama.cpp stores them, and merging one into a model's weights.

An adapter changes a matrix W to W + scale * B @ A, where A and B are thin.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.architectures.weight import Weight, same_shape
from outrider.errors import OutriderError, real_number
from outrider.files.config import Config, damaged
from outrider.files.failures import trying_to
from outrider.models.file_names import ADAPTER_CONFIG, ENCODER_TENSOR
from outrider.models.weights.tensors import Tensors, load_safetensors

Floats = NDArray[np.float32]
Rows = NDArray[np.intp]

_PEFT_TENSOR = re.compile(
    r"(?P<module>.+?)(\.base_layer)?\.((lora_(?P<embedding>embedding_)?(?P<role>A|B)"
    r"|lora_(?P<dora>magnitude_vector))(\.weight)?|(?P<whole>\w+))"
)
_WRAPPERS = re.compile(r"^((base_model|model|language_model|text_model|transformer)\.)+")


@dataclass
class Change:
    """What an adapter does to one tensor."""

    name: str  # as the adapter has it, for errors
    a: Floats | None = None  # (rank, inputs)
    b: Floats | None = None  # (outputs, rank)
    scale: float = 1.0
    magnitudes: Floats | None = None  # DoRA gives each row this length
    whole: Floats | None = None  # takes the tensor's place

    def check(self, shape: tuple[int, ...], model: str) -> None:
        a, b = self.a, self.b
        found = [self.whole.shape] if self.whole is not None else []
        if a is not None and a.ndim > 2:
            raise OutriderError(
                f"The adapter changes the convolution {self.name}. Merge it with PEFT first."
            )
        if a is not None or b is not None:
            if a is None or b is None or not a.ndim == b.ndim == 2 or len(a) != b.shape[1]:
                raise OutriderError(f"The adapter is damaged: {self.name} has no matching halves.")
            found.append((len(b), a.shape[1]))
        if self.magnitudes is not None:
            found.append((self.magnitudes.size, *shape[1:]))
        if wrong := [each for each in found if not same_shape(each, shape)]:
            raise OutriderError(
                f"The adapter's {self.name} has the shape {wrong[0]}, but in {model} it has "
                f"{shape}. The adapter was made for another model."
            )

    def applied(self, values: Floats, rows: Rows) -> Floats:
        """`values` are these rows of the tensor."""
        values = values if self.whole is None else self.whole[rows].reshape(values.shape)
        if self.a is not None and self.b is not None:
            values = values + np.float32(self.scale) * self.b[rows] @ self.a
        if self.magnitudes is not None:
            lengths = np.linalg.norm(values, axis=1)
            values = values * (self.magnitudes.ravel()[rows] / lengths)[:, None]
        return values


@dataclass(frozen=True)
class Adapter:
    path: Path  # of its weights: a GGUF file, or else safetensors beside PEFT's config
    is_gguf: bool

    @property
    def files(self) -> list[Path]:
        return [self.path] if self.is_gguf else [self.path, self.path.with_name(ADAPTER_CONFIG)]

    def changes(self) -> dict[str, Change]:
        """Return those of the text model, by the tensor's name in GGUF or its `plain_name`."""
        if self.is_gguf:
            return _gguf_changes(self.path)
        return _peft_changes(self.path, lambda name: not ENCODER_TENSOR.search(name))

    def image_encoder_changes(self) -> dict[str, Change]:
        def is_for_images(name: str) -> bool:
            part = ENCODER_TENSOR.search(name)
            return part is not None and "audio" not in part[0]

        return {} if self.is_gguf else _peft_changes(self.path, is_for_images)


def plain_name(tensor: str) -> str:
    """Leave out the prefixes, which differ between a bare model and one that also sees images."""
    # Before version 5, `transformers` had one more level in some image encoders.
    return _WRAPPERS.sub("", tensor).replace("vision_tower.vision_model.", "vision_tower.")


def check_all_used(changes: Mapping[str, Change], used: Iterable[str], model: str) -> None:
    if unused := sorted(changes.keys() - set(used)):
        raise OutriderError(
            f"The adapter changes {changes[unused[0]].name}, which {model} lacks. "
            "It was made for another model."
        )


def check_untied(changes: Iterable[Change], is_tied: bool, model: str) -> None:
    shared = (c.name for c in changes if re.search(r"embed_tokens|wte|token_embd|lm_head", c.name))
    if is_tied and (name := next(shared, None)):
        raise OutriderError(
            f"The adapter changes {name}, but {model} has one matrix for its embedding and its "
            "output head. Merge the adapter with PEFT first."
        )


def merge_into(module: Any, changes: Mapping[str, Change], model: str) -> None:
    """Change the weights of a torch module in place."""
    tensors = {}
    for prefix, layer in module.named_modules():
        is_transposed = type(layer).__name__ == "Conv1D"  # as GPT-2 has its matrices
        for key, own in (
            *layer.named_parameters(recurse=False),
            *layer.named_buffers(recurse=False),
        ):
            data = own.data if own.ndim else own.data[None]
            tensors[plain_name(f"{prefix}.{key}")] = data.t() if is_transposed else data
    check_all_used(changes, tensors, model)
    for key, change in changes.items():
        change.check(tuple((tensor := tensors[key]).shape), model)
        merged = change.applied(tensor.float().numpy(), np.arange(len(tensor)))
        tensor.copy_(tensor.new_tensor(merged))


class Merged:
    """A checkpoint's `Tensors`, with an adapter merged in."""

    def __init__(self, base: Tensors, changes: Mapping[str, tuple[Change, Rows]]) -> None:
        """For each tensor that is changed: how, and which of the change's rows are its own."""
        self._base, self._changes = base, changes

    def has(self, name: str) -> bool:
        return self._base.has(name)

    def check(self, name: str, weight: Weight) -> None:
        self._base.check(name, weight)

    def read(self, name: str, weight: Weight, start: int, stop: int) -> Floats:
        values = self._base.read(name, weight, start, stop)
        if name not in self._changes:
            return values
        change, rows = self._changes[name]
        return change.applied(values, rows[start:stop])

    def exact_blocks(
        self, name: str, weight: Weight, format: str, start: int, stop: int
    ) -> NDArray[np.uint8] | None:
        is_changed = name in self._changes
        return None if is_changed else self._base.exact_blocks(name, weight, format, start, stop)


def _peft_changes(path: Path, is_wanted: Callable[[str], bool]) -> dict[str, Change]:
    config = Config.read(path.with_name(ADAPTER_CONFIG))
    if config.get("peft_type") != "LORA" or config.get("alora_invocation_tokens"):
        raise OutriderError(f"{path.parent} is no plain LoRA adapter. Merge it with PEFT first.")
    changes: dict[str, Change] = {}
    for name, stored in load_safetensors(path).items():
        if not is_wanted(name):
            continue
        found = _PEFT_TENSOR.fullmatch(name)
        if not found or "lora_" in found["module"] + (found["whole"] or ""):
            raise OutriderError(f"{path} has the tensor {name[:200]}, which cannot be merged.")
        module, values = plain_name(found["module"]), stored.astype(np.float32)
        key = f"{module}.{found['whole'] or 'weight'}"
        change = changes.setdefault(key, Change(key))
        if found["whole"]:
            change.whole = np.atleast_1d(values)
        elif found["dora"]:
            change.magnitudes = values
        elif (found["role"] == "A") != bool(found["embedding"]):  # an embedding's are transposed
            change.a = values.T if found["embedding"] else values
            change.scale = _peft_scale(config, found["module"], len(change.a))
        else:
            change.b = values.T if found["embedding"] else values
    return changes


def _peft_scale(config: Config, module: str, rank: int) -> float:
    module = module.removeprefix("base_model.model.")
    try:
        patterns = config.section("alpha_pattern").values.items()
        own = [alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", module)]
    except re.error as error:
        raise damaged(config.path, "alpha_pattern has a bad pattern") from error
    given = own[0] if own else config.get("lora_alpha", 8)
    alpha = real_number(f"lora_alpha in {config.path}", given, 0, 1e9)
    return alpha / max(1, math.sqrt(rank) if config.get("use_rslora") else rank)


def _gguf_changes(path: Path) -> dict[str, Change]:
    from outrider.models.gguf.header import read_header  # slow to import

    with trying_to("read", path):
        data = np.memmap(path, np.uint8, "r")
    header = read_header(path, len(data), lambda start, size: data[start : start + size].tobytes())
    metadata = Config(path, header.metadata)
    if metadata.get("adapter.type") != "lora" or metadata.get("adapter.alora.invocation_tokens"):
        raise OutriderError(f"{path} is no plain LoRA adapter.")
    changes: dict[str, Change] = {}
    for name, tensor in header.tensors.items():
        key, _, role = name.rpartition(".")
        if role not in ("lora_a", "lora_b") or len(tensor.shape) != 2 or not tensor.bytes:
            raise OutriderError(f"{path} has the tensor {name[:200]}, which cannot be merged.")
        rows = data[tensor.start : tensor.start + tensor.bytes].reshape(tensor.shape[0], -1)
        change, values = changes.setdefault(key, Change(key)), tensor.type.floats(np.array(rows))
        if (role == "lora_a") == (key == "token_embd.weight"):
            change.b = values
        else:
            change.a = values.T if role == "lora_b" else values
            change.scale = metadata.number("adapter.lora.alpha", 0, 0, 1e9) / len(change.a) or 1.0
    return changes

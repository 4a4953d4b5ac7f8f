"""From a checkpoint to a GGUF file, a tensor at a time."""

import dataclasses
import fnmatch
import logging
import math
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from outrider.architectures import architecture_of
from outrider.architectures.protocol import Architecture, Weight
from outrider.chat.tokenizer import ChatTokenizer
from outrider.convert.calibration import MOST_TOKENS, measure_importance, weighted_q4
from outrider.convert.metadata import model_metadata, sampling_metadata
from outrider.convert.vocabulary import tokenizer_metadata
from outrider.errors import OutriderError, size_text
from outrider.files.writing import write_whole
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf.names import Naming
from outrider.models.model import Model
from outrider.models.tensors import Tensors, finite
from outrider.progress import progress_bar
from outrider.runners.cpu.runner import CpuRunner
from outrider.runners.cpu.weights import check_shapes, uniform
from outrider.runners.runtime import Runtime
from outrider.sampling.logits import FloatArray

log = logging.getLogger("outrider")

TYPES = {"q8": "Q8_0", "q4": "Q4_0", "bf16": "BF16", "f16": "F16", "f32": "F32"}
_ROWS_AT_ONCE = 32  # few enough to stay in cache while scales are tried


@dataclass
class _Tensor:
    """One tensor of the file: one of the checkpoint's, or one from each expert."""

    key: str  # the architecture's name for its weight
    weight: Weight
    shape: tuple[int, ...]
    format: str
    sources: list[str] = field(default_factory=list)

    @property
    def type(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[TYPES[self.format]]

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.type)


def write_gguf(
    model: Model,
    output: Path,
    patterns: Sequence[tuple[str, str]] = (),
    text: str | None = None,
    threads: int | None = None,
    offline: bool = False,
) -> None:
    """Of the (glob, format) patterns, the last that matches a tensor counts. `text` calibrates."""
    checkpoint, runtime = Checkpoint.find(model, offline), Runtime(threads)
    architecture, tokenizer = (
        architecture_of(checkpoint),
        ChatTokenizer.load(model, checkpoint, offline),
    )
    metadata, factors = model_metadata(checkpoint, architecture)
    metadata |= tokenizer_metadata(checkpoint, tokenizer, architecture.vocab_size)
    metadata |= sampling_metadata(checkpoint)
    shape, family = architecture.attention, metadata.pop("general.architecture")
    naming, format = Naming(architecture.GGUF, shape.layers, shape.head_size), model.weights or "q8"
    planned = _plan(architecture, naming, format, patterns)
    if text is not None and all(tensor.format != "q4" for tensor in planned.values()):
        raise OutriderError("Calibration chooses 4-bit scales, but no tensor is q4. Set --weights.")
    tensors = checkpoint.tensors()
    check_shapes(tensors, architecture.weights().values())

    with write_whole(output) as file, ThreadPoolExecutor(runtime.threads) as pool:
        sizes = {name: math.prod(tensor.byte_shape) for name, tensor in planned.items()}
        if (size := sum(sizes.values())) > (free := shutil.disk_usage(output.parent).free):
            raise OutriderError(f"{output} needs {size_text(size)}, but {size_text(free)} is free.")
        importance = {} if text is None else _calibrate(checkpoint, model, runtime, tokenizer, text)
        writer = gguf.GGUFWriter(file.name, family)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_file_type(
            gguf.LlamaFileType[f"MOSTLY_{TYPES[format]}".replace("MOSTLY_F32", "ALL_F32")]
        )
        for key, value in metadata.items():
            whole, guessed = gguf.GGUFValueType.UINT32, gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, whole if type(value) is int else guessed)
        for name, values in factors.items():
            writer.add_tensor_info(name, [len(values)], np.dtype(np.float32), 4 * len(values))
        for name, tensor in planned.items():
            writer.add_tensor_info(
                name, tensor.byte_shape, np.dtype(np.uint8), sizes[name], tensor.type
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in factors.values():
            writer.write_tensor_data(np.array(values, np.float32))
        with progress_bar("Writing") as show:
            for name, tensor in planned.items():
                writer.write_tensor_data(
                    _encoded(tensor, tensors, naming, importance.get(tensor.key), pool)
                )
                del sizes[name]
                show(1 - sum(sizes.values()) / size)
        writer.close()


def _plan(
    architecture: Architecture, naming: Naming, format: str, patterns: Sequence[tuple[str, str]]
) -> dict[str, _Tensor]:
    planned: dict[str, _Tensor] = {}
    for key, weight in architecture.weights().items():
        for source, rows in weight.parts.items():
            name, expert = naming.place(source)
            shape = (rows,) if weight.inputs is None else (rows, weight.inputs)
            usual = "f32" if weight.exact or len(shape) == 1 else uniform(format)(weight, source)
            tensor = planned.setdefault(name, _Tensor(key, weight, shape, usual))
            tensor.sources.append(source)
            tensor.shape = shape if expert is None else (expert + 1, *shape)
    matrices = [name for name, tensor in planned.items() if len(tensor.shape) > 1]
    for pattern, chosen in patterns:
        if not (names := [name for name in matrices if fnmatch.fnmatchcase(name, pattern)]):
            raise OutriderError(
                f"No matrix matches {pattern!r}. Their names are like {matrices[2]}."
            )
        for name in names:
            planned[name].format = chosen
    odd = [n for n, t in planned.items() if t.format in ("q8", "q4") and t.shape[-1] % 32]
    for name in odd:
        planned[name].format = "bf16"
    if odd:
        log.warning("%s and %d more have no whole blocks, so they stay bf16.", odd[0], len(odd) - 1)
    return planned


def _calibrate(
    checkpoint: Checkpoint, model: Model, runtime: Runtime, tokenizer: ChatTokenizer, text: str
) -> dict[str, FloatArray]:
    tokens = tokenizer.encode(text[: 20 * MOST_TOKENS], opening=True)[:MOST_TOKENS]
    if len(tokens) < 64:
        raise OutriderError(f"The text to calibrate on has {len(tokens)} tokens. Give 64 or more.")
    runner = CpuRunner(checkpoint, dataclasses.replace(model, weights="q8"), runtime)
    with progress_bar("Calibrating") as show:
        return measure_importance(runner, runtime, tokens, show)


def _encoded(
    tensor: _Tensor,
    tensors: Tensors,
    naming: Naming,
    importance: FloatArray | None,
    pool: ThreadPoolExecutor,
) -> NDArray[Any]:
    def encode(rows: FloatArray) -> NDArray[Any]:
        if tensor.format == "q4" and importance is not None:
            return weighted_q4(rows, importance)
        return gguf.quantize(rows, tensor.type)

    parts: list[NDArray[Any]] = []
    count = tensor.shape[-min(2, len(tensor.shape))]
    for source in tensor.sources:
        values = finite(source, tensors.read(source, 0, count, tensor.weight.transposed))
        values = values[np.argsort(naming.rows(source, 0, count))]
        values += naming.offset(source)
        parts += pool.map(encode, np.array_split(values, -(-count // _ROWS_AT_ONCE)))
    return np.concatenate(parts)

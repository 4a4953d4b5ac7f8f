"""From a checkpoint to a GGUF file, a tensor at a time."""

import fnmatch
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from outrider.architectures import architecture_of
from outrider.architectures.drafters.mtp import PREFIX, MtpLayer
from outrider.architectures.llama import Llama
from outrider.architectures.protocol import Architecture
from outrider.architectures.weight import Weight, uniform
from outrider.chat.tokenizer import ChatTokenizer
from outrider.convert.metadata import model_metadata, sampling_metadata
from outrider.convert.vocabulary import tokenizer_metadata
from outrider.convert.weighted_q4 import weighted_q4
from outrider.errors import OutriderError
from outrider.files.failures import check_disk_space
from outrider.files.writing import write_whole
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf.names import Naming
from outrider.models.model import Model
from outrider.models.weights import mtp_files
from outrider.models.weights.tensors import Tensors, check_shapes, finite
from outrider.progress import progress_bar
from outrider.sampling.logits import FloatArray

log = logging.getLogger("outrider")

# Returns, for each weight, how much each of its inputs matters.
Calibration = Callable[[Model, Checkpoint, ChatTokenizer], dict[str, FloatArray]]

TYPES = {"q8": "Q8_0", "q5": "Q5_0", "q4": "Q4_0", "bf16": "BF16", "f16": "F16", "f32": "F32"}
_ROWS_AT_ONCE = 32  # few enough to stay in cache while scales are tried
_WEIGHTS_AT_ONCE = 1 << 23  # bounds memory, as one embedding may have billions of weights


@dataclass
class PlannedTensor:
    """One tensor of the file: one of the checkpoint's, or one from each expert."""

    key: str  # the architecture's name for its weight
    shape: tuple[int, ...]
    format: str
    sources: dict[str, Weight] = field(default_factory=dict)
    order: tuple[int, list[int]] | None = None  # see Llama.gguf_order

    @property
    def type(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[TYPES.get(self.format, self.format.upper())]

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.type)


class FilePlan:
    """All of a GGUF file but its tensors' data. Making one reads no weights."""

    def __init__(
        self,
        model: Model,
        checkpoint: Checkpoint,
        offline: bool,
        format: str,
        patterns: Sequence[tuple[str, str]],
        with_mtp: bool,
    ) -> None:
        architecture = architecture_of(checkpoint)
        self.tokenizer = ChatTokenizer.load(model, checkpoint, offline)
        shape, self.weights = architecture.attention, architecture.weights()
        if with_mtp:
            self.weights |= {PREFIX + key: w for key, w in MtpLayer(architecture).weights().items()}
        self.naming = Naming(architecture.GGUF, shape.layers, shape.head_size)
        self.tensors = _plan_tensors(architecture, self.weights, self.naming, format, patterns)
        metadata, self._factors = model_metadata(checkpoint, architecture, self.tensors, with_mtp)
        vocabulary = tokenizer_metadata(checkpoint, self.tokenizer, architecture.vocab_size)
        self.metadata = metadata | vocabulary

    def start_file(self, path: Path) -> gguf.GGUFWriter:
        """Write all but the data of the planned tensors, which must follow in their order."""
        writer = gguf.GGUFWriter(path, self.metadata["general.architecture"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self.metadata.items():
            if key != "general.architecture":
                whole, guessed = gguf.GGUFValueType.UINT32, gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, whole if type(value) is int else guessed)
        for name, values in self._factors.items():
            writer.add_tensor_info(name, [len(values)], np.dtype(np.float32), 4 * len(values))
        for name, tensor in self.tensors.items():
            shape = tensor.byte_shape
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in self._factors.values():
            writer.write_tensor_data(np.array(values, np.float32))
        return writer


def write_gguf(
    model: Model,
    output: Path,
    patterns: Sequence[tuple[str, str]] = (),
    calibration: Calibration | None = None,
    threads: int | None = None,
    offline: bool = False,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Convert a model, with `notes` as further metadata. A `calibration` guides its 4-bit scales.

    Each pattern is a glob for tensors' names, and a format. The last that matches counts.
    """
    checkpoint = Checkpoint.find(model, offline)
    format = model.weights or "q8"
    with_mtp = mtp_files.may_have_mtp(checkpoint) and mtp_files.has_mtp(checkpoint)
    plan = FilePlan(model, checkpoint, offline, format, patterns, with_mtp)
    planned = plan.tensors
    plan.metadata |= sampling_metadata(checkpoint) | dict(notes or {})
    file_type = f"MOSTLY_{TYPES[format]}".replace("MOSTLY_F32", "ALL_F32")
    plan.metadata["general.file_type"] = int(gguf.LlamaFileType[file_type])
    if calibration and all(tensor.format != "q4" for tensor in planned.values()):
        raise OutriderError("Calibration chooses 4-bit scales, but no tensor is q4. Set --weights.")
    tensors = checkpoint.tensors()
    check_shapes(tensors, plan.weights.values())

    with write_whole(output) as file, ThreadPoolExecutor(threads or os.cpu_count()) as pool:
        sizes = {name: math.prod(tensor.byte_shape) for name, tensor in planned.items()}
        size = sum(sizes.values())
        check_disk_space(output.name, size, output.parent, "write it elsewhere")
        importance = calibration(model, checkpoint, plan.tokenizer) if calibration else {}
        writer = plan.start_file(Path(file.name))
        with progress_bar("Writing") as show:
            for name, tensor in planned.items():
                data = _encoded(tensor, tensors, plan.naming, importance.get(tensor.key), pool)
                writer.write_tensor_data(data)
                del sizes[name]
                show(1 - sum(sizes.values()) / size)
        writer.close()


def _plan_tensors(
    architecture: Architecture,
    weights: dict[str, Weight],
    naming: Naming,
    format: str,
    patterns: Sequence[tuple[str, str]],
) -> dict[str, PlannedTensor]:
    planned: dict[str, PlannedTensor] = {}
    for key, weight in weights.items():
        for source in weight.parts:
            (name, expert), shape = naming.place(source), weight.shape(source)
            is_quantised = weight.is_packed and not weight.exact
            usual = uniform(format)(weight, source) if is_quantised else "f32"
            tensor = planned.setdefault(name, PlannedTensor(key, shape, usual))
            tensor.sources[source] = weight
            if isinstance(architecture, Llama):
                tensor.order = architecture.gguf_order(source)
            tensor.shape = shape if expert is None else (expert + 1, *shape)
    matrices = [name for name, t in planned.items() if all(w.is_packed for w in t.sources.values())]
    for pattern, chosen in patterns:
        if not (names := [name for name in matrices if fnmatch.fnmatchcase(name, pattern)]):
            raise OutriderError(
                f"No matrix matches {pattern!r}. Their names are like {matrices[2]}."
            )
        for name in names:
            planned[name].format = chosen
    odd = [n for n, t in planned.items() if t.format in ("q8", "q5", "q4") and t.shape[-1] % 32]
    for name in odd:
        planned[name].format = "bf16"
    if odd:
        log.warning("%s and %d more have no whole blocks, so they stay bf16.", odd[0], len(odd) - 1)
    return planned


def _encoded(
    tensor: PlannedTensor,
    tensors: Tensors,
    naming: Naming,
    importance: FloatArray | None,
    pool: ThreadPoolExecutor,
) -> NDArray[Any]:
    axis, order = tensor.order or (None, [])
    if axis == 1 and importance is not None:
        importance = importance[order]

    def encode(rows: FloatArray) -> NDArray[Any]:
        if tensor.format == "q4" and importance is not None:
            return weighted_q4(rows, importance)
        return gguf.quantize(rows, tensor.type)

    def pieces(source: str, weight: Weight, rows: NDArray[np.intp]) -> Iterable[NDArray[Any]]:
        first, end = int(rows.min()), int(rows.max()) + 1
        if weight.is_packed and axis != 1:
            blocks = tensors.exact_blocks(source, weight, tensor.format, first, end)
            if blocks is not None:
                return [blocks[rows - first]]
        values = finite(source, tensors.read(source, weight, first, end))[rows - first]
        values = naming.to_file(source, values.take(order, axis=1) if axis == 1 else values)
        return pool.map(encode, np.array_split(values, -(-len(values) // _ROWS_AT_ONCE)))

    encoded, filled = np.empty(math.prod(tensor.byte_shape), np.uint8), 0
    for source, weight in tensor.sources.items():
        count = weight.parts[source]
        rows = np.argsort(naming.rows(source, 0, count))  # the checkpoint's, in the file's order
        rows = rows[order] if axis == 0 else rows
        for wanted in np.array_split(rows, -(-count * (weight.inputs or 1) // _WEIGHTS_AT_ONCE)):
            for piece in pieces(source, weight, wanted):
                encoded[filled : filled + piece.nbytes] = piece.ravel().view(np.uint8)
                filled += piece.nbytes
    return encoded

"""GGUF files of any shape with random weights, written as blocks so that they fit in memory."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import tokenizers
from numpy.typing import NDArray

from outrider.convert.job import FilePlan
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model

_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_SCALES = {"Q4_K": {0: 6e-5, 2: 4.5e-4}, "Q6_K": {208: 1.5e-5}}  # by their place in a block
_SCALES |= {"IQ3_XXS": {0: 1e-4}}

LLAMA_8B = {"model_type": "llama", "vocab_size": 128_256, "num_hidden_layers": 32}
LLAMA_8B |= {"hidden_size": 4096, "intermediate_size": 14_336}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}


def write_tokenizer(folder: Path) -> None:
    """Write one that has a token for each byte, for models whose text means nothing."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "qz"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("q", "z")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def q4_k_m(name: str, inputs: int, sensitive: bool) -> str:
    """Mix the types about as llama.cpp does. Rows that are no whole superblocks get other ones."""
    every_other_layer = name.startswith("blk.") and int(name.split(".")[1]) % 2 == 0
    finer = sensitive or (every_other_layer and ("attn_v" in name or "ffn_down" in name))
    return (("Q4_K", "Q6_K"), ("Q5_0", "Q8_0"))[inputs % 256 != 0][finer]


def _random_rows(kind: gguf.GGMLQuantizationType, inputs: int) -> NDArray[Any]:
    random, (values, size) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind]
    if kind.name not in _SCALES:
        return gguf.quantize(random.normal(0, 0.02, (256, inputs)).astype(np.float32), kind)
    blocks = random.integers(0, 256, (256, inputs // values, size), np.uint8)
    for place, scale in _SCALES[kind.name].items():
        blocks[..., place : place + 2] = np.array([scale], np.float16).view(np.uint8)
    return blocks.reshape(256, -1)


def random_model(
    folder: Path, config: Mapping[str, object], type_of: Callable[[str, int, bool], str] = q4_k_m
) -> Model:
    """The file and its converted weights stay in the folder, for the next run."""
    if not (path := folder / "random.gguf").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_tokenizer(folder)
        (folder / "config.json").write_text(json.dumps(config))
        _write(Model(folder, chat_template=_TEMPLATE), path.with_suffix(".partial"), type_of)
        path.with_suffix(".partial").rename(path)
    return Model(path, cache_dir=folder)


def _write(model: Model, path: Path, type_of: Callable[[str, int, bool], str]) -> None:
    checkpoint = Checkpoint.find(model, offline=True)
    with_mtp = bool(checkpoint.config.get("mtp_num_hidden_layers"))
    plan = FilePlan(model, checkpoint, offline=True, format="q4", patterns=(), with_mtp=with_mtp)
    for name, tensor in plan.tensors.items():
        if tensor.format != "f32":
            tensor.format = type_of(name, tensor.shape[-1], tensor.format == "q8")
    writer = plan.start_file(path)
    for tensor in plan.tensors.values():
        if len(tensor.shape) == 1:
            ones = np.ones(tensor.shape, np.float32)
            data = plan.naming.to_file(next(iter(tensor.sources)), ones)
        else:
            some, rows = _random_rows(tensor.type, tensor.shape[-1]), math.prod(tensor.shape[:-1])
            data = np.resize(some, (rows, some.shape[1]))
        writer.write_tensor_data(data)
    writer.close()

"""SmolLM2 as GGUF, quantised by llama.cpp itself, so that the peer runs the same checkpoint."""

import json
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from outrider import Model
from outrider.backends.native.architectures import architecture_of
from outrider.models.checkpoint import Checkpoint

PEER_FORMAT = {"q8": "Q8_0", "q4": "Q4_0"}


def gguf_file(name: str, weights: str) -> Path:
    model = Model(name)
    checkpoint, kind = Checkpoint.find(model, offline=False), PEER_FORMAT[weights]
    path = model.cache / "benchmarks" / f"{checkpoint.short_name}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unquantised, partial = path.with_suffix(".f16"), path.with_suffix(".partial")
        _write_f16(checkpoint, unquantised)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        failed = llama_cpp.llama_model_quantize(bytes(unquantised), bytes(partial), settings)
        unquantised.unlink()
        if failed:
            raise SystemExit(f"llama.cpp could not quantise {name}.")
        partial.replace(path)
    return path


def _write_f16(checkpoint: Checkpoint, path: Path) -> None:
    architecture, config = architecture_of(checkpoint), checkpoint.config
    shape, writer = architecture.attention, gguf.GGUFWriter(path, "llama", use_temp_file=True)
    for key, value in {
        "block_count": shape.layers,
        "context_length": architecture.max_context,
        "embedding_length": config.get("hidden_size"),
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "rope.dimension_count": shape.head_size,
    }.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_float32("llama.rope.freq_base", config.get("rope_theta"))
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config.get("rms_norm_eps"))

    # The benchmarks hand over token ids, so the tokenizer only has to load.
    bpe = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([piece for piece, _ in sorted(bpe["vocab"].items(), key=lambda p: p[1])])
    writer.add_token_merges([" ".join(m) if isinstance(m, list) else m for m in bpe["merges"]])
    writer.add_eos_token_id(config.get("eos_token_id"))

    tensors, names = (
        checkpoint.tensors(),
        gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, shape.layers),
    )
    for weight in architecture.weights().values():
        for name, rows in weight.parts.items():
            values = tensors.read(name, 0, rows)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp's RoPE turns neighbours, where the checkpoint's turns i and i + half.
                halves = np.arange(rows).reshape(-1, 2, shape.head_size // 2)
                values = values[halves.transpose(0, 2, 1).ravel()]
            stored = values if weight.inputs is None else values.astype(np.float16)
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

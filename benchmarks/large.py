"""Memory and the cost curve of a model with Llama-3.1-8B's shape and random q4 weights."""

import math
import multiprocessing
import resource
import tempfile
from pathlib import Path

import gguf
import numpy as np
import tokenizers

from benchmarks.passes import measure, print_curves
from benchmarks.setting import parser
from outrider import Model
from outrider.architectures.llama import Llama
from outrider.models.config import Config
from outrider.models.gguf.names import Naming
from outrider.models.gguf.settings import KEYS

SHAPE = {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336}
SHAPE |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}


def write_tokenizer(folder: Path) -> None:
    """Write one that has a token for each byte, for models whose text means nothing."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def write_random(path: Path) -> None:
    writer, random = gguf.GGUFWriter(path, "llama", use_temp_file=True), np.random.default_rng(0)
    for key, name in (KEYS | {"vocab_size": "vocab_size"}).items():
        if name in SHAPE:
            writer.add_uint32(f"llama.{key}", SHAPE[name])
    naming = Naming(Llama.GGUF, 32, 128)
    for weight in Llama(Config(path, SHAPE)).weights().values():
        for name, rows in weight.parts.items():
            kind, values = None, np.ones(rows, np.float32)
            if weight.inputs:
                kind = gguf.GGMLQuantizationType["Q8_0" if weight.sensitive else "Q4_0"]
                some = gguf.quantize(random.normal(0, 0.02, (256, weight.inputs)), kind)
                values = np.tile(some, (math.ceil(rows / 256), 1))[:rows]
            writer.add_tensor(naming.place(name)[0], values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def large_model(folder: Path) -> Model:
    """The file is written by another process, so that this one's peak memory is the engine's."""
    if not (file := folder / "8B.gguf").exists():
        write_tokenizer(folder)
        writing = multiprocessing.Process(target=write_random, args=[file])
        writing.start()
        writing.join()
    return Model(file, tokenizer=folder, cache_dir=folder)


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, file = large_model(Path(folder)), Path(folder, "8B.gguf")
        print_curves({"q4": measure(model, args.threads, 48, [0, 1, 2, 3, 4, 6, 8, 12, 16], 5)})
        peak, size = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file.stat().st_size
        print(f"Weights {size / 1e9:.2f} GB; peak memory {peak / 1e9:.2f} GB, {peak / size:.2f}x.")

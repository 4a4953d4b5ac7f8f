"""A model as GGUF, quantised by llama.cpp itself, so that the peer runs the same checkpoint."""

import difflib
import functools
import heapq
from pathlib import Path

from outrider import Model
from outrider.convert.job import write_gguf
from outrider.models.checkpoint import Checkpoint
from outrider.runners.cpu.calibration import importance_on

CALIBRATION = heapq.__about__ + difflib.SequenceMatcher.__doc__  # not the text that is scored
PEER_FORMAT = {"q8": "Q8_0", "q4": "Q4_0", "Q8_0": "Q8_0", "Q4_K_M": "Q4_K_M"}


def gguf_file(name: str, weights: str) -> Path:
    """`weights` is a key of PEER_FORMAT, or "calibrated" for a q4 file of our own making."""
    model = Model(name)
    checkpoint, kind = Checkpoint.find(model, offline=False), PEER_FORMAT.get(weights, weights)
    path = model.cache / "benchmarks" / f"{checkpoint.short_name}-{kind}.gguf"
    if not path.exists() and weights == "calibrated":
        write_gguf(
            Model(name, weights="q4"), path, (), functools.partial(importance_on, CALIBRATION, None)
        )
    if not path.exists():
        import llama_cpp

        path.parent.mkdir(parents=True, exist_ok=True)
        unquantised, partial = path.with_suffix(".f16"), path.with_suffix(".partial")
        write_gguf(Model(name, weights="f16"), unquantised)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        failed = llama_cpp.llama_model_quantize(bytes(unquantised), bytes(partial), settings)
        unquantised.unlink()
        if failed:
            raise SystemExit(f"llama.cpp could not quantise {name}.")
        partial.replace(path)
    return path


def our_model(name: str, weights: str) -> Model:
    """We make q8, q5 and q4 ourselves, and read any other format from the peer's file."""
    from_file = weights not in ("q8", "q5", "q4", "bf16")
    return Model(gguf_file(name, weights)) if from_file else Model(name, weights=weights)

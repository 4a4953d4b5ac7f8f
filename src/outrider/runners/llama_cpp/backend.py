"""The `llama.cpp` backend: which models it runs, asked or unasked."""

from outrider.architectures import architecture_of
from outrider.errors import OutriderError, Unsupported
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf import llama_library
from outrider.models.gguf.llama_library import Gpu
from outrider.models.model import Model
from outrider.runners.hardware.machine import gpu_device
from outrider.runners.protocol import ModelRunner
from outrider.runners.runtime import Runtime

CONVERTS_TOKENIZERS = False


def claim(model: Model, checkpoint: Checkpoint) -> str | None:
    gpus = [] if model.device else llama_library.gpus_at_hand()
    if not gpus or obstacle(model, checkpoint) is not None:
        return None
    return f"llama.cpp sees {' and '.join(gpu.name for gpu in gpus)}."


def obstacle(model: Model, checkpoint: Checkpoint) -> str | None:
    if checkpoint.gguf and checkpoint.gguf.is_in_ollamas_dialect:
        return (
            f"Ollama's own converter wrote {checkpoint.short_name}, so llama.cpp would misread it."
        )
    if checkpoint.gguf and checkpoint.adapter and not checkpoint.adapter.is_gguf:
        return "On llama.cpp, a GGUF file takes only an adapter that is GGUF too."
    if checkpoint.gguf:
        return "llama.cpp runs a GGUF file's own types. Drop weights." if model.weights else None
    if model.backend is None and (model.device or model.loaded is not None):
        return ""
    if model.loaded is not None:
        return f"{checkpoint.short_name} is already loaded in torch."
    try:
        architecture_of(checkpoint)
    except Unsupported:
        return f"Outrider cannot write {checkpoint.short_name} as GGUF." * bool(model.backend)
    return None


def check(model: Model, checkpoint: Checkpoint, why: str) -> None:
    if not llama_library.is_installed():
        raise OutriderError(
            f"{why}The llama.cpp backend needs llama-cpp-python. {llama_library.INSTALL}"
        )
    gpus_for(model.device)


def advice(model: Model, checkpoint: Checkpoint) -> str | None:
    is_unused = checkpoint.gguf and not (model.device or model.backend) and gpu_device()
    if is_unused and not llama_library.is_installed():
        return f"This machine has a GPU, which llama.cpp could use. {llama_library.INSTALL}"
    return None


def load(
    model: Model, checkpoint: Checkpoint, runtime: Runtime, max_context: int | None, offline: bool
) -> ModelRunner:
    from outrider.runners.llama_cpp.loading import LoadedRunner  # slow to import

    return LoadedRunner(model, checkpoint, gpus_for(model.device), runtime, max_context, offline)


def gpus_for(device: str | None) -> list[Gpu]:
    """The kind of device is settled when llama.cpp is built, so only its number counts here."""
    gpus = llama_library.gpus()
    if device in (None, "cpu"):
        return [] if device else gpus
    if not gpus:
        raise OutriderError(f"The installed llama.cpp sees no GPU. {llama_library.REBUILD}")
    if not (number := str(device).partition(":")[2]):
        return gpus
    if int(number) >= len(gpus):
        raise OutriderError(f"There is no {device}: llama.cpp sees {len(gpus)} GPUs, from 0 on.")
    return [gpus[int(number)]]

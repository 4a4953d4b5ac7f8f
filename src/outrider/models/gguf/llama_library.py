"""Getting hold of llama.cpp, through llama-cpp-python's low-level interface."""

import ctypes
import functools
import importlib.util
import os
import re
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from outrider.errors import OutriderError, first_line

INSTALL = (
    "For a CPU or for Metal, run: pip install 'outrider[llama]'. For CUDA, Vulkan or ROCm, put "
    "CMAKE_ARGS=-DGGML_CUDA=on, CMAKE_ARGS=-DGGML_VULKAN=on or CMAKE_ARGS=-DGGML_HIP=on before it."
)
_REINSTALL = "pip install --upgrade --force-reinstall --no-cache-dir llama-cpp-python"
REBUILD = f"To build it for one, run CMAKE_ARGS=-DGGML_CUDA=on {_REINSTALL}, or with GGML_VULKAN."

# The newest of what we call. A binding that has these has the older functions too.
_NEEDED = (
    *("llama_process", "llama_batch_ext_add_seq", "llama_batch_ext_set_embd_state", "llama_embd"),
    *("llama_n_rs_seq", "llama_set_embeddings_nextn", "llama_state_seq_get_data_ext"),
    "LLAMA_CONTEXT_TYPE_MTP",
)
_ERROR = 4  # as ggml's log level
_GPU_KINDS = (1, 2)  # as ggml's device types: with memory of its own, and integrated
_CPU_PARTS = re.compile(r"libggml-(base|cpu|blas|rpc)\b")

_errors: deque[str] = deque(maxlen=8)


class Gpu(NamedTuple):
    handle: int
    name: str


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


@functools.cache
def library() -> Any:
    """Return the module of bindings, with its log kept quiet."""
    if not is_installed():
        raise OutriderError(f"llama-cpp-python is not installed. {INSTALL}")
    try:
        import llama_cpp
    except Exception as error:  # such as a CUDA library that is missing
        message = f"llama-cpp-python cannot be loaded: {first_line(error)}. Run: {_REINSTALL}"
        raise OutriderError(message) from error
    if lacking := [name for name in _NEEDED if not hasattr(llama_cpp, name)]:
        raise OutriderError(
            f"llama-cpp-python {llama_cpp.__version__} lacks {lacking[0]}. Outrider needs 0.3.38 "
            f"or later. Run: {_REINSTALL}"
        )
    llama: Any = llama_cpp
    llama.llama_log_set(_log_callback(llama), None)
    llama.llama_backend_init()
    return llama


@functools.cache
def mtmd() -> Any:
    """Return the bindings of its library for images."""
    callback = _log_callback(library())
    bindings = importlib.import_module("llama_cpp.mtmd_cpp")
    bindings.mtmd_helper_log_set(callback, None)
    return bindings


@functools.cache  # which also keeps it alive
def _log_callback(llama: Any) -> Any:
    def note(level: int, text: bytes, _: object) -> None:
        if level == _ERROR:
            _errors.append(text.decode(errors="replace").strip())

    return llama.llama_log_callback(note)


def take_error() -> str:
    """Return the cause of the failure that llama.cpp has logged since the last call."""
    lines = [re.sub(r"^(\w+: )+", "", line) for line in _errors if line]  # without function names
    _errors.clear()
    return first_line(OutriderError(lines[0])) if lines else "it gave no reason"


def may_see_gpu() -> bool:
    """Tell from the installed files alone, as importing the library delays a start."""
    if not (is_installed() and (spec := importlib.util.find_spec("llama_cpp")) and spec.origin):
        return False
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(spec.origin).parent / "lib")
    parts = [path.name for path in folder.glob("libggml-*")]
    return not parts or not all(map(_CPU_PARTS.match, parts))


def gpus() -> list[Gpu]:
    """List the GPUs with memory of their own or, if there are none, the integrated ones."""
    count = _ggml("ggml_backend_dev_count", ctypes.c_size_t)
    handles = [_ggml("ggml_backend_dev_get", ctypes.c_void_p, n) for n in range(count)]
    for kind in _GPU_KINDS:
        if found := [h for h in handles if _ggml("ggml_backend_dev_type", ctypes.c_int, h) == kind]:
            names = (_ggml("ggml_backend_dev_description", ctypes.c_char_p, h) for h in found)
            return list(map(Gpu, found, (name.decode(errors="replace") for name in names)))
    return []


def gpus_at_hand() -> list[Gpu]:
    """As `gpus`, for work that can do without: a missing or broken install has none."""
    try:
        return gpus() if may_see_gpu() else []
    except OutriderError:
        return []


def free_memory(gpu: Gpu) -> int:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _ggml("ggml_backend_dev_memory", None, gpu.handle, *map(ctypes.addressof, (free, total)))
    return free.value


def _ggml(name: str, result: Any, *arguments: int) -> Any:
    """Call a function that the binding leaves out. Each argument has the size of a pointer."""
    signature = ctypes.CFUNCTYPE(result, *[ctypes.c_void_p] * len(arguments))
    return signature((name, library().llama_cpp._lib))(*arguments)


def load_model(paths: list[Path], devices: list[Gpu], **options: object) -> Any:
    """Return llama.cpp's model, or None. The options are fields of `llama_model_params`."""
    llama = library()
    params = llama.llama_model_default_params()
    handles = (ctypes.c_void_p * (len(devices) + 1))(*(gpu.handle for gpu in devices))
    params.devices = ctypes.cast(handles, ctypes.c_void_p)
    for name, value in options.items():
        setattr(params, name, value)
    _errors.clear()
    names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
    return llama.llama_model_load_from_splits(names, len(paths), params)


def tokenize(
    vocab: Any, data: bytes, reads_special: bool = False, adds_special: bool = False
) -> list[int]:
    """`reads_special` finds special tokens in the text. `adds_special` puts the usual around it."""
    tokens = (ctypes.c_int32 * (3 * len(data) + 8))()  # normalising may add letters
    count = library().llama_tokenize(
        vocab, data, len(data), tokens, len(tokens), adds_special, reads_special
    )
    if count < 0:
        raise OutriderError("llama.cpp cannot split a text into tokens.")
    return tokens[:count]

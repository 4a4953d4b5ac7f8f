"""Loading a `transformers` model onto a device, with errors that name the cause."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AutoHfQuantizer

from outrider.errors import OutriderError, first_line
from outrider.models.checkpoint import Checkpoint
from outrider.models.last_use import note_use
from outrider.models.model import Model
from outrider.models.purpose import wrong_purpose
from outrider.models.weights import lora
from outrider.runners.runtime import Runtime
from outrider.stored import tidy

_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_FLOAT_WEIGHTS = ("fp8", "compressed-tensors", "mxfp4")  # which a CPU expands to floats


class OutOfDeviceMemory(OutriderError):
    """Torch could not allocate a tensor."""


def check_config(checkpoint: Checkpoint, model: Model) -> None:
    name, family = checkpoint.short_name, checkpoint.config.get("model_type")
    if model.weights not in (None, *_TYPES):
        raise OutriderError(
            f"The torch backend has no weights={model.weights}. Choose bf16, f16 or f32, or none."
        )
    if checkpoint.config.get("is_encoder_decoder"):
        raise OutriderError(f"{name} is an encoder-decoder model. Choose a causal language model.")
    known = isinstance(family, str) and family in transformers.CONFIG_MAPPING
    if known or model.trust_remote_code or model.loaded is not None:
        return
    if checkpoint.config.get("auto_map"):
        raise OutriderError(
            f"{name} comes with code of its own. If you trust it, set trust_remote_code."
        )
    raise OutriderError(f"{name} has the architecture {family!r}, which transformers lacks.")


def _size_in_memory(checkpoint: Checkpoint, dtype: torch.dtype | None) -> int:
    """Build the model without its weights, which also shows whether `transformers` can run it."""
    config: Any = transformers.AutoConfig.from_pretrained(checkpoint.folder)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise OutriderError(f"{checkpoint.short_name} is no causal language model.")
    quantisation = checkpoint.config.section("quantization_config").values
    quantisers: Any = AutoHfQuantizer
    if quantisation and quantisers.supports_quant_method(quantisation):
        quantisers.from_config(dict(quantisation)).validate_environment(device_map=None)
    if quantisation and quantisation.get("quant_method") not in _FLOAT_WEIGHTS:
        return checkpoint.weights_size()
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    return int(empty.num_parameters() * (dtype or config.dtype or torch.float32).itemsize)


def load_module(checkpoint: Checkpoint, model: Model, runtime: Runtime, offline: bool) -> Any:
    name, dtype, device = (
        checkpoint.short_name,
        _TYPES.get(model.weights or ""),
        checked_device(model.device) if model.device else None,
    )
    if model.loaded is not None:
        return _as_loaded(model.loaded, name, dtype, device)

    with _explained(name):
        size = (
            checkpoint.weights_size()
            if model.trust_remote_code
            else _size_in_memory(checkpoint, dtype)
        )
    in_host_memory = device is None or device.type in ("cpu", "mps")
    if in_host_memory:
        format = model.weights or "its own precision"
        runtime.check_room(checkpoint, size, format, lambda _: "Try a smaller model.")
    tidy(model.cache)
    note_use(model.cache, checkpoint)
    checkpoint.shards(with_encoders=True)
    source, options = str(checkpoint.folder), dict[str, Any]()
    if checkpoint.hub and model.trust_remote_code:  # its code has yet to be downloaded
        source = checkpoint.name
        options = {"revision": checkpoint.folder.name, "local_files_only": offline}
    if checkpoint.config.section("quantization_config").get("quant_method") == "fp8":
        options["key_mapping"] = {r"\.weight_scale$": ".weight_scale_inv"}  # vLLM's name for it
    with _explained(name), memory_errors(name):
        library: Any = transformers
        loaded = library.AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype or "auto",
            trust_remote_code=model.trust_remote_code,
            weights_only=True,
            generation_config=library.GenerationConfig(),  # the file is ours to read
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they can be named
            **options,
        )
        module, report = loaded
        runtime.add_weights(module, size if in_host_memory else 0)
        if unfit := sorted(report["mismatched_keys"]):
            tensor, found, implied = unfit[0]
            raise OutriderError(
                f"{tensor} in {name} has the shape {tuple(found)}, but config.json implies "
                f"{tuple(implied)}."
            )
        if missing := sorted(report["missing_keys"]):  # or they would be filled in at random
            if checkpoint.purpose != "completion":
                raise wrong_purpose(name, checkpoint.purpose)
            raise OutriderError(f"The weights of {name} lack {missing[0]}. Fetch them again.")
        if unread := sorted(key for key in report["unexpected_keys"] if "weight_scale" in key):
            raise OutriderError(
                f"{name} is quantised in a form that is not read: it has {unread[0]}."
            )
        if checkpoint.adapter:
            _merge(checkpoint.adapter, module, name)
        return module.to(device or "cpu").eval()


def _merge(adapter: lora.Adapter, module: Any, name: str) -> None:
    changes = adapter.changes()
    is_tied = module.get_input_embeddings().weight is module.get_output_embeddings().weight
    lora.check_untied(changes.values(), is_tied, name)
    lora.merge_into(module, changes, name)


def _as_loaded(
    module: Any, name: str, dtype: torch.dtype | None, device: torch.device | None
) -> Any:
    """The user's own model is never changed."""
    if dtype not in (None, module.dtype) or (device and device.type != module.device.type):
        raise OutriderError(
            f"{name} is already loaded, as {module.dtype} on {module.device}. Move it yourself."
        )
    if module.training:
        raise OutriderError(f"{name} is in training mode, so its dropout is on. Call its eval().")
    if not module.can_generate():
        raise OutriderError(f"{name} has no output head. Load it with AutoModelForCausalLM.")
    return module


def checked_device(name: str) -> torch.device:
    device = torch.device(name)
    count = getattr(torch, device.type).device_count()
    if (device.index or 0) >= count:
        raise OutriderError(
            f"There is no device {name}: torch {torch.__version__} sees {count} of that kind. "
            "Check the driver and torch's build, or use device=cpu."
        )
    return device


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextlib.contextmanager
def memory_errors(name: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        words = ("out of memory", "allocate memory")  # only CUDA has a type of its own for this
        if isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words):
            raise OutOfDeviceMemory(
                f"The device ran out of memory for {name}. Try weights=bf16, a smaller "
                "max_context or max_sequences, or a smaller model."
            ) from error
        raise


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    """Errors are ours to word, so transformers' reports and progress bars are held back."""
    noise: Any = transformers.utils.logging
    level, bars = noise.get_verbosity(), noise.is_progress_bar_enabled()
    noise.set_verbosity_error()
    if not sys.stderr.isatty():
        noise.disable_progress_bar()
    try:
        yield
    except (OutriderError, MemoryError):
        raise
    except Exception as error:  # loading runs much code, which can fail in any way
        raise OutriderError(f"transformers cannot load {name}: {first_line(error)}.") from error
    finally:
        noise.set_verbosity(level)
        if bars:
            noise.enable_progress_bar()

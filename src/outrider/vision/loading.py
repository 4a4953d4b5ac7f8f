"""Finding out whether a model sees, and with which library."""

import contextlib
import functools
from pathlib import Path

from outrider import stored
from outrider.architectures import WRAPPERS
from outrider.chat.images import placeholder_in
from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.file_names import projectors_of
from outrider.models.gguf import llama_library
from outrider.models.hub.client import Repository
from outrider.runners.abilities import ReadsImages
from outrider.runners.protocol import ModelRunner
from outrider.vision.encoder import ImageEncoder
from outrider.vision.vision import Vision


def sees(checkpoint: Checkpoint, tokenizer: ChatTokenizer) -> bool:
    if checkpoint.gguf:
        return _projector(checkpoint, tokenizer) is not None
    config = checkpoint.config
    return config.get("model_type") in WRAPPERS and bool(config.get("vision_config"))


def vision_of(
    checkpoint: Checkpoint, tokenizer: ChatTokenizer, runner: ModelRunner, threads: int
) -> Vision | None:
    if not (isinstance(runner, ReadsImages) and sees(checkpoint, tokenizer)):
        return None
    load = functools.partial(_encoder, checkpoint, tokenizer, threads, runner.on_gpu)
    return Vision(checkpoint.short_name, load, runner.pauses_in_grids)


def _encoder(
    checkpoint: Checkpoint, tokenizer: ChatTokenizer, threads: int, on_gpu: bool
) -> ImageEncoder:
    if not checkpoint.gguf:
        from outrider.vision.on_torch import TorchEncoder

        return TorchEncoder(checkpoint, placeholder_in(tokenizer.template)[0], threads)
    if checkpoint.adapter and checkpoint.adapter.image_encoder_changes():
        raise OutriderError(
            "The adapter changes the image encoder, which cannot be done to a GGUF file's. "
            "Give it the original checkpoint as its base."
        )
    from outrider.runners.llama_cpp.trial import check_opens
    from outrider.vision.on_llama_cpp import LlamaEncoder

    if not llama_library.is_installed():
        raise OutriderError(f"A GGUF file's images need llama.cpp. {llama_library.INSTALL}")
    if (name := _projector(checkpoint, tokenizer)) is None:
        raise OutriderError(f"{checkpoint.name} has no mmproj file, so only text can be read.")
    (projector,), paths = checkpoint.location.fetch([name]), checkpoint.shards()
    check_opens([projector, *paths], checkpoint.cache, program=LlamaEncoder.__module__)
    return LlamaEncoder(projector, paths, threads, on_gpu)


def _projector(checkpoint: Checkpoint, tokenizer: ChatTokenizer) -> str | None:
    """Name a GGUF file's image encoder, which llama.cpp calls its projector or mmproj."""
    if checkpoint.ollama:
        return next((path.name for path in checkpoint.ollama.projectors), None)
    location, hub = checkpoint.location, checkpoint.hub
    own = Path(location.gguf_parts[0]).name
    here = [path.name for path in location.folder.glob("*.gguf")]
    if found := projectors_of(own, here, is_its_own_folder=bool(hub)):
        return found[0]
    if hub and tokenizer.special_tokens_in(placeholder_in(tokenizer.template)[0]):
        record = stored.PROJECTORS.path(checkpoint.cache, f"{checkpoint.label}.mmproj")
        with contextlib.suppress(OutriderError):  # without the hub, the model still reads text
            return _projector_on_hub(hub, own, record)
    return None


def _projector_on_hub(hub: Repository, model: str, record: Path) -> str | None:
    """The record keeps the hub's answer, a name or nothing, so that later starts need not ask."""
    if (known := stored.PROJECTORS.read(record, lambda fields: str(fields["name"]))) is not None:
        return known or None
    names = hub.listing or list(filter(hub.has, (f"mmproj-{model}", "mmproj-F16.gguf")))
    found = next(filter(hub.has, projectors_of(model, names, is_its_own_folder=True)), None)
    if found or hub.listing:  # without a listing, the file may have a name that we did not try
        stored.PROJECTORS.try_write(record, {"name": found or ""})
    return found

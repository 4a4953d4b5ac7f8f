"""Finding out whether a model sees, and with which library."""

import functools
from pathlib import Path

from outrider.architectures import WRAPPERS
from outrider.chat.images import placeholder_in
from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError
from outrider.models import file_names
from outrider.models.checkpoint import Checkpoint
from outrider.runners.abilities import ReadsImages
from outrider.runners.protocol import ModelRunner
from outrider.vision.encoder import ImageEncoder
from outrider.vision.vision import Vision


def sees(checkpoint: Checkpoint, tokenizer: ChatTokenizer) -> bool:
    """Tell from the files that are here. A GGUF file's encoder may still be on the hub."""
    if checkpoint.gguf:
        if checkpoint.hub and tokenizer.special_tokens_in(placeholder_in(tokenizer.template)[0]):
            return True
        return bool(_local_projector(checkpoint))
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
    from outrider.vision.on_llama_cpp import LlamaEncoder

    projector = _local_projector(checkpoint) or _fetched_projector(checkpoint)
    return LlamaEncoder.checked(checkpoint, projector, threads, on_gpu)


def _local_projector(checkpoint: Checkpoint) -> Path | None:
    """Return a GGUF file's image encoder, which llama.cpp calls its projector or mmproj."""
    assert checkpoint.gguf
    if checkpoint.ollama:
        return next(iter(checkpoint.ollama.projectors), None)
    own = checkpoint.gguf.paths[0]
    folder = checkpoint.hub.folder if checkpoint.hub else own.parent
    names = [path.name for path in folder.glob("*.gguf")]
    found = file_names.projectors_of(own.name, names, is_its_own_folder=bool(checkpoint.hub))
    return folder / found[0] if found else None


def _fetched_projector(checkpoint: Checkpoint) -> Path:
    hub = checkpoint.hub
    assert checkpoint.gguf and hub
    own = checkpoint.gguf.paths[0].name
    names = hub.listing or filter(hub.has, (f"mmproj-{own}", "mmproj-F16.gguf"))
    if not (found := file_names.projectors_of(own, list(names), is_its_own_folder=True)):
        raise OutriderError(f"{hub.name} has no mmproj file, so only text can be read.")
    hub.fetch(found[:1])
    return hub.folder / found[0]

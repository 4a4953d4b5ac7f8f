"""What is known of a model without loading its weights. Reading any of it may take a second."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from outrider.chat.infill import can_infill
from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.models.ollama_store import PREFIX, OllamaModel
from outrider.models.purpose import Purpose
from outrider.vision.loading import sees

_SETTINGS = {  # GGUF's names, and config.json's
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
}


class Facts(NamedTuple):
    """What is kept of a model's files. A GGUF file's whole header would take tens of megabytes."""

    purpose: Purpose | None = None
    ollama: OllamaModel | None = None
    size: int = 0
    modified: float = 0.0
    config: Mapping[str, Any] = {}  # as in Ollama's store
    settings: Mapping[str, Any] = {}  # its metadata, as a GGUF file names it
    tensors: Sequence[Mapping[str, Any]] = ()


class Description:
    """A model whose files cannot be read gets blanks. Loading it will say what is wrong."""

    def __init__(self, model: Model | None, ollama: OllamaModel | None) -> None:
        self._model, self._ollama = model, ollama

    @functools.cached_property
    def facts(self) -> Facts:
        with contextlib.suppress(OutriderError, OSError):
            if self._model:
                return _facts_of(self._model, Checkpoint.find(self._model, offline=True))
        return Facts()

    @property
    def summary(self) -> OllamaModel | Facts:
        """Its `size`, `modified` and `config`. Ollama's store has them without a slow reading."""
        return self._ollama or self.facts

    @property
    def ollama(self) -> OllamaModel | None:
        is_ollamas = self._model and self._model.name.startswith(PREFIX)
        return self._ollama or (self.facts.ollama if is_ollamas else None)

    @property
    def purpose(self) -> Purpose:
        return self.facts.purpose or "completion"

    @property
    def details(self) -> dict[str, Any]:
        """As in Ollama's API."""
        config = self.summary.config
        family = str(config.get("model_family", ""))
        return {
            "parent_model": "",
            "format": str(config.get("model_format", "")),
            "family": family,
            "families": [family],
            "parameter_size": str(config.get("model_type", "")),
            "quantization_level": str(config.get("file_type", "")),
        }

    @functools.cached_property
    def chat(self) -> tuple[list[str], str]:
        """Its capabilities and its chat template. This reads its tokenizer."""
        with contextlib.suppress(OutriderError, OSError):
            if self._model and self.purpose == "completion":
                checkpoint = Checkpoint.find(self._model, offline=True)
                tokenizer = ChatTokenizer.load(self._model, checkpoint, offline=True)
                return abilities_of(tokenizer, sees(checkpoint, tokenizer))
        return [self.purpose], ""


def abilities_of(tokenizer: ChatTokenizer, sees_images: bool) -> tuple[list[str], str]:
    """Every model that can chat is taught to call tools, if its template does not."""
    source = tokenizer.template.source or ""
    able = {"completion": True, "tools": source, "insert": can_infill(tokenizer)}
    able["thinking"] = bool(source and tokenizer.dialect.thinking)
    able["vision"] = sees_images
    return [name for name, has in able.items() if has], source


def _facts_of(model: Model, checkpoint: Checkpoint) -> Facts:
    size = checkpoint.weights_size() if checkpoint.is_downloaded() else 0
    if file := checkpoint.gguf:
        headers, family = file.tensor_headers, file.architecture
        count = sum(math.prod(tensor.shape) for tensor in headers.values())
        settings = {key: _briefly(value) for key, value in file.metadata.values.items()}
        format, kind = "gguf", file.type_name
        tensors = [
            {"name": name, "type": tensor.type.name, "shape": tensor.shape[::-1]}
            for name, tensor in headers.items()
        ]
    else:
        config = checkpoint.config.text_model()
        family = str(checkpoint.config.get("model_type"))
        is_float32 = config.get("dtype", config.get("torch_dtype", "float32")) == "float32"
        count, format, tensors = size // (4 if is_float32 else 2), "safetensors", []
        kind = model.weights or ("q8" if checkpoint.purpose == "completion" else "")
        settings = {f"{family}.{key}": config.get(name, 0) for key, name in _SETTINGS.items()}
    scale = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    about = {"model_format": format, "model_family": family, "model_type": scale, "file_type": kind}
    settings |= {"general.architecture": family, "general.parameter_count": count}
    modified = checkpoint.config.path.stat().st_mtime
    return Facts(checkpoint.purpose, checkpoint.ollama, size, modified, about, settings, tensors)


def _briefly(value: object) -> object:
    """Leave out the vocabulary and the templates, and what JSON cannot hold."""
    is_long = isinstance(value, list | str) and len(value) > 256
    return None if is_long or (isinstance(value, float) and not math.isfinite(value)) else value

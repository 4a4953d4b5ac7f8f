"""What is known of a model without loading its weights. Reading any of it may take a second."""

import contextlib
import functools
import math
from typing import Any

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


class Description:
    """A model whose files cannot be read gets blanks. Loading it will say what is wrong."""

    def __init__(self, model: Model | None, ollama: OllamaModel | None) -> None:
        self._model, self._ollama = model, ollama

    @functools.cached_property
    def _facts(self) -> dict[str, Any]:
        """Only these are kept, as a GGUF file's header takes tens of megabytes."""
        with contextlib.suppress(OutriderError, OSError):
            if self._model:
                return _facts_of(self._model, Checkpoint.find(self._model, offline=True))
        return {}

    @property
    def ollama(self) -> OllamaModel | None:
        is_ollamas = self._model and self._model.name.startswith(PREFIX)
        return self._ollama or (self._facts.get("ollama") if is_ollamas else None)

    @property
    def known_purpose(self) -> Purpose | None:
        return self._facts.get("purpose")

    @property
    def purpose(self) -> Purpose:
        return self.known_purpose or "completion"

    @property
    def size(self) -> int:
        return self._ollama.size if self._ollama else int(self._facts.get("size", 0))

    @property
    def modified(self) -> float:
        return self._ollama.modified if self._ollama else float(self._facts.get("modified", 0))

    @property
    def details(self) -> dict[str, Any]:
        """As in Ollama's API."""
        config = self._ollama.config if self._ollama else self._facts.get("config", {})
        family = str(config.get("model_family", ""))
        return {
            "parent_model": "",
            "format": str(config.get("model_format", "")),
            "family": family,
            "families": [family],
            "parameter_size": str(config.get("model_type", "")),
            "quantization_level": str(config.get("file_type", "")),
        }

    @property
    def settings(self) -> dict[str, Any]:
        """Its metadata, as a GGUF file names it."""
        return dict(self._facts.get("settings", {}))

    @property
    def tensors(self) -> list[dict[str, Any]]:
        return list(self._facts.get("tensors", []))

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


def _facts_of(model: Model, checkpoint: Checkpoint) -> dict[str, Any]:
    size = checkpoint.weights_size() if checkpoint.is_downloaded() else 0
    facts: dict[str, Any] = {"purpose": checkpoint.purpose, "size": size}
    facts |= {"ollama": checkpoint.ollama, "modified": checkpoint.config.path.stat().st_mtime}
    if file := checkpoint.gguf:
        headers, family = file.tensor_headers, file.architecture
        count = sum(math.prod(tensor.shape) for tensor in headers.values())
        settings = {key: _briefly(value) for key, value in file.metadata.values.items()}
        format, kind = "gguf", file.type_name
        facts["tensors"] = [
            {"name": name, "type": tensor.type.name, "shape": tensor.shape[::-1]}
            for name, tensor in headers.items()
        ]
    else:
        config = checkpoint.config.text_model()
        family = str(checkpoint.config.get("model_type"))
        is_float32 = config.get("dtype", config.get("torch_dtype", "float32")) == "float32"
        count, format = size // (4 if is_float32 else 2), "safetensors"
        kind = model.weights or ("q8" if checkpoint.purpose == "completion" else "")
        settings = {f"{family}.{key}": config.get(name, 0) for key, name in _SETTINGS.items()}
    scale = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    facts["config"] = {"model_format": format, "model_family": family}
    facts["config"] |= {"model_type": scale, "file_type": kind}
    own = {"general.architecture": family, "general.parameter_count": count}
    return facts | {"settings": settings | own}


def _briefly(value: object) -> object:
    """Leave out the vocabulary and the templates, and what JSON cannot hold."""
    is_long = isinstance(value, list | str) and len(value) > 256
    return None if is_long or (isinstance(value, float) and not math.isfinite(value)) else value

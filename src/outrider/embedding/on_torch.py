"""A checkpoint on sentence-transformers, which knows its pooling, prompts and normalising."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from outrider.embedding.encoder import Item
from outrider.errors import explained, needs_extra
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.sampling.logits import FloatArray

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class TorchEncoder:
    def __init__(
        self, model: Model, checkpoint: Checkpoint, ranks: bool, threads: int | None, offline: bool
    ) -> None:
        with needs_extra("embeddings", checkpoint.short_name):
            import sentence_transformers
            import torch
        if threads:
            torch.set_num_threads(threads)
        kind = getattr(sentence_transformers, "CrossEncoder" if ranks else "SentenceTransformer")
        hub = checkpoint.hub
        with explained(f"{checkpoint.short_name} cannot be loaded"):
            self._model: Any = kind(
                hub.name if hub else str(checkpoint.folder),
                revision=hub and checkpoint.folder.name,
                device=model.device,
                trust_remote_code=model.trust_remote_code,
                local_files_only=offline,
            )
        self._ranks, self._lock = ranks, threading.Lock()  # a tokenizer serves one thread at a time
        self.max_context = int(self._model.max_seq_length)
        self.weight_bytes = sum(weight.nbytes for weight in self._model.parameters())

    def lengths(self, items: Sequence[Item], role: str | None) -> list[int]:
        prompt = self._prompt(role)
        texts = [prompt + each if isinstance(each, str) else each for each in items]
        with self._lock:
            return list(map(len, self._model.tokenizer(texts, verbose=False)["input_ids"]))

    def run(self, items: Sequence[Item], role: str | None) -> FloatArray:
        options = {"batch_size": len(items), "show_progress_bar": False}
        with self._lock:
            if self._ranks:
                rows = self._model.predict(list(items), **options)
            else:
                rows = self._model.encode(list(items), prompt=self._prompt(role) or None, **options)
        return np.asarray(rows, np.float32).reshape(len(items), -1)

    def _prompt(self, role: str | None) -> str:
        prompts = self._model.prompts
        names = (*_PROMPT_NAMES.get(role or "", ()), self._model.default_prompt_name)
        return str(next((prompts[name] for name in names if prompts.get(name)), ""))

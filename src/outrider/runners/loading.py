"""Choosing a model's backend, and loading it there."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from outrider.architectures import architecture_of
from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import NotNative, OutriderError, needs_extra
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.runners.cpu.runner import FORMATS, CpuRunner
from outrider.runners.protocol import ModelRunner
from outrider.runners.runtime import Runtime

log = logging.getLogger("outrider.progress")

_FIRST_PROCESS = os.getpid()


@dataclass(frozen=True)
class Loader:
    runtime: Runtime
    offline: bool
    max_context: int | None = None

    def load(self, model: Model) -> tuple[ModelRunner, ChatTokenizer]:
        checkpoint = Checkpoint.find(model, self.offline)
        tokenizer = self.tokenizer(model, checkpoint)
        return self.runner(model, checkpoint), tokenizer

    def tokenizer(self, model: Model, checkpoint: Checkpoint) -> ChatTokenizer:
        on_torch = self._reason_for_torch(model, checkpoint) is not None
        return ChatTokenizer.load(model, checkpoint, self.offline, convert=on_torch)

    def runner(self, model: Model, checkpoint: Checkpoint) -> ModelRunner:
        """Check the config and the fit in memory, and only then download the weights."""
        if (why := self._reason_for_torch(model, checkpoint)) is None:
            return CpuRunner(checkpoint, model, self.runtime, self.max_context)
        import torch

        from outrider.runners.transformers.loading import load_module
        from outrider.runners.transformers.runner import TransformersRunner

        if why:
            log.info("%sUsing the torch backend.", why)
        if self.runtime.chosen_threads:
            torch.set_num_threads(self.runtime.threads)

        def load() -> ModelRunner:
            module = load_module(checkpoint, model, self.runtime, self.offline)
            return TransformersRunner(module, checkpoint.short_name, self.runtime, self.max_context)

        if os.getpid() == _FIRST_PROCESS:
            return load()
        # After a fork, OpenMP waits forever for the helpers that this thread had in the parent.
        with ThreadPoolExecutor(1) as fresh_thread:
            return fresh_thread.submit(load).result()

    def _reason_for_torch(self, model: Model, checkpoint: Checkpoint) -> str | None:
        """Return None if the model runs natively, and an empty reason if torch was asked for."""
        obstacle = obstacle_to_native(model, checkpoint)
        if obstacle is None and model.backend != "torch":
            return None
        if checkpoint.gguf:
            raise OutriderError(f"{obstacle or ''} GGUF runs only on the native backend.".strip())
        if model.backend == "native":
            raise OutriderError(f"{obstacle} Use backend=torch.")
        if model.kv_bits == 8:
            raise OutriderError(f"{obstacle or ''} Only the native backend has kv_bits=8.".strip())
        if model.backend is None and model.weights in ("q8", "q5", "q4"):
            raise OutriderError(f"{obstacle} Leave weights unset to run it on torch.")

        why = f"{obstacle} " if model.backend is None else ""
        with needs_extra("torch", f"{why}The torch backend"):
            import torch  # noqa: F401  (if it is missing, name it and not our module)

            from outrider.runners.transformers.loading import check_config
        check_config(checkpoint, model)
        return why


def obstacle_to_native(model: Model, checkpoint: Checkpoint) -> str | None:
    if model.loaded is not None:
        return f"{checkpoint.short_name} is already loaded in torch."
    if model.device not in (None, "cpu"):
        return f"The native backend does not run on {model.device}."
    if model.weights not in (None, *FORMATS):
        return f"The native backend has no weights={model.weights}."
    try:
        architecture_of(checkpoint)
    except NotNative as error:
        return str(error)
    return None

"""The `torch` backend: which models it runs, and loading one. Torch is imported only for that."""

import os
from concurrent.futures import ThreadPoolExecutor

from outrider.errors import needs_extra
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.runners.protocol import ModelRunner
from outrider.runners.runtime import Runtime
from outrider.runners.transformers.unused_gpu import unused_gpu

CONVERTS_TOKENIZERS = True
_FIRST_PROCESS = os.getpid()


def claim(model: Model, checkpoint: Checkpoint) -> None:
    """It uses a GPU only when asked to, as it would hold the weights in 16 bits there."""


def obstacle(model: Model, checkpoint: Checkpoint) -> str | None:
    if checkpoint.gguf:
        return "The torch backend does not run GGUF files." * bool(model.backend)
    if checkpoint.adapter and checkpoint.adapter.is_gguf:
        return "The torch backend takes only PEFT's adapters."
    if model.kv_bits == 8:
        return "The torch backend has no kv_bits=8."
    if model.backend is None and model.weights in ("q8", "q5", "q4"):
        return "Leave weights unset to run it on torch."
    return None


def check(model: Model, checkpoint: Checkpoint, why: str) -> None:
    with needs_extra("torch", f"{why}The torch backend"):
        import torch  # noqa: F401  (if it is missing, name it and not our module)

        from outrider.runners.transformers.loading import check_config
    check_config(checkpoint, model)


def advice(model: Model, checkpoint: Checkpoint) -> str | None:
    return unused_gpu(model, checkpoint)


def load(
    model: Model, checkpoint: Checkpoint, runtime: Runtime, max_context: int | None, offline: bool
) -> ModelRunner:
    import torch

    from outrider.runners.transformers.loading import load_module
    from outrider.runners.transformers.runner import TransformersRunner

    if runtime.chosen_threads:
        torch.set_num_threads(runtime.threads)

    def runner() -> ModelRunner:
        module = load_module(checkpoint, model, runtime, offline)
        return TransformersRunner(module, checkpoint.short_name, runtime, max_context)

    if os.getpid() == _FIRST_PROCESS:
        return runner()
    # After a fork, OpenMP waits forever for the helpers that this thread had in the parent.
    with ThreadPoolExecutor(1) as fresh_thread:
        return fresh_thread.submit(runner).result()

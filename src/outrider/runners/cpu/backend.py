"""The `native` backend: which models our core runs, and loading one."""

from outrider.architectures import architecture_of
from outrider.errors import Unsupported
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.runners.cpu.runner import CpuRunner
from outrider.runners.runtime import Runtime

CONVERTS_TOKENIZERS = False
_FORMATS = ("q8", "q5", "q4", "bf16")


def claim(model: Model, checkpoint: Checkpoint) -> None:
    """It needs none, as it is the first of the backends."""


def obstacle(model: Model, checkpoint: Checkpoint) -> str | None:
    if model.loaded is not None:
        return f"{checkpoint.short_name} is already loaded in torch."
    if model.device not in (None, "cpu"):
        return f"The native backend does not run on {model.device}."
    if model.weights not in (None, *_FORMATS):
        return f"The native backend has no weights={model.weights}."
    try:
        architecture_of(checkpoint)
    except Unsupported as error:
        return str(error)
    return None


def check(model: Model, checkpoint: Checkpoint, why: str) -> None:
    """There is nothing more to check, as `obstacle` has read the whole config."""


def advice(model: Model, checkpoint: Checkpoint) -> None:
    """There is no advice on how to get this backend, as it is always tried first."""


def load(
    model: Model, checkpoint: Checkpoint, runtime: Runtime, max_context: int | None, offline: bool
) -> CpuRunner:
    return CpuRunner(checkpoint, model, runtime, max_context)

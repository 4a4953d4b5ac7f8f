"""Choosing a model's backend, and loading it there."""

import logging
from dataclasses import dataclass
from typing import Protocol

from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.runners.cpu import backend as cpu_backend
from outrider.runners.protocol import ModelRunner
from outrider.runners.runtime import Runtime
from outrider.runners.transformers import backend as torch_backend

log = logging.getLogger("outrider.progress")


class Backend(Protocol):
    """The file `backend.py` in a runner's folder."""

    CONVERTS_TOKENIZERS: bool  # whether its libraries can make a missing tokenizer.json

    def obstacle(self, model: Model, checkpoint: Checkpoint) -> str | None:
        """Say why it cannot run a model, so that the next backend is tried."""

    def check(self, model: Model, checkpoint: Checkpoint, why: str) -> None:
        """Refuse what would fail after the download. `why` says why it was chosen, if unasked."""

    def advice(self, model: Model, checkpoint: Checkpoint) -> str | None:
        """Tell the user of an option with which it would run a model faster."""

    def load(
        self,
        model: Model,
        checkpoint: Checkpoint,
        runtime: Runtime,
        max_context: int | None,
        offline: bool,
    ) -> ModelRunner:
        """Check the fit in memory, and only then download the weights."""


BACKENDS: dict[str, Backend] = {"native": cpu_backend, "torch": torch_backend}  # the best first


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
        convert = BACKENDS[_chosen(model, checkpoint)[0]].CONVERTS_TOKENIZERS
        return ChatTokenizer.load(model, checkpoint, self.offline, convert)

    def runner(self, model: Model, checkpoint: Checkpoint) -> ModelRunner:
        name, why = _chosen(model, checkpoint)
        if why:
            log.info("%sUsing the %s backend.", why, name)
        return BACKENDS[name].load(model, checkpoint, self.runtime, self.max_context, self.offline)


def log_advice(model: Model, checkpoint: Checkpoint) -> None:
    for backend in BACKENDS.values() if log.isEnabledFor(logging.INFO) else ():
        if advice := backend.advice(model, checkpoint):
            log.info("%s", advice)


def runs_natively(model: Model, checkpoint: Checkpoint) -> bool:
    return BACKENDS["native"].obstacle(model, checkpoint) is None


def _chosen(model: Model, checkpoint: Checkpoint) -> tuple[str, str]:
    """Return the backend's name, and the obstacles to those that were tried before it."""
    if model.backend not in (None, *BACKENDS):
        raise OutriderError(f"backend must be {' or '.join(BACKENDS)}, not {model.backend!r}.")
    why = ""
    for name in [model.backend] if model.backend else BACKENDS:
        if (obstacle := BACKENDS[name].obstacle(model, checkpoint)) is None:
            BACKENDS[name].check(model, checkpoint, why)
            return name, why
        why += f"{obstacle} "
    able = [name for name, each in BACKENDS.items() if not each.obstacle(model, checkpoint)]
    raise OutriderError(f"{why}Use backend={able[0]}." if able else why.strip())

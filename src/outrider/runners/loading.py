"""Choosing a model's backend, and loading it there."""

import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError, Unsupported
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.runners.cpu import backend as cpu_backend
from outrider.runners.llama_cpp import backend as llama_backend
from outrider.runners.protocol import ModelRunner
from outrider.runners.runtime import Runtime
from outrider.runners.transformers import backend as torch_backend

log = logging.getLogger("outrider.progress")


class Backend(Protocol):
    """The file `backend.py` in a runner's folder."""

    CONVERTS_TOKENIZERS: bool  # whether its libraries can make a missing tokenizer.json

    def claim(self, model: Model, checkpoint: Checkpoint) -> str | None:
        """Say why it should be tried before the others, though the user has not asked for it."""

    def obstacle(self, model: Model, checkpoint: Checkpoint) -> str | None:
        """Say why it cannot run a model, so that the next backend is tried. "" says nothing."""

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
        """Check the fit in memory, and only then download the weights.

        If it raises `Unsupported`, the next backend is tried.
        """


BACKENDS: dict[str, Backend] = {  # the best first
    "native": cpu_backend,
    "torch": torch_backend,
    "llama.cpp": llama_backend,
}


@dataclass(frozen=True)
class Loader:
    runtime: Runtime
    offline: bool
    max_context: int | None = None
    heeds_claims: bool = True  # if not, a model that our own kernels can run stays on them

    def load(self, model: Model) -> tuple[ModelRunner, ChatTokenizer]:
        checkpoint = Checkpoint.find(model, self.offline)
        tokenizer = self.tokenizer(model, checkpoint)
        runner = self.runner(model, checkpoint)
        tokenizer.prepare()
        return runner, tokenizer

    def tokenizer(self, model: Model, checkpoint: Checkpoint) -> ChatTokenizer:
        checkpoint.check_writes_text()  # before any backend gives a reason of its own
        name, _ = next(_candidates(model, checkpoint, {}, []))
        convert = BACKENDS[name].CONVERTS_TOKENIZERS
        return ChatTokenizer.load(model, checkpoint, self.offline, convert)

    def runner(self, model: Model, checkpoint: Checkpoint) -> ModelRunner:
        obstacles: list[str] = []
        claims = claims_on(model, checkpoint) if self.heeds_claims else {}
        for name, why in _candidates(model, checkpoint, claims, obstacles):
            if why:
                log.info("%sUsing the %s backend.", why, name)
            try:
                load = BACKENDS[name].load
                return load(model, checkpoint, self.runtime, self.max_context, self.offline)
            except Unsupported as error:
                obstacles.append(str(error))
        raise AssertionError("The candidates end with an error.")


def beside(draft: Model, target: Model, checkpoint: Checkpoint) -> Model:
    """If a target names one of llama.cpp's GPUs, put its draft there too."""
    is_there = target.device not in (None, "cpu") and (
        checkpoint.gguf or target.backend == "llama.cpp"
    )
    if is_there and draft.backend is None and draft.device in (None, target.device):
        return dataclasses.replace(draft, backend="llama.cpp", device=target.device)
    return draft


def claims_on(model: Model, checkpoint: Checkpoint) -> dict[str, str]:
    """Return the backends that go first for this model unasked, each with its reason."""
    asked = () if model.backend else BACKENDS.items()
    return {name: why for name, each in asked if (why := each.claim(model, checkpoint))}


def log_advice(model: Model, checkpoint: Checkpoint) -> None:
    for backend in BACKENDS.values() if log.isEnabledFor(logging.INFO) else ():
        if advice := backend.advice(model, checkpoint):
            log.info("%s", advice)


def runs_natively(model: Model, checkpoint: Checkpoint) -> bool:
    return BACKENDS["native"].obstacle(model, checkpoint) is None


def _candidates(
    model: Model, checkpoint: Checkpoint, claims: dict[str, str], obstacles: list[str]
) -> Iterator[tuple[str, str]]:
    """Yield the backends to try, each with the reason for it. After the last, raise an error.

    The caller adds to the `obstacles` if one turns out not to run the model after all.
    """
    if model.backend not in (None, *BACKENDS):
        raise OutriderError(f"backend must be {' or '.join(BACKENDS)}, not {model.backend!r}.")
    names = [model.backend] if model.backend else [*dict.fromkeys([*claims, *BACKENDS])]
    for name in names:
        if (obstacle := BACKENDS[name].obstacle(model, checkpoint)) is not None:
            obstacles.append(obstacle)
            continue
        why = "".join(f"{each} " for each in (*obstacles, claims.get(name)) if each)
        BACKENDS[name].check(model, checkpoint, why)
        yield name, why
    others = (name for name in BACKENDS if name not in names)
    able = [f"Use backend={n}." for n in others if BACKENDS[n].obstacle(model, checkpoint) is None]
    raise OutriderError(" ".join(filter(None, obstacles + able[:1])))

"""A general small draft, for a target that has no small sibling, and whether it has paid.

It has another vocabulary and other training, so it pays for some targets and not for others. The
time that it saves is added up over all runs, and `auto` stops loading it if that stays too small.
"""

import contextlib
from dataclasses import asdict, dataclass
from pathlib import Path

from outrider import stored
from outrider.architectures import architecture_of
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.pairing.choices import choice_path
from outrider.speculation.metrics import Metrics

GENERAL_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALLEST_TARGET = 1e9  # parameters; for a smaller target, the draft's passes cost too much

_TRIAL_TOKENS = 2000  # decoded, before it is judged
_LEAST_SAVING = 0.02  # of the decoding time, to be worth its memory and its start-up


def is_large_enough(checkpoint: Checkpoint) -> bool:
    try:
        weights = architecture_of(checkpoint).weights().values()
    except OutriderError:  # it runs on torch, most likely from 16-bit files
        with contextlib.suppress(OutriderError):
            return checkpoint.weights_size() / 2 >= SMALLEST_TARGET
        return False
    return sum(weight.outputs * (weight.inputs or 1) for weight in weights) >= SMALLEST_TARGET


@dataclass
class _Totals:
    tokens: float = 0
    seconds: float = 0
    saved_seconds: float = 0


class Trial:
    """The general draft's record with one target, in one weight format."""

    def __init__(self, checkpoint: Checkpoint, target: Model) -> None:
        self._path: Path = choice_path(checkpoint, target).with_suffix(".trial")

    @property
    def failed(self) -> bool:
        totals = self._read()
        return (
            totals.tokens >= _TRIAL_TOKENS and totals.saved_seconds < _LEAST_SAVING * totals.seconds
        )

    def note(self, answer: Metrics, drafters: set[str]) -> None:
        """Add an answer that had the engine to itself, and in which these drafters took part."""
        totals = self._read()  # again, as other processes add to it too
        if totals.tokens >= _TRIAL_TOKENS or not (answer.plain_seconds and answer.decoded_tokens):
            return
        totals.tokens += answer.decoded_tokens
        totals.seconds += answer.decode_seconds
        totals.saved_seconds += _saved_seconds(answer, drafters)
        stored.PAIR_TRIAL.try_write(self._path, asdict(totals))

    def _read(self) -> _Totals:
        def parse(record: stored.Record) -> _Totals:
            return _Totals(*(float(record[name]) for name in vars(_Totals())))

        return stored.PAIR_TRIAL.read(self._path, parse) or _Totals()


def _saved_seconds(answer: Metrics, drafters: set[str]) -> float:
    """Weigh the plain steps that their guesses spared against their passes and their rows."""
    plain_step = answer.plain_seconds / answer.decoded_tokens
    one_row = max(0.0, answer.checking_seconds - answer.steps * plain_step) / (answer.drafted or 1)
    accepted = sum(answer.accepted_by_drafter.get(name, 0) for name in drafters)
    rows = sum(each.drafted for name, each in answer.drafters.items() if name in drafters)
    return accepted * plain_step - rows * one_row - answer.drafting_seconds

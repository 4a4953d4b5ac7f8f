"""The draft model that `auto` uses, and why."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple

from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError, size_text
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.pairing import general
from outrider.pairing.candidates import candidates
from outrider.pairing.choices import stored_choice
from outrider.pairing.general import Trial, is_large_enough
from outrider.runners.cpu.weight_cache import weights_path
from outrider.runners.loading import runs_natively

log = logging.getLogger("outrider")

Confirm = Callable[[str], bool]

# At q5 a draft guesses nearly as well as at q8. At q4 a small model would hardly be smaller, as its
# head then has 8 bits.
_DRAFT_WEIGHTS = "q5"
LARGEST_UNASKED = 3e9  # bytes


class Draft(NamedTuple):
    model: Model | None
    reason: str  # why it was chosen, or why none was
    trial: Trial | None = None  # if it has yet to show that it pays


def automatic_draft(
    checkpoint: Checkpoint,
    tokenizer: ChatTokenizer,
    target: Model,
    offline: bool,
    confirm: Confirm | None,
    only_if_measured: bool = False,
) -> Draft:
    """Take the measured choice or a sibling; or else the general draft, unless that has failed."""

    def prepared(source: str) -> Model:
        draft, files = draft_settings(source, target, offline)
        check_download(files, confirm)
        _remove_earlier_format(draft, files)
        return draft

    name, measured = checkpoint.short_name, stored_choice(checkpoint, target)
    if only_if_measured and not measured:
        return Draft(None, "needs nothing")
    try:
        source, reason = chosen_source(checkpoint, tokenizer, target, offline)
        if source is not None:
            return Draft(prepared(source), reason)
    except OutriderError as error:
        if not is_large_enough(checkpoint):
            raise
        log.warning("The draft model that suits %s cannot be used. %s", name, error)
    else:
        if measured or not is_large_enough(checkpoint):
            return Draft(None, reason)
    if (trial := Trial(checkpoint, target)).failed:
        return Draft(None, f"the general draft model did not pay for {name}")
    return Draft(
        prepared(general.GENERAL_DRAFT), f"a general draft, as {name} has no sibling at hand", trial
    )


def _remove_earlier_format(draft: Model, files: Checkpoint) -> None:
    """Release 0.1 converted drafts to q4. Remove that file when its replacement is first made."""
    if draft.weights and not weights_path(files, draft.weights, draft.cache).exists():
        with contextlib.suppress(OSError):
            weights_path(files, "q4", draft.cache).unlink()


def chosen_source(
    checkpoint: Checkpoint, tokenizer: ChatTokenizer, target: Model, offline: bool
) -> tuple[str | None, str]:
    if choice := stored_choice(checkpoint, target):
        if (winner := choice.winner) and winner.kind == "model":
            return winner.source, winner.reason
        return None, f"no draft model paid for {checkpoint.short_name} when measured"
    if found := candidates(checkpoint, tokenizer, target, offline):
        return found[0].source, found[0].reason
    return None, f"no draft model is known for {checkpoint.short_name}"


def draft_settings(source: str, target: Model, offline: bool) -> tuple[Model, Checkpoint]:
    """Put a draft on its target's GPU, or else on the native backend if that can run it."""
    draft = Model(source, device=gpu_of(target), cache_dir=target.cache)
    files = Checkpoint.find(draft, offline)
    if runs_natively(draft, files) and not files.gguf:
        draft = dataclasses.replace(draft, weights=_DRAFT_WEIGHTS)
    return draft, files


def gpu_of(target: Model) -> str | None:
    device = target.device if target.loaded is None else str(target.loaded.device)
    return None if device == "cpu" else device


def check_download(draft: Checkpoint, confirm: Confirm | None) -> None:
    """Refuse a large draft model that the user has neither named nor agreed to."""
    if (size := draft.download_size()) > LARGEST_UNASKED:
        question = f"Download the draft model {draft.name} ({size_text(size)})?"
        if not (confirm and confirm(question)):
            raise OutriderError(
                f"{draft.name} is a download of {size_text(size)}. To fetch it, name it or say yes."
            )

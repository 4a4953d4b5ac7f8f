"""The drafters that `auto` takes because they were trained for the target by others."""

import logging

from outrider.drafters.learned.trained import trained_heads
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.models.weights import mtp_files
from outrider.pairing.automatic import Confirm, check_download, gpu_of
from outrider.pairing.candidates import OWN_MTP, Candidate, published
from outrider.pairing.choices import stored_choice

log = logging.getLogger("outrider")


class Shipped:
    def __init__(
        self, checkpoint: Checkpoint, target: Model, offline: bool, confirm: Confirm | None = None
    ) -> None:
        self._checkpoint, self._target = checkpoint, target
        self._offline, self._confirm = offline, confirm

    def wanted(self) -> list[Candidate]:
        """Return the target's own MTP layer, and the measured choice or else a published one."""
        checkpoint, target = self._checkpoint, self._target
        own = [OWN_MTP] if mtp_files.comes_with_mtp(checkpoint, target.cache) else []
        if (choice := stored_choice(checkpoint, target)) and not choice.models_only:
            winner = choice.winner
            return [*own, winner] if winner and winner.kind != "model" else own
        if own:
            return own
        if mtp_files.is_published_with_mtp(checkpoint) and not trained_heads(
            target.cache, checkpoint
        ):
            log.warning("%s", mtp_files.how_to_get_mtp(checkpoint))
        # The other kinds run on the CPU, where they cannot keep up with a GPU.
        return [c for c in published(checkpoint) if c.kind == "eagle" or not gpu_of(target)][:1]

    def check_download(self, candidate: Candidate) -> None:
        if candidate.source:
            check_download(candidate.files(self._target, self._offline), self._confirm)

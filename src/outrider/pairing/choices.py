"""The winner of `outrider pair --measure`, kept for `auto`."""

from dataclasses import asdict, dataclass
from pathlib import Path

from outrider import stored
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.pairing.candidates import LEARNED_KINDS, Candidate


@dataclass(frozen=True)
class Choice:
    draft: str | None  # None if no candidate pays
    speedup: float  # over plain decoding
    kind: str = "model"  # the name of the drafter that reads `draft`
    models_only: bool = False  # if no other kind was compared, as always in version 1

    @property
    def winner(self) -> Candidate | None:
        """None if no candidate pays, or only the target's own MTP layer, which is always loaded."""
        reason = f"measured at {self.speedup:.2f}x plain speed"
        return Candidate(self.draft, reason, self.kind) if self.draft else None


def store_choice(checkpoint: Checkpoint, target: Model, choice: Choice) -> None:
    record = asdict(choice)
    if not checkpoint.hub:  # a hub model's commit is already in the file's name
        record["weights"] = checkpoint.version()
    stored.PAIR_CHOICE.write(choice_path(checkpoint, target), record)


def stored_choice(checkpoint: Checkpoint, target: Model) -> Choice | None:
    def parse(record: stored.Record) -> Choice | None:
        if "weights" in record and record["weights"] != checkpoint.version():
            return None
        draft, kind = record["draft"], record["kind"]
        if isinstance(draft, str | None) and kind in ("model", *LEARNED_KINDS):
            return Choice(draft, float(record["speedup"]), kind, record["models_only"])
        return None

    return stored.PAIR_CHOICE.read(choice_path(checkpoint, target), parse)


def choice_path(checkpoint: Checkpoint, target: Model) -> Path:
    name = f"{checkpoint.label}-{target.weights or 'q8'}.json"
    return stored.PAIR_CHOICE.path(target.cache, name)

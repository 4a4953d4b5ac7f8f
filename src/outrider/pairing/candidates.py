"""The drafters that might suit a target, each with the reason."""

import dataclasses
import os
from dataclasses import dataclass

from outrider.chat.tokenizer import ChatTokenizer
from outrider.models.checkpoint import Checkpoint
from outrider.models.file_names import plain_name
from outrider.models.model import Model
from outrider.models.text.vocabulary import Relation, Vocabulary, VocabularyMap
from outrider.models.weights import mtp_files
from outrider.pairing.table import drafts_for, rows

LEARNED_KINDS = ("mtp", "assistant", "eagle", "dflash")
_GEMMA4_BY_HIDDEN_SIZE = {1536: "E2B", 2560: "E4B", 3840: "12B", 2816: "26B-A4B", 5376: "31B"}


@dataclass(frozen=True)
class Candidate:
    source: str  # empty for the target's own MTP layer
    reason: str
    kind: str = "model"  # the name of the drafter that reads it

    @classmethod
    def named(cls, text: str) -> "Candidate":
        """Read a draft model's name, or a form such as `eagle:PATH`."""
        kind, _, source = text.partition(":")
        if kind not in LEARNED_KINDS or not (source or kind == "mtp"):
            kind, source = "model", text
        return cls(os.path.abspath(source) if os.path.exists(source) else source, "as asked", kind)

    @property
    def form(self) -> str:
        return f"{self.kind}:{self.source}" if self.source else self.kind

    def files(self, target: Model, offline: bool) -> Checkpoint:
        """Find its checkpoint. For an MTP layer, only the files that hold that layer count."""
        found = Checkpoint.find(Model(self.source, cache_dir=target.cache), offline)
        return dataclasses.replace(found, prefix=mtp_files.PREFIX) if self.kind == "mtp" else found

    def __str__(self) -> str:
        return self.source if self.kind == "model" else self.form


OWN_MTP = Candidate("", "published with the model", "mtp")


def published(checkpoint: Checkpoint) -> list[Candidate]:
    """List the drafters that were trained for a target and are published apart from it.

    The cheapest to run comes first: an assistant, then EAGLE-3, then DFlash.
    """
    config, found = checkpoint.config.text_model(), []
    if str(config.get("model_type")).startswith("gemma4") and (
        size := _GEMMA4_BY_HIDDEN_SIZE.get(config.count("hidden_size", 1))
    ):
        source = f"google/gemma-4-{size}-it-assistant"
        found.append(Candidate(source, f"published with Gemma 4 {size}", "assistant"))
    for origin in map(plain_name, checkpoint.origins):
        if known := [row for row in rows("published.tsv") if plain_name(row[0]) == origin]:
            return found + [
                Candidate(source, f"trained for {n}", kind) for n, kind, source in known
            ]
    return found


def candidates(
    checkpoint: Checkpoint, tokenizer: ChatTokenizer, target: Model, offline: bool
) -> list[Candidate]:
    """List draft models: by the target's name, or the model that it came from, or its shape."""
    if drafts := drafts_for(checkpoint.name):
        return [Candidate(draft, f"paired with {checkpoint.short_name}") for draft in drafts]
    for base in checkpoint.origins:
        if drafts := drafts_for(base):
            return [Candidate(draft, f"paired with its base model, {base}") for draft in drafts]
    config = checkpoint.config.text_model()
    kind = config.get("model_type"), config.get("vocab_size")
    for family, vocab_size, least_hidden, base_draft, chat_draft in rows("families.tsv"):
        of_family = kind == (family, int(vocab_size))
        if of_family and config.count("hidden_size") >= int(least_hidden):
            source = chat_draft if tokenizer.template.source else base_draft
            sibling = Candidate(source, "of the same family, by config and tokenizer")
            if relation(tokenizer, sibling.files(target, offline)) is not Relation.DIFFERENT:
                return [sibling]
    return []


def relation(target: ChatTokenizer, draft: Checkpoint) -> Relation:
    tokenizer = ChatTokenizer(draft.folder / "tokenizer.json")
    if tokenizer.has_vocabulary_of(target):
        return Relation.SAME
    return VocabularyMap(*(Vocabulary(side, side.size) for side in (target, tokenizer))).relation

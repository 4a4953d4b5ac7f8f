"""The draft models that might suit a target, each with the reason."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError
from outrider.files.text import read_text
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.models.vocabulary import Relation, Vocabulary, VocabularyMap
from outrider.pairing.table import drafts_for, rows


@dataclass(frozen=True)
class Candidate:
    source: str
    reason: str


def candidates(
    checkpoint: Checkpoint, tokenizer: ChatTokenizer, target: Model, offline: bool
) -> list[Candidate]:
    """Know the target by its name, or else by the model that it came from, or else by its shape."""
    if drafts := drafts_for(checkpoint.name):
        return [Candidate(draft, f"paired with {checkpoint.short_name}") for draft in drafts]
    for base in _base_models(checkpoint):
        if drafts := drafts_for(base):
            return [Candidate(draft, f"paired with its base model, {base}") for draft in drafts]
    config = checkpoint.config.text_model()
    for family, vocab_size, least_hidden, base_draft, chat_draft in rows("families.tsv"):
        of_family = (config.get("model_type"), config.get("vocab_size")) == (
            family,
            int(vocab_size),
        )
        if of_family and config.count("hidden_size") >= int(least_hidden):
            source = chat_draft if tokenizer.template.source else base_draft
            draft = Checkpoint.find(Model(source, cache_dir=target.cache), offline)
            if relation(tokenizer, draft) is not Relation.DIFFERENT:
                return [Candidate(source, "of the same family, by config and tokenizer")]
    return []


def relation(target: ChatTokenizer, draft: Checkpoint) -> Relation:
    tokenizer = ChatTokenizer(draft.folder / "tokenizer.json")
    if tokenizer.has_vocabulary_of(target):
        return Relation.SAME
    return VocabularyMap(*(Vocabulary(side, side.size) for side in (target, tokenizer))).relation


def _base_models(checkpoint: Checkpoint) -> Iterator[str]:
    import yaml

    # A model card is free text, so whatever is wrong with it only means that it says nothing.
    with contextlib.suppress(OutriderError, yaml.YAMLError, ValueError, RecursionError):
        before, header, _ = read_text(checkpoint.folder / "README.md").split("---\n", 2)
        card = None if before.strip() else yaml.safe_load(header)
        bases = card.get("base_model") if isinstance(card, dict) else None
        yield from (
            b for b in (bases if isinstance(bases, list) else [bases]) if isinstance(b, str)
        )
    yield str(checkpoint.config.get("_name_or_path", ""))

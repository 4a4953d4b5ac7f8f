"""What a model is for: writing text, embedding it, or ranking it."""

import re
from pathlib import Path
from typing import Literal

from outrider.errors import OutriderError
from outrider.files.config import Config
from outrider.models.file_names import SENTENCE_FILES

Purpose = Literal["completion", "embedding", "rerank"]

# Bare encoders, which sentence-transformers gives a mean over their tokens.
_ENCODER = re.compile(r"(?i)(bert|mpnet|encoder)\w*(Model|ForMaskedLM)'")


def purpose_of_folder(folder: Path, config: Config) -> Purpose:
    classes = str(config.get("architectures", ""))
    described = Config.read(folder / SENTENCE_FILES[1], optional=True)
    labels = config.get("id2label")
    has_one_score = "ForSequenceClassification" in classes and len(labels or "..") == 1
    if has_one_score or described.get("model_type") == "CrossEncoder":
        return "rerank"
    if (folder / SENTENCE_FILES[0]).exists() or _ENCODER.search(classes):
        return "embedding"
    return "completion"


def wrong_purpose(name: str, purpose: Purpose) -> OutriderError:
    uses = {
        "completion": "writes text. Use it with Engine, or in a chat",
        "embedding": "makes embeddings, and writes no text. Use Embedder, or /v1/embeddings",
        "rerank": "ranks documents, and writes no text. Use Reranker, or /v1/rerank",
    }
    return OutriderError(f"{name} {uses[purpose]}.", field="model")

"""What a model's text depends on beside its weights: small files, which are easily edited."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from outrider.chat.template import template_sources
from outrider.files.config import Config
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model

Fingerprints = Mapping[str, Mapping[str, str]]  # by the name that users know, and by setting


def fingerprints(model: Model, checkpoint: Checkpoint, tokenizer: Path) -> Fingerprints:
    """Hash what the files say, so that saving one again changes nothing."""
    config = Config.read(tokenizer.with_name("tokenizer_config.json"), optional=True)
    files: dict[str, Mapping[str, object]] = {}
    files["chat template"] = template_sources(model.chat_template, config)
    if not checkpoint.gguf:  # or they are part of the file of weights, which has its own check
        files["generation_config.json"] = checkpoint.generation.values
        files["config.json"] = checkpoint.config.values
    if model.tokenizer or not checkpoint.gguf:
        older = Config.read(tokenizer.with_name("special_tokens_map.json"), optional=True)
        files["special_tokens_map.json"] = older.values
        files["tokenizer.json"] = Config.read(tokenizer).values
        # Only its special tokens: `transformers` also notes there how it was loaded.
        files["tokenizer_config.json"] = {
            key: value for key, value in config.values.items() if key.endswith("_token")
        }
    return {
        name: {key: _digest(value) for key, value in settings.items() if value is not None}
        for name, settings in files.items()
    }


def changes(then: Fingerprints, now: Fingerprints) -> Iterator[str]:
    """Name each file that differs, with the settings that do."""
    for name in sorted(then.keys() & now.keys()):
        if keys := sorted({key for key, _ in then[name].items() ^ now[name].items()}):
            yield f"{name} ({', '.join(keys)[:200]})" if name.endswith(".json") else name


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]

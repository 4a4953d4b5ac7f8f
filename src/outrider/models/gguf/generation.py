"""A GGUF file's end tokens and sampling defaults, as a generation_config.json would give them."""

import json
from typing import Any

import numpy as np

from outrider.files.config import Config, damaged
from outrider.models.gguf.vocabulary import end_tokens

PREFIX = "general.sampling."
SUPPRESS_KEY = "tokenizer.ggml.suppress_tokens"
OTHERS_KEY = "outrider.sampling"  # ours: the options that llama.cpp has no key for, as JSON
KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def config_of(metadata: Config) -> Config:
    values = {name: _as_written(metadata.get(PREFIX + key)) for key, name in KEYS.items()}
    if metadata.get(f"{PREFIX}penalty_last_n") == 0:  # the penalty looks at no tokens
        del values["repetition_penalty"]
    try:
        values |= json.loads(metadata.get(OTHERS_KEY, "{}"))
    except (TypeError, ValueError) as error:
        raise damaged(metadata.path, f"{OTHERS_KEY} is no JSON object") from error
    values["suppress_tokens"] = metadata.token_ids(SUPPRESS_KEY)
    return Config(metadata.path, values | {"eos_token_id": sorted(end_tokens(metadata))})


def _as_written(value: Any) -> Any:
    """GGUF keeps 32 bits, in which 0.6 becomes 0.60000002. Return the 0.6."""
    return float(str(np.float32(value))) if isinstance(value, float) else value

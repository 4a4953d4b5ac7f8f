"""Prompts that ask a model to fill in the middle of a text."""

from typing import NamedTuple

from outrider.errors import OutriderError
from outrider.models.text.tokenizer import Tokenizer

_BAR, _LOW = "\uff5c", "\u2581"
_MARKS = (  # before the prefix, before the suffix and before the middle
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    tuple(f"<{_BAR}fim{_LOW}{word}{_BAR}>" for word in ("begin", "hole", "end")),  # DeepSeek
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),  # Codestral, which reads the suffix first
)
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>")


class Infill(NamedTuple):
    prompt: str
    stop_tokens: list[int]


def infill(tokenizer: Tokenizer, prefix: str, suffix: str) -> Infill:
    for before, hole, middle in _MARKS:
        if None not in map(tokenizer.token_spelt, (before, hole, middle)):
            ends = [token for token in map(tokenizer.token_spelt, _ENDS) if token is not None]
            if before == "[PREFIX]":
                return Infill(hole + suffix + before + prefix, ends)
            return Infill(before + prefix + hole + suffix + middle, ends)
    raise OutriderError("suffix needs a model with tokens for filling in the middle.")

"""Prompts that ask a model to fill in the middle of a text."""

from collections.abc import Sequence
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
_REPOSITORY_MARKS = ("<|repo_name|>", "<repo_name>", "<reponame>")
_FILE_MARKS = ("<|file_sep|>", "<|file_separator|>", "<file_sep>")
_ENDS = ("<|endoftext|>", "<|fim_pad|>", *_FILE_MARKS)


class Infill(NamedTuple):
    prompt: str
    stop_tokens: list[int]


def can_infill(tokenizer: Tokenizer) -> bool:
    return _marks_of(tokenizer) is not None


def infill(tokenizer: Tokenizer, prefix: str, suffix: str) -> Infill:
    if (marks := _marks_of(tokenizer)) is None:
        raise OutriderError("suffix needs a model with tokens for filling in the middle.")
    before, hole, middle = marks
    ends = [token for token in map(tokenizer.token_spelt, _ENDS) if token is not None]
    if before == "[PREFIX]":
        return Infill(hole + suffix + before + prefix, ends)
    return Infill(before + prefix + hole + suffix + middle, ends)


def other_files(tokenizer: Tokenizer, files: Sequence[tuple[str, str]]) -> str:
    """Write files, each a name and a text, to stand before an infill, as llama.cpp does."""
    repository, separator = (
        next((mark for mark in marks if tokenizer.token_spelt(mark) is not None), None)
        for marks in (_REPOSITORY_MARKS, _FILE_MARKS)
    )
    opening = f"{repository}myproject\n" if repository else ""
    if separator is None:
        return opening + "".join(f"\n\n--- snippet ---\n\n{text}" for _, text in files)
    named = [*files, ("filename", "")]  # the last is the file that is being written
    return opening + "".join(f"{separator}{name}\n{text}" for name, text in named)


def _marks_of(tokenizer: Tokenizer) -> tuple[str, ...] | None:
    return next((each for each in _MARKS if None not in map(tokenizer.token_spelt, each)), None)

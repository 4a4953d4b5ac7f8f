"""What a model's own files say about sampling and stopping."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from outrider.chat.replies.forms import CALL_ENDS
from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError
from outrider.files.config import Config
from outrider.models.checkpoint import Checkpoint
from outrider.sampling.options import Sampling

_IN_TRANSFORMERS = {  # the options that it names differently
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop": "stop_strings",
}
_WHOLE = ("top_k", "max_tokens", "min_tokens", "seed", "repetition_window")
_CANNOT_BE_ZERO = ("repetition_penalty", "max_tokens")
_MAY_BE_NEGATIVE = ("presence_penalty", "frequency_penalty")


class ModelOptions(NamedTuple):
    sampling: Sampling
    end_tokens: set[int]
    suppressed: list[int]  # tokens that are never picked


def model_options(checkpoint: Checkpoint, tokenizer: ChatTokenizer) -> ModelOptions:
    sampling, ends = model_defaults(checkpoint.generation), _end_tokens(checkpoint, tokenizer)
    if checkpoint.ollama:
        stop, markers = stops_apart(sampling.stop or (), tokenizer)
        sampling, ends = dataclasses.replace(sampling, stop=stop or None), ends.union(markers)
    return ModelOptions(sampling, ends, list(checkpoint.generation.token_ids("suppress_tokens")))


def stops_apart(stops: Iterable[str], tokenizer: ChatTokenizer) -> tuple[list[str], list[int]]:
    """Part Ollama's stop strings from those that spell a special token, which has no text here."""
    tokens = {text: tokenizer.special_token(text) for text in stops if text}
    markers = [token for token in tokens.values() if token is not None]
    return [text for text, token in tokens.items() if token is None], markers


def model_defaults(generation: Config) -> Sampling:
    """Every option is read, under the name that `transformers` gives it or else under ours."""
    values = {}
    for option in (field.name for field in dataclasses.fields(Sampling)):
        value = generation.get(_IN_TRANSFORMERS.get(option, option), generation.get(option))
        values[option] = _read(option, value)
    if generation.get("do_sample") is False:
        values["temperature"] = 0
    elif generation.get("do_sample") and values["temperature"] is None:
        values["temperature"] = 1
    if values["logit_bias"] is None:
        values["logit_bias"] = _bias_of_single_tokens(generation) or None
    try:
        return Sampling(**values)
    except OutriderError as error:
        raise OutriderError(f"In {generation.path}, {error}") from error


def _read(option: str, value: object) -> Any:
    """Authors switch an option off as vLLM or llama.cpp does: with -1, or with 0."""
    if not isinstance(value, int | float) or isinstance(value, bool) or option in _MAY_BE_NEGATIVE:
        return value
    if value < 0 or (value == 0 and option in _CANNOT_BE_ZERO):
        return 0 if option in ("temperature", "top_k") else None
    return int(value) if option in _WHOLE and float(value).is_integer() else value


def _bias_of_single_tokens(generation: Config) -> dict[int, float]:
    """Return what `sequence_bias` and `bad_words_ids` say that a `logit_bias` can say."""
    biased, banned = (generation.get(key) for key in ("sequence_bias", "bad_words_ids"))
    entries = list(biased) if isinstance(biased, list) else []
    entries += [[tokens, -100] for tokens in banned] if isinstance(banned, list) else []
    ends, found = generation.token_ids("eos_token_id"), {}
    for entry in entries:
        match entry:
            case [[int(token)], -100] if token in ends:  # transformers never bans these
                pass
            case [[int(token)], int(bias) | float(bias)]:
                found[token] = max(-100, min(bias, 100))
    return found


def _end_tokens(checkpoint: Checkpoint, tokenizer: ChatTokenizer) -> set[int]:
    """Return every token that any of the model's files names as the end of a text."""
    configs = (checkpoint.config, checkpoint.config.section("text_config"), checkpoint.generation)
    tokens = {token for config in configs for token in config.token_ids("eos_token_id")}
    own = [tokenizer.token_for("eos_token"), *map(tokenizer.special_token, CALL_ENDS)]
    return tokens | {token for token in own if token is not None}

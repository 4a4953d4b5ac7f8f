"""What a model's own files say about sampling and stopping."""

from outrider.chat.replies.forms import CALL_ENDS
from outrider.chat.tokenizer import ChatTokenizer
from outrider.errors import OutriderError
from outrider.models.checkpoint import Checkpoint
from outrider.models.config import Config
from outrider.sampling.options import Sampling

_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop": "stop_strings",
}
_WHOLE = ("top_k", "max_tokens", "min_tokens")
_CANNOT_BE_ZERO = ("repetition_penalty", "max_tokens")


def model_defaults(generation: Config) -> Sampling:
    values = {option: _read(option, generation.get(key)) for option, key in _KEYS.items()}
    if generation.get("do_sample") is False:
        values["temperature"] = 0
    elif generation.get("do_sample") and values["temperature"] is None:
        values["temperature"] = 1
    try:
        return Sampling(**values)  # type: ignore[arg-type]
    except OutriderError as error:
        raise OutriderError(f"In {generation.path}, {error}") from error


def _read(option: str, value: object) -> object:
    """Authors switch an option off as vLLM or llama.cpp does: with -1, or with 0."""
    if not isinstance(value, int | float) or isinstance(value, bool):
        return value
    if value < 0 or (value == 0 and option in _CANNOT_BE_ZERO):
        return 0 if option in ("temperature", "top_k") else None
    return int(value) if option in _WHOLE and float(value).is_integer() else value


def end_tokens(checkpoint: Checkpoint, tokenizer: ChatTokenizer) -> set[int]:
    """Return every token that any of the model's files names as the end of a text."""
    configs = (checkpoint.config, checkpoint.config.section("text_config"), checkpoint.generation)
    tokens = {token for config in configs for token in config.token_ids("eos_token_id")}
    own = [tokenizer.token_for("eos_token"), *map(tokenizer.special_token, CALL_ENDS)]
    return tokens | {token for token in own if token is not None}

"""The options of one request."""

import dataclasses
import hashlib
import json
import reprlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from outrider.errors import OutriderError, about, first_line, real_number, whole_number

if TYPE_CHECKING:
    from pydantic import BaseModel

MOST_STOPS = 64
LONGEST_STOP = 1024  # characters
LONGEST_FORMAT = 256_000  # characters, as JSON

_REAL = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_WHOLE = {
    "top_k": (0, None),
    "seed": (0, 2**64 - 1),
    "max_tokens": (1, None),
    "min_tokens": (0, None),
    "repetition_window": (0, None),
    "logprobs": (0, 100),
    "prompt_logprobs": (0, 100),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are picked, and when to stop.

    An unset option takes its value from the model's generation_config.json. Failing that, decoding
    is greedy and runs until end-of-text or the end of the context. docs/sampling.md gives each
    option's range and the order in which they apply.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    stop_tokens: Sequence[int] | None = None
    repetition_penalty: float | None = None
    repetition_window: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None  # an id may also be text, as in JSON
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    response_format: "Mapping[str, Any] | type[BaseModel] | None" = None
    keep_special: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not None:
                with about(field.name):
                    object.__setattr__(self, field.name, _checked(field.name, value))
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise OutriderError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens}).",
                field="min_tokens",
            )

    @property
    def format(self) -> Mapping[str, Any] | None:
        """`response_format` in one of OpenAI's forms, also where it is a class."""
        given = self.response_format
        return _checked_format(_schema_of(given)) if isinstance(given, type) else given


def with_defaults(asked: Sampling, defaults: Sampling) -> Sampling:
    """Fill the unset options from `defaults`, whose limits yield to those that are set."""
    chosen = {name: value for name, value in vars(asked).items() if value is not None}
    if asked.max_tokens is not None and asked.min_tokens is None:
        chosen["min_tokens"] = min(defaults.min_tokens or 0, asked.max_tokens)
    if asked.max_tokens is None and asked.min_tokens and defaults.max_tokens:
        chosen["max_tokens"] = max(defaults.max_tokens, asked.min_tokens)
    if defaults.logit_bias:
        chosen["logit_bias"] = {**defaults.logit_bias, **(asked.logit_bias or {})}
    return dataclasses.replace(defaults, **chosen)


def drawn_seed() -> int:
    """Return a random seed that is small enough for any JSON reader to keep exact."""
    return secrets.randbits(48)


def derived_seed(seed: int, label: object) -> int:
    """Return a seed of its own for one of several answers. It must never change."""
    return int.from_bytes(hashlib.sha256(json.dumps([seed, str(label)]).encode()).digest()[:6])


def _schema_of(kind: type) -> dict[str, Any]:
    """Only the class's own fields may be written, though pydantic would ignore others."""
    from pydantic import BaseModel  # slow to import

    if not issubclass(kind, BaseModel):
        raise OutriderError(f"response_format is {kind.__name__}, which is no pydantic BaseModel.")
    try:
        schema = kind.model_json_schema()
    except Exception as error:  # the class's own hooks run here
        raise OutriderError(
            f"response_format: {kind.__name__} has no JSON schema ({first_line(error)})."
        ) from error
    return without_further_keys(schema)


def without_further_keys(schema: dict[str, Any]) -> dict[str, Any]:
    """Hold a schema and its definitions to the properties that they list, unless they say so."""

    def closed(part: Any) -> Any:
        if not isinstance(part, dict) or "properties" not in part:
            return part
        if part.keys() & {"allOf", "anyOf", "oneOf"}:  # their keys are allowed too
            return part
        return part | {"additionalProperties": part.get("additionalProperties", False)}

    definitions = schema.get("$defs")
    if isinstance(definitions, dict):
        schema = schema | {"$defs": {name: closed(part) for name, part in definitions.items()}}
    return dict(closed(schema))


def _checked_format(value: object) -> dict[str, Any] | None:
    """Return one of OpenAI's forms, or a Lark grammar. A bare schema is wrapped."""
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        text = "null"
    if len(text) > LONGEST_FORMAT:
        raise OutriderError(f"response_format is longer than {LONGEST_FORMAT:,} characters.")
    match format := json.loads(text):
        case {"type": "text"}:
            return None
        case {"type": "json_object"} if len(format) == 1:
            return dict(format)
        case {"type": "json_schema", "json_schema": {"schema": dict()}}:
            return dict(format)
        case {"type": "lark", "grammar": str()}:
            return dict(format)
        case dict() if format.get("type") not in ("json_object", "json_schema", "lark"):
            return {"type": "json_schema", "json_schema": {"schema": format}}
    raise OutriderError(
        'response_format must be a JSON schema, {"type": "json_object"} or '
        f'{{"type": "json_schema", "json_schema": {{"schema": ...}}}}; not {reprlib.repr(value)}.'
    )


def _checked(name: str, value: object) -> object:
    """Return the value as a plain number or as a copy of its own, or refuse it by name."""
    if name in _REAL:
        return real_number(name, value, *_REAL[name])
    if name in _WHOLE:
        return whole_number(name, value, *_WHOLE[name])
    if name == "response_format" and isinstance(value, type):
        _checked_format(_schema_of(value))
        return value
    if name == "response_format":
        return _checked_format(value)
    if name == "logit_bias" and isinstance(value, Mapping):
        return {_token_of(key): real_number(name, bias, -100, 100) for key, bias in value.items()}
    if name == "stop_tokens" and isinstance(value, Iterable):
        return tuple(whole_number("A token in stop_tokens", token, 0) for token in value)
    if name in ("stop", "keep_special") and isinstance(value, Iterable):
        stops = (value,) if isinstance(value, str) else tuple(value)
        if len(stops) > MOST_STOPS or not all(
            isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP for stop in stops
        ):
            raise OutriderError(
                f"{name} takes up to {MOST_STOPS} strings of 1 to {LONGEST_STOP:,} characters each."
            )
        return stops
    kind = "a mapping of token ids to numbers" if name == "logit_bias" else "a list"
    raise OutriderError(f"{name} must be {kind}, not {reprlib.repr(value)}.")


def _token_of(key: object) -> int:
    is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 20
    return whole_number("A token in logit_bias", int(str(key)) if is_digits else key, 0)

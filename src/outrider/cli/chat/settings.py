"""What `/set` can change, and how it is written."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from outrider.cli.chat.conversation import Conversation
from outrider.errors import OutriderError
from outrider.models.hub.short_names import suggestion
from outrider.sampling.options import Sampling

_OPTIONS = [f.name for f in dataclasses.fields(Sampling) if not f.name.endswith("logprobs")]
NAMES = [*_OPTIONS, "system", "think"]
_OLLAMAS_NAMES = {
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_window",
}
_OLLAMAS_WORDS = {
    "nothink": "think off",
    "format json": 'response_format {"type": "json_object"}',
    "noformat": "response_format default",
}
_STRING = r'"[^"]*"'
_SWITCH = {"on": True, "off": False, "": True}


def settings_of(conversation: Conversation) -> dict[str, Any]:
    """Return those that are set, as values that JSON can hold."""
    values = vars(conversation.sampling) | vars(conversation)
    return {name: values[name] for name in NAMES if values[name] is not None}


def apply(conversation: Conversation, settings: Mapping[str, Any]) -> None:
    """Change all these settings, or none if one is wrong. None unsets one."""
    if unknown := next((name for name in settings if name not in NAMES), None):
        hint = suggestion(unknown, NAMES) or f" There are {', '.join(NAMES)}."
        raise OutriderError(f"There is no setting {unknown[:40]}.{hint}")
    options = dict(settings)
    system = options.pop("system", conversation.system)
    think = options.pop("think", conversation.think)
    if not isinstance(system, str | None):
        raise OutriderError("system must be text.")
    if not isinstance(think, bool | None):
        raise OutriderError("think must be on, off or default.")
    conversation.sampling = dataclasses.replace(conversation.sampling, **options)
    conversation.system, conversation.think = system, think


def parsed(words: str) -> tuple[str, Any]:
    """Read `NAME VALUE`. A value is JSON, or else text. Ollama's spellings work too."""
    words = _OLLAMAS_WORDS.get(words, words).removeprefix("parameter ")
    name, text = [*words.split(None, 1), ""][:2]
    name = name.lower().replace("-", "_")
    name = _OLLAMAS_NAMES.get(name, name)
    if name in ("num_ctx", "max_context"):
        raise OutriderError("The context is set as the model loads, by --max-context.")
    if name == "think" and text in _SWITCH:
        return name, _SWITCH[text]
    if text == "default" or (name, text) == ("max_tokens", "-1"):
        return name, None
    if not text and name in NAMES:
        raise OutriderError(f"Give {name} a value, or write /set {name} default.")
    if name == "stop" and re.fullmatch(rf"{_STRING}(\s+{_STRING})+", text):
        text = f"[{','.join(re.findall(_STRING, text))}]"
    with contextlib.suppress(ValueError, RecursionError):
        value = float(text) if text.startswith(".") else json.loads(text)
        if (
            name not in ("system", "stop")
            or text.startswith('"')
            or (name, text[0]) == ("stop", "[")
        ):
            return name, value
    return name, text

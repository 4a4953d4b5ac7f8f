"""Parts of a chat that the model cannot read, such as sound.

A client sends its whole history with every turn, so refusing an old part would end the
conversation for good. Only a part of the question that is being asked is refused.
"""

from collections.abc import Sequence
from typing import Any

from outrider.chat.template import Message, fields_of
from outrider.errors import OutriderError

_HOW_TO_SEE = (
    " Images need a model that sees, on the native or the llama.cpp backend, and a GGUF file needs "
    "its mmproj file beside it."
)
_LISTS = {"images": "image", "audio": "audio"}  # keys of a message that hold such parts


def unreadable(kind: str, field: str) -> dict[str, str]:
    """Return a part that stands for one that an API was given in this field."""
    return {"type": kind, "field": field}


def with_text_only(messages: Sequence[Message]) -> list[Message]:
    """Put a line in the place of each part that cannot be read, or refuse it."""
    asked = question_in(messages)
    return [_with_text_only(each, n, is_asked=n == asked) for n, each in enumerate(messages, 1)]


def question_in(messages: Sequence[Message]) -> int | None:
    """Return the number of the user's newest message, unless the assistant has dealt with it.

    One that follows a tool's result does not count, as some agents send a tool's image that way.
    """
    roles = [fields_of(message).get("role") for message in messages]
    for number, role in reversed(list(enumerate(roles, 1))):
        if role == "user":
            return None if number > 1 and roles[number - 2] == "tool" else number
        if role == "assistant" and number < len(messages):  # the last one may be to be continued
            break
    return None


def parts_in(message: object) -> list[Any]:
    content = fields_of(message).get("content")
    return content if isinstance(content, list) else [{"text": content}] if content else []


def _with_text_only(message: Message, number: int, is_asked: bool) -> Message:
    fields = fields_of(message)
    listed = [{"type": kind} for key, kind in _LISTS.items() if fields.get(key)]
    if not (listed or isinstance(fields.get("content"), list)):
        return message
    texts = [_text_part(part, number, is_asked) for part in [*parts_in(message), *listed]]
    return {k: v for k, v in message.items() if k not in _LISTS} | {"content": texts}


def _text_part(part: Any, number: int, is_asked: bool) -> Any:
    if (kind := str(fields_of(part).get("type", "text"))[:40]) == "text":
        return part
    if is_asked:
        field = str(part["field"]) if "field" in part else None
        where = f"{field} is" if field else f"Message {number} has"
        hint = _HOW_TO_SEE if "image" in kind else ""
        message = f"{where} a part of type {kind!r}. Only text can be read.{hint}"
        raise OutriderError(message, field=field)
    name = kind.removeprefix("input_").removesuffix("_url").replace("_", " ")
    return {"text": f"[The {name} here was left out, as this model reads only text.]"}

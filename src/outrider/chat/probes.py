"""Finding out what a template loses of a chat, by rendering one of the same shape."""

import itertools
import re
from collections.abc import Sequence

from outrider.chat.replies.dialect import PROBE_TOOL
from outrider.chat.template import ChatTemplate, Message

# Each message's role. An assistant's may also be "empty", "call", "calls" or "text+call".
Shape = tuple[str, ...]

_TEXT = re.compile(r"a_text_\d+_")


def _refuse_unless_for_order(reason: str) -> str:
    if "must alternate" not in reason:
        raise ValueError(reason)
    return ""


# The variables with which a template no longer insists that the user and the assistant take turns.
ANY_ORDER = {"raise_exception": _refuse_unless_for_order}


def shape_of(chat: Sequence[Message]) -> Shape:
    def name(message: Message) -> str:
        if not (calls := message.get("tool_calls")):
            return str(message["role"])
        return ("text+" if message.get("content") else "") + ("calls" if calls[1:] else "call")

    return tuple(map(name, chat))


def loses(
    template: ChatTemplate, shape: Shape, with_tools: bool, id: str | None, any_order: bool
) -> bool:
    """Tell whether the template refuses such a chat, or drops a text, a call, a result or a tool.

    `id` is that of each call and result. With `any_order`, it is rendered with `ANY_ORDER`.
    """
    texts = (f"a_text_{number}_" for number in itertools.count())
    chat: list[Message] = []
    for name in shape:
        if (kind := name.removeprefix("text+")) in ("call", "calls"):
            functions = [
                {"name": "a_probe", "arguments": {"a_key": next(texts)}}
                for _ in range(2 if kind == "calls" else 1)
            ]
            named = {"id": id} if id else {}
            calls = [{**named, "type": "function", "function": each} for each in functions]
            content = "" if kind == name else next(texts)
            chat.append({"role": "assistant", "content": content, "tool_calls": calls})
        elif name == "empty":
            chat.append({"role": "assistant", "content": ""})
        else:
            result = {"tool_call_id": id} if name == "tool" else {}
            chat.append({"role": name, "content": next(texts), **result})
    variables = {"tools": [PROBE_TOOL] if with_tools else None, **(ANY_ORDER if any_order else {})}
    text = template.attempt(chat, **variables)
    lacks_tools = with_tools and "a_probe" not in text
    return lacks_tools or not set(_TEXT.findall(text)) >= set(_TEXT.findall(str(chat)))

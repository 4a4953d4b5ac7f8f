"""Writing tools, calls and results into the messages, where a template leaves them out."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from outrider.chat.markers import as_marker
from outrider.chat.replies.forms import GEMMA, ID, JSON, KEY, NAME, Bracketed, CallForm, Tagged
from outrider.chat.replies.tools import Tool
from outrider.chat.replies.varying import usual
from outrider.chat.template import Message

_RESULT = f"{as_marker('<tool_response>')}\n%s\n{as_marker('</tool_response>')}"
_EXPLAINED = "The function returned:\n%s"
_WHAT_NOW = "\n\nIf that is enough, tell me the answer in a sentence."
_INSTRUCTIONS = f"""You can call functions. These are the tools:
{as_marker("<tools>")}%s{as_marker("</tools>")}

To call any, reply with %s in exactly this form, and nothing else:
%s
If no function is needed, answer in words."""
_EXAMPLE = {"name": "a function's name", "arguments": {"a parameter": "its value"}}


def with_tools(messages: Sequence[Message], tools: Sequence[Tool], form: CallForm) -> list[Message]:
    """Describe the tools in the system message."""
    example = written(form, [_EXAMPLE])
    for marker in filter(None, (form.trigger, usual(form.closing or form.tail).lstrip("]}\n"))):
        example = example.replace(marker, as_marker(marker))
    listed = json.dumps(tools, ensure_ascii=False)
    text, rest = _INSTRUCTIONS % (listed, "a list" if form.lead else "a call", example), [*messages]
    if rest[0]["role"] == "system":
        text = f"{rest.pop(0)['content']}\n\n{text}"
    return [{"role": "system", "content": text}, *rest]


def with_calls_as_text(messages: Sequence[Message], form: CallForm) -> list[Message]:
    plain: list[Message] = []
    for message in map(dict, messages):
        if calls := message.pop("tool_calls", None):
            functions = [{**call, **call["function"]} for call in calls]
            message["content"] = message.get("content", "") + written(form, functions)
        plain.append(message)
    return plain


def with_results_as_text(messages: Sequence[Message], explained: bool) -> list[Message]:
    """Give each run of results to the model as one message of the user's."""
    plain: list[Message] = []
    each, after = (_EXPLAINED, _WHAT_NOW) if explained else (_RESULT, "")
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        text = "\n".join(each % message.get("content") for message in run) if is_result else ""
        plain += [{"role": "user", "content": text + after}] if is_result else run
    return plain


def written(form: CallForm, calls: Sequence[Mapping[str, Any]]) -> str:
    """Write calls as the model would. Each has a "name", its "arguments" and maybe an "id"."""

    def filled(text: str, call: Mapping[str, Any]) -> str:
        return usual(text).replace(ID, str(call.get("id", "call00000"))).replace(NAME, call["name"])

    each = (
        filled(form.head, call)
        + _object(form.arguments, call["arguments"])
        + filled(form.tail, call)
        for call in calls
    )
    between = form.trigger if form.between is None else form.between
    return form.trigger + usual(form.lead) + between.join(each) + form.closing


def _object(form: Bracketed | Tagged, values: Any) -> str:
    if form == JSON or not isinstance(values, Mapping):
        return json.dumps(values, ensure_ascii=False, default=str)
    if isinstance(form, Tagged):
        pairs = (
            form.start.replace(KEY, key) + written_value(form, each) for key, each in values.items()
        )
        return "".join(pair + form.end for pair in pairs)
    pairs = (
        (key if re.fullmatch(form.bare_key, key) else written_value(form, key))
        + form.assign
        + written_value(form, value)
        for key, value in values.items()
    )
    return form.brackets[0] + form.comma.join(pairs) + form.brackets[1]


def written_value(form: Bracketed | Tagged, value: Any) -> str:
    if isinstance(value, str) and isinstance(form, Tagged):
        return value
    if form == GEMMA:
        match value:
            case str():
                return GEMMA.quote + value + GEMMA.quote
            case list():
                return f"[{GEMMA.comma.join(written_value(form, item) for item in value)}]"
            case dict():
                return _object(form, value)
    return json.dumps(value, ensure_ascii=False, default=str)

"""The items of a conversation in the Responses API, and the chat that they make."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ConfigDict, model_validator

from outrider.server.apis import fields as f
from outrider.server.apis.builtin_tools import OPENAIS
from outrider.server.apis.content import Content, as_line, parts_of, text_part
from outrider.server.apis.toolbox import INPUT, Tool, function_name
from outrider.server.bodies import validated
from outrider.server.errors import Json

_CALLS = ("function_call", "custom_tool_call", *(f"{name}_call" for name in OPENAIS))
_RESULTS = (*(f"{call}_output" for call in _CALLS), "tool_search_output")
_WITHOUT_TEXT = ("additional_tools", "configuration_update", "item_reference", "mcp_list_tools")
_RECORDS = ("_call", "_output", "_request", "_response", "_reminder", "compaction")  # endings
_NEEDED = {"message": "role", "function_call": "name", "custom_tool_call": "name"}
_NEEDED |= {"additional_tools": "tools", "item_reference": "id"}


class Item(f.Open):
    model_config = ConfigDict(extra="allow")

    type: str = ""
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: Any = ""  # its form depends on the tool
    tools: Any = None  # likewise
    reasoning: f.Reasoning = f.Reasoning()

    @model_validator(mode="after")
    def _is_whole(self) -> "Item":
        self.type = self.type or ("item_reference" if self.id and not self.role else "message")
        if (needed := _NEEDED.get(self.type)) and getattr(self, needed) in ("", None):
            raise ValueError(f"{needed} is required")
        return self

    @property
    def is_known(self) -> bool:
        known = ("message", "reasoning", *_WITHOUT_TEXT)
        return self.type in known or self.type.endswith(_RECORDS)


class WithTools(f.Open):
    tools: f.Items[Tool] = []


class WithOutput(f.Open):
    output: Content = ""


def chat_of(items: Sequence[tuple[Item, str]]) -> list[Json]:
    """Each item comes with its field. One answer's reasoning, text and calls make one message."""
    chat: list[Json] = []
    for item, field in items:
        if item.type in _RESULTS:
            answered = item.call_id or item.id
            chat.append({"role": "tool", "tool_call_id": answered, "content": _result(item, field)})
        elif item.type in _CALLS:
            _answer(chat).setdefault("tool_calls", []).append(_call(item))
        elif item.type == "reasoning":
            parts = parts_of(item.content or item.summary, f"{field}.content")
            answer, text = _answer(chat), "\n".join(part.get("text", "") for part in parts)
            if texts := [each for each in (answer.get("reasoning_content"), text) if each]:
                answer["reasoning_content"] = "\n".join(texts)
        elif item.type not in _WITHOUT_TEXT:
            _add_message(chat, item, field)
    return chat


def added_tools(item: Item, field: str) -> list[Tool]:
    if item.type not in ("additional_tools", "tool_search_output"):
        return []
    return validated(WithTools, {"tools": item.tools}, field).tools


def _answer(chat: list[Json]) -> Json:
    if not chat or chat[-1]["role"] != "assistant":
        chat.append({"role": "assistant", "content": []})
    return chat[-1]


def _add_message(chat: list[Json], item: Item, field: str) -> None:
    """Another item, such as the call of a hosted tool, becomes a line of whoever made it."""
    role, parts = item.role, parts_of(item.content, f"{field}.content")
    if item.type != "message":
        role = "assistant" if item.type.endswith(("_call", "_request")) else "user"
        parts = [text_part(as_line(item.as_given()))]
    is_begun = chat and chat[-1]["role"] == role == "assistant"
    if is_begun and (chat[-1].get("tool_calls") or not chat[-1]["content"]):
        chat[-1]["content"] += parts
    else:
        chat.append({"role": role, "content": parts})


def _call(item: Item) -> Json:
    if (kind := item.type.removesuffix("_call")) in OPENAIS:
        return f.function_call(item.call_id, kind, item.as_given().get(OPENAIS[kind].field))
    arguments = {INPUT: item.input} if item.type == "custom_tool_call" else item.arguments
    return f.function_call(item.call_id, function_name(item.name, item.namespace), arguments)


def _result(item: Item, field: str) -> list[Json]:
    if item.type == "tool_search_output":
        tools = added_tools(item, field)
        names = [function_name(each.name, tool.name) for tool in tools for each in tool.tools]
        names += [tool.name or tool.type for tool in tools if not tool.tools]
        return [text_part(f"These tools can now be called: {', '.join(names) or 'none'}.")]
    if item.type in ("shell_call_output", "apply_patch_call_output"):  # they say how it went
        given = item.as_given()
        outcome = {key: given[key] for key in ("status", "output") if key in given}
        return [text_part(json.dumps(outcome, ensure_ascii=False))]
    return parts_of(validated(WithOutput, {"output": item.output}, field).output, f"{field}.output")

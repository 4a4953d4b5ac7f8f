"""The tools of one request."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from outrider.chat.replies.functions import tool_of
from outrider.errors import OutriderError, about
from outrider.sampling.schemas.parts import Schema

MOST_TOOLS = 256
LONGEST_NAME = 128
NAME_PATTERN = rf"[\w.:-]{{1,{LONGEST_NAME}}}"

Tool = Mapping[str, Any]  # as in OpenAI's chats: {"type": "function", "function": {"name": ...}}
AnyTool = Tool | Callable[..., object]  # or a plain function
ToolChoice = str | AnyTool  # "auto", "none", "required", the one to call, or allowed ones


class Function(NamedTuple):
    name: str
    schema: Schema  # of its arguments
    strict: bool


@dataclass(frozen=True)
class Tools:
    offered: Sequence[Tool]  # which the model is told of
    callable: Mapping[str, Function]
    required: bool
    several: bool
    forbidden: bool  # there are tools, but none may be called

    @classmethod
    @about("tools")
    def checked(cls, given: Sequence[AnyTool], choice: ToolChoice, parallel: bool) -> Self:
        if not isinstance(given, list | tuple) or len(given) > MOST_TOOLS:
            raise OutriderError(f"tools must be a list of at most {MOST_TOOLS}.")
        tools = [tool_of(tool) if callable(tool) else tool for tool in given]
        if re.search(r"[\ud800-\udfff]", _as_text(tools)):
            raise OutriderError("tools has text that is no valid Unicode.")
        functions = {function.name: function for function in map(_function, tools)}
        if len(functions) < len(tools):
            raise OutriderError("tools has two with the same name.")
        match tool_of(choice) if callable(choice) else choice:
            case "none":
                return cls([], {}, False, False, forbidden=bool(tools))
            case "auto":
                return cls(tools, functions, False, parallel, False)
            case "required" if tools:
                return cls(tools, functions, True, parallel, False)
            case {"function": {"name": str(name)}} if name in functions:
                return cls(tools, {name: functions[name]}, True, False, False)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}}:
                with contextlib.suppress(KeyError, TypeError):
                    names = [tool["function"]["name"] for tool in listed]
                    allowed = {name: functions[name] for name in names}
                    if allowed or mode == "auto":
                        return cls(tools, allowed, mode == "required", parallel, not allowed)
        raise OutriderError(
            "tool_choice must be auto or none, or else ask for functions that are in tools.",
            field="tool_choice",
        )


NO_TOOLS = Tools([], {}, required=False, several=False, forbidden=False)


def is_free_text(format: object, tools: Tools) -> bool:
    """Tell whether a reply may be any text, as it is held neither to a format nor to a call."""
    return format is None and not tools.required


def _as_text(tools: Sequence[Tool]) -> str:
    """Return "" if they cannot be written as JSON. `_function` then raises the error."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.dumps(tools, ensure_ascii=False)
    return ""


def _function(tool: Tool) -> Function:
    match tool:
        case {"function": {"name": str(name)} as given} if re.fullmatch(NAME_PATTERN, name):
            try:
                schema = json.loads(json.dumps(given.get("parameters"), allow_nan=False))
            except (TypeError, ValueError, RecursionError):
                schema = False
            if not isinstance(schema, dict | None):
                raise OutriderError(f"tools: the parameters of {name} must be a JSON schema.")
            return Function(name, schema or {"properties": {}}, bool(given.get("strict")))
    raise OutriderError(
        'tools: each must be {"type": "function", "function": {"name": ...}}, with a name of up '
        "to 128 letters, digits and . : _ -"
    )

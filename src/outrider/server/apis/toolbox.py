"""The tools of a request in any API, as the plain functions that a model knows.

A tool in a namespace becomes `namespace__name`. A custom tool, whose input is one text, becomes a
function with the one parameter `input`. A hosted tool, which the server would run, is left out.
"""

import contextlib
import hashlib
import logging
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict
from pydantic_core import from_json

from outrider.chat.replies.tools import LONGEST_NAME, MOST_TOOLS, NAME_PATTERN
from outrider.errors import OutriderError
from outrider.sampling.lark import containing
from outrider.sampling.lark_regex import regex_of
from outrider.sampling.options import LONGEST_FORMAT
from outrider.sampling.schemas.compiling import lark_problem
from outrider.server.apis import fields as f
from outrider.server.apis.builtin_tools import OPENAIS
from outrider.server.errors import ApiError, Json

log = logging.getLogger("outrider.progress")

INPUT = "input"  # the parameter of a custom tool

# No hosted tool has any of these, so a tool that does and has an unknown type is a mistake.
_SCHEMA_FIELDS = {"name", "parameters", "input_schema", "function", "custom", "format"}


class InputFormat(f.Open):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Tool(f.Open):
    """A tool as the Responses API describes it. The other APIs' tools are turned into these."""

    model_config = ConfigDict(extra="allow")

    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputFormat = InputFormat()
    tools: f.Items["Tool"] = []  # of a namespace, or those that a `tool_choice` allows
    namespace: str | None = None  # in a `tool_choice`
    mode: Literal["auto", "required"] = "auto"  # likewise
    execution: str = "server"
    environment: Any = None

    @property
    def is_builtin(self) -> bool:
        """Whether it is one of OpenAI's own tools, and the client runs it."""
        if self.type == "tool_search":
            return self.execution == "client"
        place = self.environment.get("type") if isinstance(self.environment, dict) else "local"
        return self.type in OPENAIS and place == "local"

    @property
    def is_hosted(self) -> bool:
        return not (self.type in ("function", "custom", "namespace") or self.is_builtin)


class Origin(NamedTuple):
    """What the client knows one of the model's functions as."""

    type: str
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    whole = f"{namespace.rstrip('_')}__{name}" if namespace else name
    if len(whole) <= LONGEST_NAME or not namespace:
        return whole
    digest = hashlib.sha256(ascii(whole).encode()).hexdigest()[:8]
    return f"{digest}_{whole[len(digest) + 1 - LONGEST_NAME :]}"


class Toolbox:
    def __init__(self) -> None:
        self.origins: dict[str, Origin] = {}  # by the function's name
        self._functions: dict[str, Json] = {}
        self._hosted: dict[str, None] = {}  # their types

    def add_all(self, tools: Sequence[Tool], field: str) -> None:
        """A tool takes the place of one with its name from an earlier list."""
        before = set[str]()
        for number, tool in enumerate(tools):
            for each, where, namespace in _flattened(tool, f"{field}[{number}]"):
                if (name := self._add(each, where, namespace)) in before:
                    raise ApiError(f"{where} is a second tool named {name}.", f"{where}.name")
                before.update(filter(None, [name]))

    def request_fields(self, choice: str | Tool) -> Json:
        """Return `tools` and `tool_choice` for a `Request`."""
        fields = {"tools": list(self._functions.values()), "tool_choice": self._choice(choice)}
        if self._hosted:
            log.info("Hosted tools are left out: %s.", ", ".join(list(self._hosted)[:8]))
        return fields

    def _add(self, tool: Tool, field: str, namespace: str | None) -> str | None:
        if tool.is_hosted:
            if not tool.type or (
                tool.type not in OPENAIS and _SCHEMA_FIELDS & tool.model_fields_set
            ):
                message = f"{field}.type is {tool.type[:40]!r}, which is no type of tool."
                raise ApiError(message, f"{field}.type")
            self._hosted[ascii(tool.type[:40])] = None
            return None
        own_name = tool.type if tool.is_builtin else _checked_name(tool, field)
        name = function_name(own_name, namespace)
        if name not in self._functions and len(self._functions) == MOST_TOOLS:
            message = (
                f"There are more than the limit of {MOST_TOOLS} tools, with those in namespaces."
            )
            raise ApiError(message, field)
        description, schema = tool.description, tool.parameters
        if tool.type == "custom":
            description, schema = _as_function(tool, f"{field}.format")
        elif tool.is_builtin:
            builtin = OPENAIS[tool.type]
            description, schema = description or builtin.description, schema or builtin.parameters
        given = {"description": description, "parameters": schema, "strict": tool.strict or None}
        function = {"name": name} | {k: v for k, v in given.items() if v is not None}
        self._functions[name] = {"type": "function", "function": function}
        self.origins[name] = Origin(tool.type, own_name, namespace)
        return name

    def _choice(self, choice: str | Tool) -> str | Json:
        if isinstance(choice, str):
            if choice == "required" and self._hosted and not self._functions:
                raise _hosted_demanded()
            return choice
        mode, chosen = "required", [choice]
        if choice.type == "allowed_tools":
            if "tools" not in choice.model_fields_set:
                raise ApiError("tool_choice.tools is required.", "tool_choice.tools")
            mode, chosen = choice.mode, choice.tools
        names = [name for tool in chosen for name in self._named(tool)]
        if mode == "required" and chosen and not names:
            raise _hosted_demanded()
        listed = [{"function": {"name": name}} for name in names]
        if choice.type != "allowed_tools" and len(listed) == 1:
            return listed[0]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}

    def _named(self, chosen: Tool) -> list[str]:
        """Return the functions that an entry of `tool_choice` means. A hosted tool means none."""
        origins = self.origins.items()
        if chosen.type == "namespace":
            names = [name for name, origin in origins if origin.namespace == chosen.name]
        elif chosen.type not in ("function", "custom"):
            return [name for name, origin in origins if origin.type == chosen.type]
        elif (exact := function_name(chosen.name, chosen.namespace)) in self.origins:
            names = [exact]
        else:
            names = [
                n for n, origin in origins if origin.name == chosen.name and not chosen.namespace
            ]
        if not names:
            message = f"tool_choice names {chosen.name[:LONGEST_NAME]!r}, which is not in tools."
            raise ApiError(message, "tool_choice")
        return names


class CustomInput:
    """Takes a custom tool's input out of its function's arguments, as those are written."""

    def __init__(self) -> None:
        self.text = self._arguments = ""

    def add(self, arguments: str) -> str:
        self._arguments, length = self._arguments + arguments, len(self.text)
        with contextlib.suppress(ValueError):  # it ends inside an escape
            parsed = from_json(self._arguments, allow_partial="trailing-strings")
            self.text = max(self.text, str(parsed.get(INPUT, "")), key=len)
        return self.text[length:]


def _flattened(tool: Tool, field: str) -> list[tuple[Tool, str, str | None]]:
    """Return a tool, or those in a namespace, each with its field and its namespace."""
    if tool.type != "namespace":
        return [(tool, field, None)]
    if "tools" not in tool.model_fields_set:
        raise ApiError(f"{field}.tools is required.", f"{field}.tools")
    namespace, inside = _checked_name(tool, field), list(tool.tools)
    for number, each in enumerate(inside):
        if each.type not in ("function", "custom"):
            where = f"{field}.tools[{number}].type"
            raise ApiError(f"{where} must be function or custom.", where)
    if tool.description and inside:  # said once, as it may be a server's whole manual
        described = f"About all {namespace} tools: {tool.description}"
        both = "\n\n".join(filter(None, (inside[0].description, described)))
        inside[0] = inside[0].model_copy(update={"description": both})
    return [(each, f"{field}.tools[{n}]", namespace) for n, each in enumerate(inside)]


def _checked_name(tool: Tool, field: str) -> str:
    if not re.fullmatch(NAME_PATTERN, tool.name):
        message = f"{field}.name must be 1 to {LONGEST_NAME} letters, digits and . : _ -"
        raise ApiError(message, f"{field}.name")
    return tool.name


def _as_function(custom: Tool, field: str) -> tuple[str | None, Json]:
    """Return a description and parameters. The model reads a grammar, and is held to it."""
    description, format = custom.description, custom.format
    text = {"type": "string", "description": "The tool's whole input, as plain text"}
    if format.type == "grammar":
        text |= {"pattern": f"^(?:{found})$"} if (found := _pattern(custom, field)) else {}
        if format.syntax == "lark":
            rule = f"Its input follows this Lark grammar:\n{format.definition}"
            description = "\n\n".join(filter(None, (description, rule)))
    return description, {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}


def _pattern(custom: Tool, field: str) -> str | None:
    definition, field = custom.format.definition, f"{field}.definition"
    if not 0 < len(definition) <= LONGEST_FORMAT:
        raise ApiError(f"{field} must have 1 to {LONGEST_FORMAT:,} characters.", field)
    if definition.encode(errors="replace").decode() != definition:
        raise ApiError(f"{field} is no valid Unicode.", field)
    if custom.format.syntax == "regex":
        if not containing(definition):
            raise ApiError(f"{field} is no regular expression that a grammar can hold.", field)
        return (
            definition.removeprefix("^") if definition.endswith(r"\$") else definition.strip("^$")
        )
    if problem := lark_problem(definition):
        raise ApiError(f"{field} is no Lark grammar: {problem}.", field)
    try:
        return regex_of(definition)
    except OutriderError as error:
        log.warning("The grammar of %s is shown but not enforced, as %s.", custom.name, error)
        return None


def _hosted_demanded() -> ApiError:
    message = (
        "tool_choice demands a tool that is hosted or not in tools. This server runs no tools."
    )
    return ApiError(message, "tool_choice")

"""A plain Python function as a tool: its name, its docstring, and a schema from its annotations."""

import inspect
from collections.abc import Callable
from typing import Any, cast

from outrider.errors import OutriderError, first_line
from outrider.sampling.options import without_further_keys

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def tool_of(function: Callable[..., object]) -> dict[str, Any]:
    """Return the tool in the form of OpenAI's chats."""
    from pydantic import TypeAdapter  # slow to import

    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise OutriderError(f"tools: {function!r} has no name. Define it with def.")
    try:
        if any(p.kind not in _BY_NAME for p in inspect.signature(function).parameters.values()):
            raise TypeError("a model passes every argument by its own name")
        schema = without_further_keys(TypeAdapter(cast(Any, function)).json_schema())
    except Exception as error:  # annotations are evaluated here, and may raise anything
        raise OutriderError(f"tools: {name} cannot be a tool: {first_line(error)}.") from error
    for parameter in schema["properties"].values():
        parameter.pop("title", None)  # it repeats the name, and would cost tokens in every prompt
    described = {"description": text} if (text := inspect.getdoc(function)) else {}
    return {"type": "function", "function": {"name": name, **described, "parameters": schema}}

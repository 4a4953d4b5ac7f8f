"""How a model is told of tools, and how it writes a call."""

import enum
import json
from collections.abc import Sequence
from typing import Any

from outrider.chat.markers import as_marker
from outrider.engine.engine import Engine
from outrider.errors import OutriderError
from outrider.sampling.schemas import for_llguidance
from outrider.server.fields import Function

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_OPEN, _CLOSE = as_marker(OPEN), as_marker(CLOSE)
_RESPONSE = f"{as_marker('<tool_response>')}\n%s\n{as_marker('</tool_response>')}"
_INSTRUCTIONS = f"""You can call functions. These are the tools:
{as_marker("<tools>")}%s{as_marker("</tools>")}

To call any, reply with a list in exactly this form, and nothing else:
{_OPEN}[{{"name": "a function's name", "arguments": {{"a parameter": "its value"}}}}]{_CLOSE}
If no function is needed, answer in words."""


class CallForm(enum.Enum):
    HERMES = enum.auto()  # Qwen's too: each call is an object between tags
    LLAMA3 = enum.auto()  # the whole answer is one object, with "parameters"
    SMOLLM2 = enum.auto()  # a list between tags; we teach it to any other model


def call_form(engine: Engine) -> CallForm:
    tool = {
        "name": "a_probe",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    }
    try:
        variables = {"tools": [{"type": "function", "function": tool}]}
        text = engine.render([{"role": "user", "content": "Hi"}], variables)
    except OutriderError:
        text = ""
    if "a_probe" in text and OPEN in text and "<function=" not in text:
        return CallForm.HERMES
    return (
        CallForm.LLAMA3
        if "a_probe" in text and '{"name": function name' in text
        else CallForm.SMOLLM2
    )


def written_out(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Put tools, calls and results into the text, for a template that knows none of them."""
    plain: list[dict[str, Any]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = _RESPONSE % message["content"]
            earlier = plain.pop()["content"] + "\n" if before.get("role") == "tool" else ""
            plain.append({"role": "user", "content": earlier + result})
        elif calls := [call["function"] for call in message.get("tool_calls", ())]:
            text = f"{message['content']}{OPEN}{json.dumps(calls, ensure_ascii=False)}{CLOSE}"
            plain.append({"role": message["role"], "content": text})
        else:
            plain.append(message)
    if tools:
        own = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
        listed = json.dumps(tools, ensure_ascii=False)
        plain.insert(0, {"role": "system", "content": own + _INSTRUCTIONS % listed})
    return plain


def call_grammar(
    form: CallForm,
    functions: Sequence[Function],
    required: bool,
    several: bool,
    answer: dict[str, Any] | None,
) -> str:
    """Write a Lark grammar for calls. If none is required, `answer` is the schema of the rest."""
    key, rules = "parameters" if form is CallForm.LLAMA3 else "arguments", []
    for n, function in enumerate(functions):
        head = json.dumps(f'{{"name": {json.dumps(function.name)}, "{key}": ')
        empty = {"properties": {}, "additionalProperties": False}
        schema = for_llguidance(
            {"type": "object", **(function.parameters or empty)}, function.strict
        )
        rules += [f'call{n}: {head} arguments{n} "}}"', f"arguments{n}: %json {json.dumps(schema)}"]
    rules.append("call: " + " | ".join(f"call{n}" for n in range(len(functions))))
    if form is CallForm.LLAMA3:
        calls, words = "call", r"/[^{\s](?s:.*)/"
    else:
        inside = {
            CallForm.HERMES: rf'"\n" call "\n{CLOSE}"'
            + rf' ("\n{OPEN}\n" call "\n{CLOSE}")*' * several,
            CallForm.SMOLLM2: '"[" call' + ' (", " call)*' * several + f' "]{CLOSE}"',
        }
        rules += [f"inside: {inside[form]}", "TEXT: /(?s:.*)/", f'lead[lazy]: TEXT "{OPEN}"']
        calls, words = f'"{OPEN}" inside', "TEXT | lead inside"
    if answer is not None:
        rules.append(f"answer: %json {json.dumps(answer)}")
        start = calls if required else f"{calls} | answer"
    else:
        start = calls if required else words if form is not CallForm.LLAMA3 else f"call | {words}"
    return "\n".join([f"start: {start}", *rules])

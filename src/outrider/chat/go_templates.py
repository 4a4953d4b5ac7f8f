"""Translating one of Ollama's chat templates from Go's syntax to Jinja's.

The result writes the prompt that Ollama would. Whatever has no exact translation is refused.
"""

import json
import re
from collections.abc import Callable

from outrider.errors import OutriderError

_STRING = r'"(?:[^"\\]|\\.)*"|`[^`]*`'
_ACTION = re.compile(
    rf"\{{\{{(-\s)?\s*(/\*.*?\*/|(?:{_STRING}|[^\"`])*?)\s*?(\s-)?\}}\}}", re.DOTALL
)
_WORD = re.compile(rf"\s*({_STRING}|\)[.\w]*|[(|]|[^\s()|,=:\"`]+)", re.DOTALL)
_DECLARATION = re.compile(r"(\$\w+)\s*(?:,\s*(\$\w+)\s*)?(:?=)(.*)", re.DOTALL)
_BLANKS = " \t\r\n"
_ROOT_FIELDS = ("Messages", "System", "Prompt", "Response", "Suffix", "Tools", "Think")
_FIELDS = {name: name for name in (*_ROOT_FIELDS, "IsThinkSet", "ThinkLevel")}
_FIELDS |= {"Thinking": "reasoning_content", "ToolCalls": "tool_calls", "ToolName": "name"}
_FIELDS |= {"ToolCallID": "tool_call_id", "ID": "id", "Images": "images"}
_FIELDS |= {
    name: name.lower()
    for name in (
        *("Role", "Content", "Type", "Function", "Name", "Arguments", "Description"),
        *("Parameters", "Properties", "Required", "Enum", "Items"),
    )
}
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
_CONSTANTS["currentDate"] = 'strftime_now("%Y-%m-%d")'
_AS_JSON = '|tojson(separators=(",", ":"))'


def _printf(form: str, *values: str) -> str:
    if not form.startswith('"') or not form.count("%") == form.count("%s") == len(values):
        raise OutriderError("it uses printf with more than %s")
    return f"{form}|format({', '.join(values)})"


_FUNCTIONS: dict[str, Callable[..., str]] = {
    "and": lambda *values: " and ".join(values),
    "or": lambda *values: " or ".join(values),
    "eq": lambda value, *others: f"{value} in [{', '.join(others)}]",
    "printf": _printf,
    "slice": lambda *given: "{}[{}:{}]".format(*given, "", ""),
    "index": lambda value, *keys: value + "".join(f"[{key}]" for key in keys),
}
_FORMULAS = {"ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}", "gt": "{} > {}", "ge": "{} >= {}"}
_FORMULAS |= {"not": "not {}", "len": "({} or [])|length", "json": "{}" + _AS_JSON}
_FUNCTIONS |= {name: formula.format for name, formula in _FORMULAS.items()}

# Ollama joins neighbouring messages of one role, and gives all system messages as .System too.
_OPENING = """
{%- set chat = namespace(messages=[], system=[]) %}
{%- for message in messages %}
{%- if message.role == "system" %}{% set chat.system = chat.system + [message.content] %}{% endif %}
{%- if chat.messages and chat.messages[-1].role == message.role != "tool" %}
{%- set joined = chat.messages[-1].content ~ "\\n\\n" ~ message.content %}
{%- set chat.messages = chat.messages[:-1] + [dict(chat.messages[-1], content=joined)] %}
{%- else %}{% set chat.messages = chat.messages + [dict(message, content=message.content or "")] %}
{%- endif %}
{%- endfor %}
{%- set request = {"Tools": tools or [], "Think": enable_thinking|default(true), "IsThinkSet": true,
  "ThinkLevel": reasoning_effort|default(""), "Prompt": "", "Response": "", "Suffix": ""} %}
{%- macro shown(value) %}
{%- if value is string %}{{ value }}{% elif value is defined %}{{ value AS_JSON }}{% endif %}
{%- endmacro %}
{%- macro body(root) %}{% set variables = namespace() %}""".replace("AS_JSON", _AS_JSON)
_WHOLE_CHAT = """{%- endmacro %}
{{- body(dict(request, Messages=chat.messages, System=chat.system|join("\\n\\n"))) }}"""
# An older template writes one exchange. The last one is cut off after its response.
_EACH_EXCHANGE = """{%- endmacro %}
{%- set turn = namespace(system="", user="", assistant="") %}
{%- for message in chat.messages if message.role != "tool" %}
{%- if turn.assistant and message.role != "assistant" or turn.user and message.role == "system" %}
{{- body(dict(request, System=turn.system, Prompt=turn.user, Response=turn.assistant)) }}
{%- set turn.system = "" %}{% set turn.user = "" %}{% set turn.assistant = "" %}
{%- endif %}
{%- if message.role == "system" %}{% set turn.system = message.content %}
{%- elif message.role == "user" %}{% set turn.user = message.content %}
{%- else %}{% set turn.assistant = message.content %}{% endif %}
{%- endfor %}
{%- set last = dict(request, System=turn.system, Prompt=turn.user, Response=turn.assistant) %}
{{- body(dict(last, end="\\x00\\x01")).partition("\\x00\\x01")[0] }}"""


def as_jinja(source: str) -> str:
    code = " ".join(each[2] for each in _ACTION.finditer(source) if not each[2].startswith("/*"))
    if ".Messages" in code:
        return _OPENING + _Translator().translate(source) + _WHOLE_CHAT
    source += "" if ".Response" in code else "{{ .Response }}"
    return _OPENING + _Translator().translate(source) + _EACH_EXCHANGE


def literal(value: object) -> str:
    """Write a value as Jinja reads it."""
    return json.dumps(value, ensure_ascii=False)


class _Translator:
    def __init__(self) -> None:
        # For each open block: the tag that ends it, and what `.` and the variables stand for.
        self._blocks: list[tuple[str, dict[str, str]]] = [("", {".": "root", "$": "root"})]
        self._count = 0  # of the variables, so that each gets a name of its own
        self._cut = ""  # ends the last exchange, if the block that writes .Response is skipped

    def translate(self, source: str) -> str:
        written, end, trims = [], 0, False
        for action in _ACTION.finditer(source):
            text = source[end : action.start()]
            text = text.lstrip(_BLANKS) if trims else text
            written += [_text(text.rstrip(_BLANKS) if action[1] else text), self._action(action[2])]
            end, trims = action.end(), bool(action[3])
        if len(self._blocks) > 1:
            raise OutriderError("a block has no end")
        return "".join([*written, _text(source[end:].lstrip(_BLANKS) if trims else source[end:])])

    def _action(self, action: str) -> str:
        keyword, rest = [*action.split(None, 1), "", ""][:2]
        if action.startswith("/*"):
            return ""
        if keyword in ("else", "end") and len(self._blocks) == 1:
            raise OutriderError(f"{keyword} belongs to no block")
        match keyword, rest.split(None, 1):
            case "if" | "with", _:
                assignment, value = self._block("endif", rest)
                self._scope["."] = value if keyword == "with" else self._scope["."]
                return f"{assignment}{{% if {value} %}}"
            case "range", _:
                return self._range(rest)
            case "else", ["if", condition]:
                self._scope["."] = self._blocks[-2][1]["."]
                return f"{{% elif {self._value(condition)} %}}"
            case "else", []:
                self._scope["."] = self._blocks[-2][1]["."]
                return "{% else %}" + self._cut
            case "end", []:
                return f"{{% {self._blocks.pop()[0]} %}}{self._cut}"
            case "break" | "continue", []:
                return f"{{% {keyword} %}}"
        if declared := _DECLARATION.fullmatch(action):
            return self._assign(declared[1], self._value(declared[4]), declared[3] == ":=")
        ending = "{{ root.end }}" if action.endswith(".Response") else ""
        self._cut = self._cut or ending
        return f"{{{{ shown({self._value(action)}) }}}}{ending}"

    @property
    def _scope(self) -> dict[str, str]:
        return self._blocks[-1][1]

    def _block(self, ending: str, condition: str) -> tuple[str, str]:
        """Open a block. Return the assignment that its condition may make, and its value."""
        declared = _DECLARATION.fullmatch(condition)
        value = self._value(declared[4] if declared else condition)
        self._blocks.append((ending, dict(self._scope)))
        return self._assign(declared[1], value, True) if declared else "", value

    def _range(self, header: str) -> str:
        declared = _DECLARATION.fullmatch(header)
        items = self._value(declared[4] if declared else header)
        self._blocks.append(("endfor", dict(self._scope)))
        item, is_map = f"item{len(self._blocks)}", f"{items} is mapping"
        self._scope["."] = f"({item}[1] if {is_map} else {item})"
        values = [f"({item}[0] if {is_map} else loop.index0)", self._scope["."]]
        names = [name for name in declared.groups()[:2] if name] if declared else []
        assignments = map(self._assign, reversed(names), reversed(values), [True, True])
        loop = f"{{% for {item} in ({items}|dictsort(true) if {is_map} else {items} or []) %}}"
        return loop + "".join(assignments)

    def _assign(self, name: str, value: str, is_new: bool) -> str:
        if is_new:
            self._count += 1
            self._scope[name] = f"variables.v{self._count}"
        return f"{{% set {self._operand(name)} = {value} %}}"

    def _value(self, text: str) -> str:
        words = _WORD.findall(text)
        if not words or _WORD.sub("", text).strip():
            raise OutriderError(f"{text[:40]!r} is not understood")
        value = self._pipeline(words)
        if words:
            raise OutriderError(f"{text[:40]!r} is not understood")
        return value

    def _pipeline(self, words: list[str]) -> str:
        """Take words off the list, up to a closing bracket. A result is piped in last."""
        value = self._command(words, [])
        while words[:1] == ["|"]:
            del words[0]
            value = self._command(words, [value])
        return value

    def _command(self, words: list[str], piped: list[str]) -> str:
        name = words.pop(0) if words and words[0] in _FUNCTIONS else None
        operands = []
        while words and not words[0].startswith(("|", ")")):
            if (word := words.pop(0)) != "(":
                operands.append(self._operand(word))
                continue
            inner = self._pipeline(words)
            if not words:
                raise OutriderError("a bracket is not closed")
            operands.append(inner + _fields(words.pop(0)[1:]))  # as in (index .Messages 0).Role
        try:
            (only,) = [_FUNCTIONS[name](*operands, *piped)] if name else operands
        except (TypeError, ValueError, IndexError) as error:
            raise OutriderError(f"{name or 'an action'} has the wrong arguments") from error
        return f"({only})"

    def _operand(self, word: str) -> str:
        if word.startswith("`"):
            return literal(word[1:-1])
        if word.startswith('"') or re.fullmatch(r"-?\d+", word):
            return word
        start, dot, fields = word.partition(".")
        if (start or ".") in self._scope:
            return self._scope[start or "."] + _fields(dot + fields)
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        raise OutriderError(f"it uses {word[:40]}")


def _fields(path: str) -> str:
    names = [name for name in path.split(".") if name]
    if unknown := [name for name in names if name not in _FIELDS]:
        raise OutriderError(f"it uses .{unknown[0][:40]}")
    return "".join(f"[{literal(_FIELDS[name])}]" for name in names)


def _text(text: str) -> str:
    return f"{{{{ {literal(text)} }}}}" if text else ""

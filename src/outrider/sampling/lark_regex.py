"""Turning a Lark grammar without recursion into one regular expression.

A custom tool's grammar describes a text that most models write inside a JSON string. llguidance can
hold such a string to a regular expression, but not to a grammar.
"""

import functools
import json
import re

from outrider.errors import OutriderError

_LONGEST = 50_000  # characters; each use of a rule copies it
_INT, _EXPONENT = "[0-9]+", "[eE][+-]?[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_INT}{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_COMMON = {  # what `%import common.NAME` gives
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "INT": _INT, "SIGNED_INT": f"[+-]?{_INT}"},
    **{"DECIMAL": _DECIMAL, "FLOAT": _FLOAT, "SIGNED_FLOAT": f"[+-]?{_FLOAT}"},
    **{"NUMBER": f"{_FLOAT}|{_INT}", "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|{_INT})"},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[a-zA-Z]", "WORD": "[a-zA-Z]+"},
    **{"CNAME": "[_a-zA-Z][_a-zA-Z0-9]*", "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"'},
    **{"WS_INLINE": r"[ \t]+", "WS": r"[ \t\f\r\n]+", "NEWLINE": r"(?:\r?\n)+"},
    **{"CR": r"\r", "LF": r"\n"},
}
_HEAD = re.compile(r"^[ \t]*[?!]?([\w-]+)(?:\.-?\d+)?[ \t]*:|^[ \t]*(%\w+)", re.MULTILINE)
_STRING = r'"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(
    rf"""\s+ | (?://|\#)[^\n]* | ->\s*\w+
    | (?P<low>{_STRING})\.\.(?P<high>{_STRING})
    | (?P<string>{_STRING})(?P<any_case>i\b)?
    | /(?P<regex>(?:[^/\\]|\\.)+)/(?P<flags>[is]*)
    | ~\s*(?P<least>\d+)(?:\s*\.\.\s*(?P<most>\d+))?
    | (?P<name>[a-zA-Z_][\w-]*)
    | (?P<sign>[][()|?*+]|\{{\d*,?\d*\}})
    | (?P<other>.)""",
    re.VERBOSE,
)
_BRACKETS = {"(": "(?:", "[": "(?:", "]": ")?"}


def regex_of(grammar: str) -> str:
    """Return an expression for the rule `start`, or say why there is none."""
    heads = list(_HEAD.finditer(grammar))
    if others := {head[2] for head in heads} - {None, "%import"}:
        raise OutriderError(f"it has {min(others)}")
    ends = [*(head.start() for head in heads[1:]), len(grammar)]
    bodies = {head[1]: grammar[head.end() : end] for head, end in zip(heads, ends, strict=False)}
    begun: set[str] = set()

    @functools.cache
    def rule(name: str) -> str:
        if name not in bodies:
            return f"(?:{_COMMON[name]})"
        if name in begun:
            raise OutriderError(f"its rule {name} is recursive")
        begun.add(name)
        text = ""
        for token in _TOKEN.finditer(bodies[name]):
            text += rule(token["name"]) if token["name"] else _converted(token)
            if len(text) > _LONGEST:
                raise OutriderError("it is too large")
        return f"(?:{text})"

    try:
        return rule("start")
    except (KeyError, ValueError, RecursionError) as error:
        raise OutriderError("it uses more than plain rules") from error


def _converted(token: re.Match[str]) -> str:
    if token["other"]:
        raise ValueError(token["other"])
    if token["low"]:
        return f"[{_escaped(token['low'])}-{_escaped(token['high'])}]"
    if token["string"]:
        return f"(?{token['any_case'] or ''}:{_escaped(token['string'])})"
    if token["regex"]:
        return f"(?{token['flags']}:{token['regex']})"
    if token["least"]:
        return f"{{{token['least']},{token['most'] or token['least']}}}"
    sign = (token["sign"] or "").replace("{,", "{0,")
    return _BRACKETS.get(sign, sign)


def _escaped(quoted: str) -> str:
    """Write each of ASCII's signs by its number, which all dialects of expressions read alike."""
    text = json.loads(quoted)
    return "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in text)

"""Turning a call's arguments into JSON while they are being written.

Each reader returns whether its value was whole. If not, what it has written is no valid JSON.
"""

import ast
import contextlib
import itertools
import json

import regex

from outrider.chat.replies.argument_grammar import fit
from outrider.chat.replies.forms import BETWEEN_COLONS, GEMMA, KEY, PYTHON, Bracketed, Tagged
from outrider.chat.replies.scanner import BLANKS, Reading, Scanner, Write
from outrider.chat.replies.tools import Function
from outrider.sampling.schemas.variants import Variants

_DEEPEST = 64
_QUOTE = rf"""(?P<quote>{regex.escape(GEMMA.quote)}|["'])"""
_VALUE = rf"\s*(?:{_QUOTE}|(?P<bracket>[\[{{(])|(?P<word>[\w.+-]+))"
_KEY = rf"\s*(?:{_QUOTE}|(?P<word>{PYTHON.bare_key})\s*=)"
_GEMMAS_KEY = (
    rf"""\s*(?:(?P<quote>{regex.escape(GEMMA.quote)}|")|"""
    rf"(?P<word>{GEMMA.bare_key}):(?={BETWEEN_COLONS}[,{{}}\[\]<\n]))"
)
_MOST_IN_DOUBT = 6  # arguments of one call, whose readings are all tried
_ESCAPE = r"\\u[0-9a-fA-F]{4}|\\[^u]"
_JSON_ESCAPES = '"\\/bfnrtu'


def read_arguments(
    form: Bracketed | Tagged, function: Function, scanner: Scanner, write: Write
) -> Reading[bool]:
    if isinstance(form, Tagged):
        return (yield from _tagged(form, function, scanner, write))
    if not (yield from scanner.take(r"\s*" + regex.escape(form.brackets[0]))):
        return False
    return (yield from _items(form, scanner, write, keyed=True, depth=0))


def _items(
    form: Bracketed, scanner: Scanner, write: Write, keyed: bool, depth: int
) -> Reading[bool]:
    """Read an object or a list, after its opening bracket."""
    write("{" if keyed else "[")
    is_first = True
    while not (yield from scanner.take(r"\s*,?\s*[\]})]")):
        if not is_first:
            if not (yield from scanner.take(r"\s*,")):
                return False
            write(", ")
        is_first = False
        if keyed and not (yield from _key(form, scanner, write)):
            return False
        if depth > _DEEPEST or not (yield from _value(form, scanner, write, depth)):
            return False
    write("}" if keyed else "]")
    return True


def _key(form: Bracketed, scanner: Scanner, write: Write) -> Reading[bool]:
    if not (found := (yield from scanner.take(_GEMMAS_KEY if form == GEMMA else _KEY))):
        return False
    if found["word"]:
        write(f"{_dumped(found['word'])}: ")
        return True
    if not (yield from _quoted(scanner, write, found["quote"])):
        return False
    write(": ")
    return bool((yield from scanner.take(r"\s*[:=]")))


def _value(form: Bracketed, scanner: Scanner, write: Write, depth: int) -> Reading[bool]:
    if not (found := (yield from scanner.take(_VALUE))):
        return False
    if found["quote"]:
        return (yield from _quoted(scanner, write, found["quote"]))
    if found["bracket"]:
        return (yield from _items(form, scanner, write, found["bracket"] == "{", depth + 1))
    write(_as_json(found["word"]))
    return True


def _quoted(scanner: Scanner, write: Write, quote: str) -> Reading[bool]:
    """Read a string, after its opening quote."""
    stops = regex.escape(quote) + ("" if quote == GEMMA.quote else f"|{_ESCAPE}")
    write('"')
    while found := (yield from scanner.until(stops, lambda text: write(_dumped(text)[1:-1]))):
        if found[0] == quote:
            write('"')
            return True
        if found[0][1] in _JSON_ESCAPES:
            write(found[0])
        else:  # as Python reads it
            write("'" if found[0] == "\\'" else _dumped(found[0])[1:-1])
    return False


def _tagged(form: Tagged, function: Function, scanner: Scanner, write: Write) -> Reading[bool]:
    """Only the tool's schema tells the number 2 from the string "2".

    Where it allows both, the other arguments may decide. So such an argument is written last.
    """
    before, _, after = form.start.partition(KEY)
    start = f"{BLANKS}{_with_optional_line_ends(before)}(?P<key>(?s:.*?)){regex.escape(after)}"
    end, variants = _with_optional_line_ends(form.end.rstrip()), Variants(function.schema)
    written, in_doubt = list[str](), list[tuple[str, str]]()  # members, as JSON

    def begin(member: str) -> None:
        write(f", {member}" if written else member)
        written.append(member)

    def go_on(text: str) -> None:
        write(text)
        written[-1] += text

    write("{")
    while found := (yield from scanner.take(start)):
        key, types = f"{_dumped(found['key'])}: ", variants.types_of_member(found["key"])
        if "null" in types and (yield from scanner.take(f"(?:null|None){end}")):
            begin(f"{key}null")
        elif types - {"null"} == {"string"}:
            begin(f'{key}"')
            if not (yield from scanner.until(end, lambda text: go_on(_dumped(text)[1:-1]))):
                return False
            go_on('"')
        else:
            pieces: list[str] = []
            if not (yield from scanner.until(end, pieces.append)):
                return False
            value, string = _as_json(text := "".join(pieces)), _dumped(text)
            if "string" in types and value != string:
                in_doubt.append((key + value, key + string))
            else:
                begin(key + value)
    for member in _readings_that_fit(function, written, in_doubt):
        begin(member)
    write("}")
    return True


def _readings_that_fit(
    function: Function, sure: list[str], in_doubt: list[tuple[str, str]]
) -> tuple[str, ...]:
    """Pick one of each pair of members, so that the call fits its tool. The first goes first."""
    readings = list(itertools.islice(itertools.product(*in_doubt), 2**_MOST_IN_DOUBT))
    fitting = (each for each in readings if fit(function, f"{{{', '.join([*sure, *each])}}}"))
    return next(fitting, readings[0]) if in_doubt else ()


def _with_optional_line_ends(tag: str) -> str:
    """Any further blanks belong to the value, as the indentation of code does."""
    return r"\n?".join(map(regex.escape, tag.split("\n")))


def _as_json(text: str) -> str:
    """Read a value as JSON or as Python writes it. What is neither is a string."""
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return _dumped(read(text.strip()))
    return _dumped(text)


def _dumped(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)

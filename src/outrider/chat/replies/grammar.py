"""The Lark grammar of a reply: a thought, and then an answer or calls that fit their tools."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from outrider.chat.replies.forms import (
    CALL_FORMS,
    GEMMA,
    JSON,
    KEY,
    NAME,
    PYTHON,
    Bracketed,
    CallForm,
    Tagged,
    Thinking,
)
from outrider.chat.replies.parts import Phase
from outrider.chat.replies.tools import Function, Tools, properties_of
from outrider.errors import OutriderError
from outrider.sampling.schemas import Schema, for_llguidance, problem_with, resolved

_MOST_KEYS = 64  # a rule's parameter has a bit for each
_DEEPEST = 4  # levels of Gemma's values that are held to their schema
_SHARED_BY_PARTS = ("$defs", "definitions", "x-guidance")
_BLANKS = r"/\s{0,8}/"
_SINGLE_QUOTED = r"/'([^'\\]|\\[^u])*'/"


def reply_grammar(
    thinking: Thinking | None,
    phase: Phase,
    form: CallForm | None,
    tools: Tools | None,
    answer: Schema | None,
) -> str:
    """`answer` is the schema of an answer that is no call. Without one, that is any text."""
    rules = _Rules()
    channel = thinking.answer if thinking and phase is not Phase.ANSWERING else ""
    is_free = answer is None and not (tools and tools.required) and not channel
    opens_by_head = bool(is_free and form and form.only_at_start)
    calls = (
        _Calls(rules, form, tools).rule(opens_by_head) if form and tools and tools.callable else ""
    )

    def body(text: str) -> str:
        """Return the ways in which the reply goes on. `text` is what it may write freely."""
        if form and tools and tools.forbidden:
            text = rules.add(f"{text} & ~({_with_trigger(form)})", lexeme=True)
        words = text if answer is None else rules.json(answer)
        choices = [] if tools and tools.required else [f"{_literal(channel)} {words}"]
        if form and calls:
            trigger = _literal(form.trigger)
            if is_free:
                trigger = "" if opens_by_head else rules.add(f"{text} {trigger}", lazy=True)
            choices.append(f"{trigger} {calls}")
        return rules.add(" | ".join(choices))

    start = body("TEXT")
    if thinking and phase in (Phase.MAY_THINK, Phase.THINKING):
        opening = r"/\s*/ " * is_free + _literal(thinking.open) if phase is Phase.MAY_THINK else ""
        thought = rules.add(f"{opening} TEXT {_literal(thinking.close)}", lazy=True)
        gap = "" if is_free or channel else r"/\s{1,4}/?"
        start = f"{thought} {gap} {start}"
        if opening:  # a trigger inside the thought must not count
            start += " | " + body(rules.add(f"TEXT & ~({opening} TEXT)", lexeme=True))
    return "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *rules.lines])


def _with_trigger(form: CallForm) -> str:
    """Return the texts that a call may stand in."""
    if form.only_at_start or not form.trigger:
        return f"{_literal(form.trigger + form.head.partition(NAME)[0].partition(':')[0])} TEXT"
    if form != CALL_FORMS["list"]:
        return f"TEXT {_literal(form.trigger)} TEXT"
    # A trigger that we teach takes several tokens, and an answer would be left with the first ones.
    return f"TEXT {_literal(form.trigger[:-2])} TEXT | {_literal(form.trigger[0])} TEXT"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(_literal, texts))})"


class _Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, bool, bool], str] = {}

    def add(self, body: str, lazy: bool = False, lexeme: bool = False) -> str:
        """Return the name of a rule with this body. A lazy one ends as soon as it can."""
        if (key := (body, lazy, lexeme)) not in self._names:
            name = self._names[key] = f"{'T' if lexeme else 'r'}{len(self.lines)}"
            self.lines.append(f"{name}{'[lazy]' * lazy}: {body.strip() or json.dumps('')}")
        return self._names[key]

    def recursive(self, name: str, body: str) -> str:
        if (rule := f"{name}: {body}") not in self.lines:
            self.lines.append(rule)
        return name

    def json(self, schema: Schema) -> str:
        return self.add(f"%json {json.dumps(schema)}")

    def in_any_order(self, items: Sequence[str], required: int, comma: str, other: str) -> str:
        """Take each item at most once, and `other` at will. The first `required` must be there."""
        rest = f"rest{len(self.lines)}"
        choices = [
            f"{_literal(comma)} {item} {rest}::set_bit({n}) %if bit_clear({n})"
            for n, item in enumerate(items)
        ]
        choices += [f"{_literal(comma)} {other} {rest}::_"] * bool(other)
        done = f'"" %if is_ones([0:{required}])' if required else '""'
        self.lines.append(f"{rest}::_ : {' | '.join([done, *choices])}")
        firsts = [f"{item} {rest}::{1 << n:#x}" for n, item in enumerate(items)]
        firsts += [f"{other} {rest}::0x0"] * bool(other)
        return self.add(" | ".join(firsts if required else [*firsts, '""']))


class _Calls:
    """Writes the rules for all that follows the trigger."""

    def __init__(self, rules: _Rules, form: CallForm, tools: Tools) -> None:
        self._rules, self._form, self._tools = rules, form, tools

    def rule(self, opens_by_head: bool) -> str:
        """With `opens_by_head`, free text is a call once it has a trigger and a tool's head."""
        form, choices = self._form, []
        for function in map(_enforceable, self._tools.callable.values()):
            heads = (h.replace(NAME, function.name) for h in (form.head, form.other_head) if h)
            head = self._loosely(heads) if opens_by_head else _one_of(heads)
            choices.append(f"{head} {self._arguments(function)} {_literal(form.tail)}")
        call = self._rules.add(" | ".join(choices))
        more = f"({_literal(form.between)} {call})*" if form.between and self._tools.several else ""
        return self._rules.add(f"{_literal(form.lead)} {call} {more} {_literal(form.closing)}")

    def _loosely(self, heads: Iterable[str]) -> str:
        """Allow the blanks that the reader allows, or a call could pass it and not be held."""
        words = ([self._form.trigger, *head.split()] for head in heads)
        spaced = (" ".join(f"{_BLANKS} {_literal(word)}" for word in each) for each in words)
        return f'{self._rules.add(" | ".join(spaced), lazy=True)} " "?'

    def _arguments(self, function: Function) -> str:
        form = self._form.arguments
        if form == JSON:
            return self._rules.json(function.schema)
        return self._object(form, function, function.schema, 0)

    def _object(self, form: Bracketed | Tagged, function: Function, schema: Any, depth: int) -> str:
        properties, listed = properties_of(schema), schema.get("required")
        required = [key for key in properties if isinstance(listed, list) and key in listed]
        keys = list(dict.fromkeys([*required, *properties]))[:_MOST_KEYS]
        before, _, after = form.start.partition(KEY) if isinstance(form, Tagged) else ("", "", "")
        after, comma = (after, "") if isinstance(form, Tagged) else (form.assign, form.comma)
        starts = [before + key + after for key in keys]
        pairs = [
            f"{_literal(start)} {self._value(function, properties[key], depth)}"
            for start, key in zip(starts, keys, strict=True)
        ]
        other, others = "", schema.get("additionalProperties", not keys)
        if others is not False:
            any_start = rf"({_literal(before)} /[\w.\/-]+/ {_literal(after)})"
            start = self._rules.add(any_start + f" & ~{_one_of(starts)}" * bool(keys), lexeme=True)
            other = f"{start} {self._value(function, others, depth)}"
        count = min(len(required), _MOST_KEYS)
        inside = self._rules.in_any_order(pairs, count, comma, other) if pairs else ""
        if other and not pairs:
            inside = f"({other} ({_literal(comma)} {other})*)?"
        opening, closing = ("", "") if isinstance(form, Tagged) else tuple(form.brackets)
        return self._rules.add(f"{_literal(opening)} {inside} {_literal(closing)}")

    def _value(self, function: Function, schema: Any, depth: int) -> str:
        form, types = self._form.arguments, function.types_of(schema)
        schema = found if isinstance(found := resolved(schema, function.schema), dict) else {}
        names = function.listed_strings(schema)
        if form == GEMMA:
            return self._gemmas_value(function, schema, depth + 1)
        if isinstance(form, Tagged) and types & {"string", "any"}:
            if names:
                nothing = ["null", "None"] * ("null" in types)
                return _one_of(name + form.end for name in (*names, *nothing))
            tag = form.end.rstrip()
            text = self._rules.add(f"TEXT {_literal(tag.lstrip())}", lazy=True)
            return f"{text} {_literal(form.end[len(tag) :])}"
        if form == PYTHON and not function.strict and types & {"array", "object", "any"}:
            return self._python_value()
        # Templates and models also write values as Python does.
        choices = [self._json_part(function, schema)]
        choices += ['"True"', '"False"'] * ("boolean" in types) + ['"None"'] * ("null" in types)
        if form == PYTHON and "string" in types:
            choices.append(_one_of(map(repr, names)) if names else _SINGLE_QUOTED)
        return f"({' | '.join(choices)}) {_literal(form.end if isinstance(form, Tagged) else '')}"

    def _python_value(self) -> str:
        """Any literal, as JSON's grammar would forbid the quotes and words inside Python's."""
        scalar = self._rules.json({"type": ["string", "number", "boolean", "null"]})
        pair = 'python ": " python'
        return self._rules.recursive(
            "python",
            f'{scalar} | {_SINGLE_QUOTED} | "True" | "False" | "None" '
            f'| "[" (python (", " python)*)? "]" | "{{" ({pair} (", " {pair})*)? "}}"',
        )

    def _gemmas_value(self, function: Function, schema: Schema, depth: int) -> str:
        rules, quote, types = self._rules, GEMMA.quote, function.types_of(schema)
        string = rules.add(f"{_literal(quote)} TEXT {_literal(quote)}", lazy=True)
        if types == {"string"}:
            names = schema.get("enum")
            return _one_of(quote + name + quote for name in names) if names else string
        if types <= {"integer", "number", "boolean", "null"}:
            return self._json_part(function, schema)
        if types == {"object"} and depth < _DEEPEST:
            return self._object(GEMMA, function, schema, depth)
        if types == {"array"} and depth < _DEEPEST:
            item = rules.add(self._value(function, schema.get("items"), depth))
            return rules.add(f'"[" ({item} ("," {item})*)? "]"')
        scalar = rules.json({"type": ["number", "boolean", "null"]})
        pairs = r'/[\w.-]+/ ":" any ("," /[\w.-]+/ ":" any)*'
        return rules.recursive(
            "any", f'{string} | {scalar} | "[" (any ("," any)*)? "]" | "{{" ({pairs})? "}}"'
        )

    def _json_part(self, function: Function, schema: Schema) -> str:
        shared = {key: function.schema[key] for key in _SHARED_BY_PARTS if key in function.schema}
        own = schema | shared
        return self._rules.json(shared if problem_with(own) else own)


def _enforceable(function: Function) -> Function:
    """Rewrite a tool's schema for llguidance. If that fails, a loose tool takes any object."""
    schema = function.schema | {"type": "object"}
    if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        schema.setdefault("additionalProperties", False)
    try:
        problem = problem_with(schema := for_llguidance(schema, function.strict))
    except OutriderError as error:
        problem = str(error).rstrip(".")
    if problem and function.strict:
        raise OutriderError(f"tools: the schema of {function.name} is not supported: {problem}.")
    return function._replace(schema=for_llguidance({"type": "object"}, True) if problem else schema)

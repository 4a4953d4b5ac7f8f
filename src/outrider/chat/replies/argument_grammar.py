"""The grammar of a call's arguments, in any order and in any form."""

import functools
import json
import logging
from typing import Any

from outrider.chat.replies.forms import (
    BEFORE_COLON,
    BETWEEN_COLONS,
    GEMMA,
    JSON,
    PYTHON,
    Bracketed,
    Tagged,
)
from outrider.chat.replies.keys import KeyForm, key_forms
from outrider.chat.replies.tools import Function
from outrider.chat.replies.writing import written_value
from outrider.sampling.lark import (
    MOST_IN_ANY_ORDER,
    Rules,
    containing,
    literal,
    matches,
    one_of,
    regex,
)
from outrider.sampling.schemas import for_llguidance
from outrider.sampling.schemas.compiling import allows_nothing, problem_with
from outrider.sampling.schemas.formats import FORMAT_PATTERNS
from outrider.sampling.schemas.parts import DEFINITIONS, Schema, list_at, mapping_at, subschemas
from outrider.sampling.schemas.variants import ANY, Variants, listed_values, objects, types_of

log = logging.getLogger("outrider")

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_SINGLE_QUOTED = r"/'([^'\\]|\\[^u]|\\u[0-9a-fA-F]{4})*'/"
_GAP = '" "?'  # after a comma or a key
# Only llguidance's own grammar of JSON holds these in full. It wants keys in the schema's order.
_HARD_KEYWORDS = ("minProperties", "maxProperties", "patternProperties", "allOf")
_SAY_MORE_OF_KEYS = ("additionalProperties", "required", "allOf", "anyOf", "oneOf", "$ref")
_NOTES = ("description", "title", "default", "examples")  # keywords that allow any value
_LIMITS_OF_STRINGS = ("pattern", "format", "minLength", "maxLength")
_LONGEST_COUNTED = 1000  # characters of a string without quotes: each takes memory in the lexer
_DEEPEST = 32  # levels of values that differ in their schemas, which only recursive allOf exceeds


class ArgumentRules:
    """Where a method returns a rule, an empty one means that the schema allows no such value."""

    def __init__(self, rules: Rules, form: Bracketed | Tagged, function: Function) -> None:
        self._rules, self._form, self._function = rules, form, function
        self._variants = Variants(function.schema)
        self._depth = 0
        self._comma = "" if isinstance(form, Tagged) else f'"," {_GAP}'
        parts = (part for _, part in subschemas(function.schema) if isinstance(part, dict))
        self._is_hard = any(part.keys() & _HARD_KEYWORDS for part in parts)

    def rule(self, exact: bool) -> str:
        form = self._form
        if form == JSON and self._is_hard:
            return self._rules.json(self._function.schema)
        opening, closing = ("", "") if isinstance(form, Tagged) else tuple(form.brackets)
        keys = key_forms(form, nested=False, exact=exact)
        variants = [
            each
            for variant in self._variants.of(self._function.schema)
            for each in objects(variant)
        ]
        members = " | ".join(self._members(variant, keys) for variant in variants)
        return f"{literal(opening)} {self._rules.add(members)} {literal(closing)}"

    def _members(self, variant: Schema, keys: list[KeyForm]) -> str:
        """Return what stands inside an object."""
        required = [key for key in list_at(variant, "required") if isinstance(key, str)]
        further = variant.get("additionalProperties", True)
        listed = mapping_at(variant, "properties")
        listed = listed | {key: further or True for key in required if key not in listed}
        pairs = [
            (self._member(_listed_key(key, keys), value), key in required)
            for key, part in listed.items()
            if (value := self._value(part))
        ]
        other, comma = self._other_member(variant, keys, list(listed)), self._comma
        if not 0 < len(pairs) <= MOST_IN_ANY_ORDER:
            return self._rules.in_order(pairs, comma, other)
        pairs.sort(key=lambda pair: not pair[1])
        count = sum(is_required for _, is_required in pairs)
        return self._rules.in_any_order([pair for pair, _ in pairs], count, comma, other)

    def _member(self, key: str, value: str) -> str:
        return f"{key} {_GAP if self._form in (JSON, PYTHON) else ''} {value}"

    def _other_member(self, variant: Schema, keys: list[KeyForm], listed: list[str]) -> str:
        """Return a member whose key is not listed."""
        taken, choices = list[str](), []
        patterns = mapping_at(variant, "patternProperties")
        for pattern, part in [*patterns.items(), ("", variant.get("additionalProperties", True))]:
            found = self._containing(pattern) if pattern else None
            limits = [*filter(None, [found]), *(f"~{each}" for each in taken)]
            taken += [found] if found else []
            if value := self._value(part):
                starts = " | ".join(_other_key(_without_colons(f), listed, limits) for f in keys)
                choices.append(self._member(self._rules.add(starts, lexeme=True), value))
                if self._form == GEMMA and not patterns and ":" not in "".join(listed):
                    choices.append(f"{self._key_with_colons(keys[0])} {value}")
        return self._rules.add(" | ".join(choices)) if choices else ""

    def _key_with_colons(self, bare: KeyForm) -> str:
        """Each piece is a lexeme of its own, as only what follows tells it from a value."""
        first = self._rules.add(_other_key(_without_colons(bare), [], []), lexeme=True)
        return f'{first} ({regex(BETWEEN_COLONS.replace("*", "+"))}? ":")+'

    def _value(self, schema: Any) -> str:
        if not (variants := self._variants.of(schema)):
            return ""
        form, types = self._form, self._variants.types(schema)
        if isinstance(form, Tagged):
            return self._tagged_value(form, schema, variants, types)
        is_held_to_json = form == PYTHON and self._function.strict and self._is_hard
        if is_held_to_json and types & {"array", "object"}:
            return self._json_or_word(schema, types)
        if self._depth > _DEEPEST:
            log.warning("A schema is nested so deeply that its innermost part is ignored.")
            schema, variants = True, [{}]

        def body() -> str:
            self._depth += 1
            choices = [choice for variant in variants for choice in self._literals(variant)]
            self._depth -= 1
            return " | ".join(filter(None, choices)) or self._value(True)

        return self._rules.recursive((self._function.name, form, json.dumps(schema)), body)

    def _tagged_value(
        self, form: Tagged, schema: Any, variants: list[Schema], types: set[str]
    ) -> str:
        if types - {"null"} <= {"array", "object"} and not self._is_hard:
            values = [self._as_json._value(schema), *['"None"'] * ("null" in types)]
            return f"({' | '.join(values)}) {literal(form.end)}"
        if not types & {"string", ANY}:
            return f"{self._json_or_word(schema, types)} {literal(form.end)}"
        end = form.end.rstrip()  # the reader takes the value to stop at its tag
        tag, after = end.lstrip(), literal(form.end[len(end) :])
        texts = [self._text(each) for each in variants if types_of(each) & {"string", ANY}]
        if "TEXT" in texts or ANY in types:
            return f"{self._rules.add(f'TEXT {literal(tag)}', lazy=True)} {after}"
        texts += ['"null"', '"None"'] * ("null" in types)
        text = f"(({' | '.join(texts)}) & ~(TEXT {literal(tag)} TEXT))"
        choices = [f"{self._rules.add(f'{text} {literal(end)}', lazy=True)} {after}"]
        others = [each for variant in variants if (each := _without_texts(variant))]
        if others:
            choices.append(self._value({"anyOf": others}))
        return self._rules.add(" | ".join(choices))

    @functools.cached_property
    def _as_json(self) -> "ArgumentRules":
        return ArgumentRules(self._rules, JSON, self._function)

    def _literals(self, variant: Schema) -> list[str]:
        """Return the ways to write a value as JSON, Gemma or Python does."""
        is_python, types = self._form == PYTHON, types_of(variant)
        if (values := _allowed_values(variant)) is not None:
            texts = [written_value(self._form, value) for value in values]
            return [self._rules.add(one_of([*texts, *map(repr, values * is_python)]), lexeme=True)]
        choices = []
        for kind in _TYPES if ANY in types else sorted(types):
            typed = variant | {"type": kind}
            if kind == "array":
                choices.append(self._array(variant))
            elif kind == "object":
                members = self._members(variant, key_forms(self._form, nested=True))
                choices.append(f'"{{" {members} "}}"')
            elif kind == "string" and self._form == GEMMA:
                quote, text = literal(GEMMA.quote), self._text(variant)
                text = text if text == "TEXT" else f"({text} & ~(TEXT {quote} TEXT))"
                choices.append(self._rules.add(f"{quote} {text} {quote}", lazy=True))
            else:
                choices.append(self._json_or_word(typed, {kind}))
                if kind == "string" and is_python:
                    choices.append(self._single_quoted(variant))
        return choices

    def _single_quoted(self, variant: Schema) -> str:
        if variant.keys().isdisjoint(_LIMITS_OF_STRINGS):
            return _SINGLE_QUOTED
        without_escapes = r"/[^'\\]*/"
        return self._rules.add(
            f""" "'" ({self._text(variant)} & {without_escapes}) "'" """, lexeme=True
        )

    def _array(self, variant: Schema) -> str:
        least, most = _range(variant, "minItems", "maxItems")
        first, others = list_at(variant, "prefixItems"), variant.get("items", True)
        if isinstance(others, list):  # as older drafts write a tuple
            first, others = others, variant.get("additionalItems", True)
        items = [self._value(part) for part in (first or [others])[:most]]
        comma, rest = self._comma, ""
        if (other := self._value(others)) and (most is None or most > len(items)):
            limit = "" if most is None else most - len(items)
            rest = f"({comma} {other}){{{max(0, least - len(items))},{limit}}}"
        for index, item in reversed(list(enumerate(items))):
            optional = "" if index < least else "?"
            rest = item and self._rules.add(f"({comma if index else ''} {item} {rest}){optional}")
        return f'"[" {rest} "]"'

    def _text(self, variant: Schema) -> str:
        """Return a lexeme for a string that is written as it is, without escapes."""
        if (values := _allowed_values(variant)) is not None:
            return one_of(written for written in values if isinstance(written, str))
        least, most = _range(variant, "minLength", "maxLength")
        least = min(least, _LONGEST_COUNTED)
        limit = "" if most is None or most > _LONGEST_COUNTED else most
        limits = [f"/(?s:.{{{least},{limit}}})/"] if least or limit != "" else []
        patterns = variant.get("pattern"), FORMAT_PATTERNS.get(str(variant.get("format")))
        limits += filter(None, (self._containing(pattern) for pattern in patterns if pattern))
        return f"({' & '.join(limits)})" if limits else "TEXT"

    def _containing(self, pattern: str) -> str | None:
        if (lexeme := containing(pattern)) is None:
            log.warning("A pattern of %s cannot be enforced, and is ignored.", self._function.name)
        return lexeme

    def _json_or_word(self, schema: Any, types: set[str]) -> str:
        """Templates and models also write some values as Python does."""
        root = self._function.schema
        shared = {key: root[key] for key in (*DEFINITIONS, "x-guidance") if key in root}
        if "$ref" not in json.dumps(schema):
            shared = {"x-guidance": root["x-guidance"]}
        # Without their notes, most parameters share a few rules.
        given = schema if isinstance(schema, dict) else {}
        own = {key: value for key, value in given.items() if key not in _NOTES} | shared
        if problem := problem_with(own):
            name = self._function.name
            log.warning("A parameter of %s cannot be enforced, and is ignored: %s.", name, problem)
        choices = [self._rules.json(shared if problem else own)]
        if self._form not in (GEMMA, JSON):
            values = [listed_values(variant) for variant in self._variants.of(schema)]
            for value, kind in ((True, "boolean"), (False, "boolean"), (None, "null")):
                if kind in types and any(each is None or value in each for each in values):
                    choices.append(literal(repr(value)))
        return f"({' | '.join(choices)})"


def held(function: Function) -> Function:
    """Return the function with the schema that a grammar holds its arguments to."""
    schema = function.schema | {"type": "object"}
    if schema.get("properties") == {} and schema.keys().isdisjoint(_SAY_MORE_OF_KEYS):
        schema["additionalProperties"] = False  # a tool without parameters
    return function._replace(schema=for_llguidance(schema, function.strict, function.name))


def fit(function: Function, arguments: str) -> bool:
    """Tell whether these arguments, as JSON, meet the function's schema."""
    rules = Rules()
    start = ArgumentRules(rules, JSON, held(function)).rule(exact=True)
    return matches(rules.grammar(start), arguments)


def _allowed_values(variant: Schema) -> list[Any] | None:
    """Return those of the values that it lists which also meet its other keywords."""
    values = listed_values(variant)
    if values is None or variant.keys() <= {"enum", "const", "type", "x-guidance", *_NOTES}:
        return values
    allowed = [value for value in values if not allows_nothing(variant | {"enum": [value]})]
    return allowed or values


def _without_texts(variant: Schema) -> Schema | None:
    """Return a variant for its values that are neither strings nor null, if it has any."""
    if (values := listed_values(variant)) is not None:
        others = [value for value in values if not isinstance(value, str | None)]
        return {"enum": others} if others else None
    types = sorted(types_of(variant) - {"string", "null"})
    return variant | {"type": types} if types else None


def _without_colons(form: KeyForm) -> KeyForm:
    return form._replace(pattern=BEFORE_COLON) if form.pattern == GEMMA.bare_key else form


def _listed_key(key: str, forms: list[KeyForm]) -> str:
    ways = [f.before + text + f.after for f in forms if (text := f.spelt(key)) is not None]
    return one_of(ways or [forms[0].before + key + forms[0].after])


def _other_key(form: KeyForm, listed: list[str], limits: list[str]) -> str:
    """Return a lexeme for the keys that are within the `limits` and not `listed`."""
    spelt = [text for text in map(form.spelt, listed) if text is not None]
    key = " & ".join([form.any_key, *limits, *([f"~{one_of(spelt)}"] if spelt else [])])
    return f"{literal(form.before)} ({key}) {literal(form.after)}"


def _range(variant: Schema, low: str, high: str) -> tuple[int, int | None]:
    least, most = variant.get(low, 0), variant.get(high)
    return least if most is None else min(least, most), most

"""Rewriting a JSON schema, as libraries such as pydantic and Zod write it, for llguidance.

The rewritten schema allows no answer that the original forbids, unless it is not strict and has a
keyword that no grammar can hold.
"""

import functools
import itertools
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from outrider.errors import OutriderError, first_line

log = logging.getLogger("outrider")

Schema = dict[str, Any]

# With one way to space it, all text between two values is forced, and no answer loops on blanks.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_HOLDS_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_HOLDS_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_HOLDS_SCHEMAS |= {"anyOf", "oneOf", "allOf"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "type"}

_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_DATE = (
    "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    "|(0[13578]|1[02])-31)"
)
_BASE64 = "^([@]{4})*([@]{2}==|[@]{3}=)?$"
_FORMAT_PATTERNS = {  # for formats that llguidance lacks, or cannot apply to an object's keys
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
    "uuid": _UUID % "[1-8]",
    "date": f"^{_DATE}$",
    "date-time": f"^{_DATE}T([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]Z$",
    "base64": _BASE64.replace("@", "A-Za-z0-9+/"),
    "base64url": _BASE64.replace("@", "A-Za-z0-9_-"),
}
_MOST_IN_ANY_ORDER, _MOST_IN_ONE_ORDER = 5, 10  # values of a set: 326 and 1,024 arrays
_ANY_LENGTH = 1 << 20
_START_AND_REPEAT = re.compile(  # such as ^x- or ^x-[a-z]+$
    r"\^(?P<start>[\w-]*)(?:\.\*|(?P<repeated>\[[^\]]+\]|\\[dws]|\.)"
    r"(?:\*|(?P<plus>\+)|\{(?P<least>\d{1,6}),(?P<most>\d{0,6})\})\$)?"
)


def for_llguidance(schema: Mapping[str, Any], strict: bool) -> Schema:
    rewritten = _Rewriter(schema, strict).rewrite(dict(schema))
    return {**rewritten, "x-guidance": _SPACING | {"lenient": not strict}}


class _Rewriter:
    def __init__(self, root: Mapping[str, Any], strict: bool) -> None:
        self._root, self._strict = root, strict

    def rewrite(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(self.rewrite, schema))
        if not isinstance(schema, dict):
            return schema
        self._check_reference(schema)
        schema = {key: value for key, value in schema.items() if key != "description"}
        for key in schema.keys() & _HOLDS_SCHEMAS:
            schema[key] = self.rewrite(schema[key])
        for key in schema.keys() & _HOLDS_SCHEMAS_BY_NAME:
            if isinstance(schema[key], dict):
                schema[key] = {name: self.rewrite(each) for name, each in schema[key].items()}
        self._rewrite_format(schema)
        self._rewrite_set(schema)
        self._rewrite_keys(schema)
        if not self._strict:
            _drop_unreadable_patterns(schema)
        return schema

    def _rewrite_format(self, schema: Schema) -> None:
        """A format that a validator does not know, such as "path", only describes the value."""
        if isinstance(format := schema.get("format"), str) and not _holds(format=format):
            del schema["format"]
            if format in _FORMAT_PATTERNS:
                schema.setdefault("pattern", _FORMAT_PATTERNS[format])

    def _rewrite_set(self, schema: Schema) -> None:
        """A grammar keeps items distinct by listing every array, which needs few values."""
        if "uniqueItems" not in schema:
            return
        values = None if "prefixItems" in schema else self._finite_values(schema.get("items"))
        if not schema["uniqueItems"] or schema.get("maxItems") in (0, 1):
            del schema["uniqueItems"]
        elif values is not None and len(values) <= _MOST_IN_ONE_ORDER and "enum" not in schema:
            any_order = len(values) <= _MOST_IN_ANY_ORDER
            arrange = itertools.permutations if any_order else itertools.combinations
            sizes = range(len(values) + 1)
            schema["enum"] = [list(items) for size in sizes for items in arrange(values, size)]
            del schema["uniqueItems"]

    def _rewrite_keys(self, schema: Schema) -> None:
        """Say what `propertyNames` says with `properties` or `patternProperties`."""
        names = resolved(schema.get("propertyNames", True), self._root)
        named, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
        names = {} if names is True else names
        if not all(isinstance(each, dict) for each in (names, named, patterns)):
            return
        rules = {key: value for key, value in names.items() if key not in _ANNOTATIONS}
        others = schema.get("additionalProperties", True)
        if not rules:
            schema.pop("propertyNames", None)
            if patterns and not named and "required" not in schema:  # pydantic allows no other key
                schema.setdefault("additionalProperties", False)
        elif len(rules) == 1 and (keys := self._finite_values(names)) is not None and not patterns:
            schema["properties"] = {str(key): named.get(str(key), others) for key in keys}
            schema["additionalProperties"] = False
            del schema["propertyNames"]
        elif not named and len(patterns) <= 1 and (pattern := _key_pattern(rules, *patterns)):
            schema["patternProperties"] = {pattern: next(iter(patterns.values()), others)}
            schema["additionalProperties"] = False
            del schema["propertyNames"]

    def _finite_values(self, schema: Any, in_union: bool = False) -> list[Any] | None:
        match resolved(schema, self._root):
            case {"enum": list(values)}:
                return list({json.dumps(value): value for value in values}.values())
            case {"const": value}:
                return [value]
            case {"type": "null"}:
                return [None]
            case {"type": "boolean"}:
                return [True, False]
            case {"type": "integer", "minimum": int(low), "maximum": int(high)}:
                return list(range(low, high + 1)) if high - low < _MOST_IN_ONE_ORDER else None
            case {"anyOf": list(choices)} if not in_union:  # or a reference could lead back here
                found = [self._finite_values(choice, in_union=True) for choice in choices]
                if None not in found:
                    return self._finite_values({"enum": [v for each in found for v in each or ()]})
        return None

    def _check_reference(self, schema: Schema) -> None:
        followed: list[Any] = []
        while isinstance(schema, dict) and str(schema.get("$ref")).partition("/")[0] == "#":
            if (reference := schema["$ref"]) in followed:
                raise OutriderError(
                    f"The schema's $ref {reference[:80]!r} leads only back to itself, so it "
                    "describes no value."
                )
            followed.append(reference)
            schema = resolved(schema, self._root)


def resolved(schema: Any, root: Mapping[str, Any]) -> Any:
    """Follow a reference within the schema, as pydantic writes for an Enum."""
    match schema:
        case {"$ref": str(reference)} if reference == "#" or reference.startswith("#/"):
            found: Any = root
            for step in reference.split("/")[1:]:
                found = found.get(step) if isinstance(found, Mapping) else None
            return found
    return schema


def _drop_unreadable_patterns(schema: Schema) -> None:
    """llguidance can pass over a keyword that it lacks, but not over such a regular expression."""
    for key, kind in (("pattern", "string"), ("patternProperties", "object")):
        value = schema.get(key)
        value = dict.fromkeys(value, True) if isinstance(value, dict) else value
        if key in schema and not _holds(type=kind, **{key: value}):
            log.warning("A schema's %s cannot be enforced, and is ignored.", key)
            del schema[key]
            if kind == "object":
                schema.pop("additionalProperties", None)


def _key_pattern(rules: Schema, other: str | None = None) -> str | None:
    """Return one regular expression for keys that meet these rules and the `other` expression."""
    least, most = rules.get("minLength", 0), rules.get("maxLength", _ANY_LENGTH)
    format = str(rules.get("format"))
    patterns = {other, str(rules.get("pattern", "")), _FORMAT_PATTERNS.get(format)} - {None, ""}
    if len(patterns) > 1 or rules.keys() - {"minLength", "maxLength", "pattern", "format"}:
        return None
    if not patterns and _holds(format=format):  # it restricts the keys, but we have no expression
        return None
    pattern = str(patterns.pop()) if patterns else "^.*$"
    if (least, most) == (0, _ANY_LENGTH):
        return pattern if _holds(pattern=pattern) else None
    # Expressions cannot be intersected. But a fixed start and one repeated class can take a length.
    simple = _START_AND_REPEAT.fullmatch(pattern)
    if not simple or not isinstance(least, int) or not isinstance(most, int):
        return None
    start = simple["start"]
    least = max(least - len(start), int(simple["least"] or bool(simple["plus"])))
    most = min(most - len(start), int(simple["most"] or _ANY_LENGTH))
    return f"^{start}{simple['repeated'] or '.'}{{{least},{most}}}$"


def _holds(**keywords: Any) -> bool:
    """Tell whether llguidance can hold a value to these keywords: by default, a string."""
    return not problem_with({"type": "string", **keywords})


def problem_with(schema: Schema) -> str:
    """Say why llguidance cannot hold a value to this schema, if it cannot."""
    return _problem(json.dumps(schema))


@functools.lru_cache(1024)
def _problem(schema: str) -> str:
    problem = LLMatcher.validate_grammar(
        json.dumps({"grammars": [{"json_schema": json.loads(schema)}]})
    )
    return problem and first_line(ValueError(problem))

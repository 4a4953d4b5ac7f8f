"""Rewriting keywords that llguidance lacks as keywords that it has."""

import functools
import itertools
import json
import re
from typing import Any

from outrider.sampling.schemas.compiling import allows_nothing, problem_with
from outrider.sampling.schemas.parts import Schema, list_at, resolved, rewritten

_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "type"}

_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_DATE = (
    "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    "|(0[13578]|1[02])-31)"
)
_BASE64 = "^([@]{4})*([@]{2}==|[@]{3}=)?$"
_STAND_INS = {  # for formats that llguidance lacks, or cannot apply to an object's keys
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
    "uuid": _UUID % "[1-8]",
    "date": f"^{_DATE}$",
    "date-time": f"^{_DATE}T([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]Z$",
    "base64": _BASE64.replace("@", "A-Za-z0-9+/"),
    "base64url": _BASE64.replace("@", "A-Za-z0-9_-"),
}
_LONGEST = {"time": 24, "date-time": 35, "duration": 40}  # characters; bounds their runs of digits
_OWN_BOUNDS = {"minLength", "maxLength", "pattern"}
_MOST_IN_ANY_ORDER, _MOST_IN_ONE_ORDER = 5, 10  # values; they make 326 and 1,024 arrays
_ANY_LENGTH = 1 << 20
_START_AND_REPEAT = re.compile(  # such as ^x- or ^x-[a-z]+$
    r"\^(?P<start>[\w-]*)(?:\.\*|(?P<repeated>\[[^\]]+\]|\\[dws]|\.)"
    r"(?:\*|(?P<plus>\+)|\{(?P<least>\d{1,6}),(?P<most>\d{0,6})\})\$)?"
)


def with_known_keywords(root: Schema) -> Schema:
    def rewrite(schema: Schema) -> None:
        schema.pop("description", None)
        if not schema.get("uniqueItems") or schema.get("maxItems") in (0, 1):
            schema.pop("uniqueItems", None)
        if schema.get("not") in ({}, True):  # Zod's way to allow no value
            del schema["not"]
            schema["allOf"] = [False]
        _rewrite_format(schema)
        _rewrite_keys(root, schema)

    return rewritten(root, rewrite)


def with_listed_sets(root: Schema) -> Schema:
    """A grammar keeps items distinct by listing every array, which needs few values."""
    return rewritten(root, functools.partial(_rewrite_set, root))


def _rewrite_set(root: Schema, schema: Schema) -> None:
    types = list_at(schema, "type") or [schema.get("type", "array")]
    least, most = schema.get("minItems", 0), schema.get("maxItems", _MOST_IN_ONE_ORDER)
    is_set = "uniqueItems" in schema and "array" in types
    if not is_set or schema.keys() & {"prefixItems", "enum"}:
        return
    values, items = _finite_values(schema.get("items"), root), resolved(schema.get("items"), root)
    if values is None or len(values) > _MOST_IN_ONE_ORDER or {type(least), type(most)} != {int}:
        return
    values = [value for value in values if not allows_nothing({"allOf": [items, {"const": value}]})]
    arrange = (
        itertools.permutations if len(values) <= _MOST_IN_ANY_ORDER else itertools.combinations
    )
    sizes = [size for size in range(len(values) + 1) if least <= size <= most]
    arrays = [list(array) for size in sizes for array in arrange(values, size)]
    # The list says all that these did. Checking each array against them is too much for llguidance.
    for key in ("uniqueItems", "type", "items", "minItems", "maxItems"):
        schema.pop(key, None)
    schema["enum"] = [*arrays, None] if "null" in types else arrays


def _rewrite_format(schema: Schema) -> None:
    """A format that a validator does not know, such as "path", only describes the value."""
    if (most := _LONGEST.get(str(schema.get("format")))) and not schema.keys() & _OWN_BOUNDS:
        schema["maxLength"] = most
    if isinstance(format := schema.get("format"), str) and not _holds(format=format):
        del schema["format"]
        if format in _STAND_INS:
            schema.setdefault("pattern", _STAND_INS[format])


def _rewrite_keys(root: Schema, schema: Schema) -> None:
    """Say what `propertyNames` says with `properties` or `patternProperties`."""
    names = resolved(schema.get("propertyNames", True), root)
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
    elif len(rules) == 1 and (keys := _finite_values(names, root)) is not None and not patterns:
        schema["properties"] = {str(key): named.get(str(key), others) for key in keys}
        schema["additionalProperties"] = False
        del schema["propertyNames"]
    elif not named and len(patterns) <= 1 and (pattern := _key_pattern(rules, *patterns)):
        schema["patternProperties"] = {pattern: next(iter(patterns.values()), others)}
        schema["additionalProperties"] = False
        del schema["propertyNames"]


def _finite_values(schema: Any, root: Schema, in_union: bool = False) -> list[Any] | None:
    match resolved(schema, root):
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
            found = [_finite_values(choice, root, in_union=True) for choice in choices]
            if None not in found:
                return _finite_values({"enum": [v for each in found for v in each or ()]}, root)
    return None


def _key_pattern(rules: Schema, other: str | None = None) -> str | None:
    """Return one regular expression for keys that meet these rules and the `other` expression."""
    least, most = rules.get("minLength", 0), rules.get("maxLength", _ANY_LENGTH)
    format = str(rules.get("format"))
    patterns = {other, str(rules.get("pattern", "")), _STAND_INS.get(format)} - {None, ""}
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
